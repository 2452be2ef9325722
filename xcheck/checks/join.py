"""Joins two experiments' frames by name."""

from typing import NamedTuple

import numpy as np

from xcheck.records.tensors import Array


class Join(NamedTuple):
    """The positions of the common frames, in A's order."""

    in_a: Array
    in_b: Array

    @property
    def is_ordered(self) -> bool:
        return bool(np.all(self.in_b[1:] > self.in_b[:-1]))

    def only(self, keep: Array) -> "Join":
        return Join(self.in_a[keep], self.in_b[keep])


def same_order(frames: int) -> Join:
    positions = np.arange(frames, dtype=np.int32)
    return Join(positions, positions)


def join_keys(keys_a: Array, keys_b: Array) -> Join:
    if not len(keys_a) or not len(keys_b):
        return same_order(0)
    order_a, order_b = np.argsort(keys_a).astype(np.int32), np.argsort(keys_b).astype(np.int32)
    # Searching for sorted keys walks memory in order, which is several times faster on a million.
    slots = np.searchsorted(keys_b[order_b], keys_a[order_a]).clip(max=len(keys_b) - 1)
    partner = np.empty(len(keys_a), np.int32)
    partner[order_a] = order_b[slots]
    in_a = np.flatnonzero(keys_b[partner] == keys_a).astype(np.int32)
    return Join(in_a, partner[in_a])
