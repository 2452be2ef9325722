"""Accuracy and paired statistics of two classifiers, counted a block at a time."""

from collections.abc import Callable

import numpy as np

from xcheck.numerics.statistics import accuracy_change_interval, mcnemar_p, rate_upper_bound
from xcheck.records.evidence import ClassChange, PairedStatistics
from xcheck.records.experiment import Accuracy
from xcheck.records.frames import NO_CLASS
from xcheck.records.tensors import Array
from xcheck.tasks.classification.class_lists import ClassLists
from xcheck.tasks.ranking import hits
from xcheck.tasks.score import HitRate

_HARDEST_HIT = 10


class PairedCounts:
    def __init__(self) -> None:
        self._first_in_b: list[Array] = []
        self._positions: list[Array] = []
        self._labels: list[Array] = []
        self._first_in_a: list[Array] = []
        self._flags: list[Array] = []  # rows: changed, then top-1 and top-5 hits of A, then of B

    def add(self, a: ClassLists, b: ClassLists, labels: Array, in_a: Array) -> None:
        self._positions.append(in_a)
        self._first_in_b.append(b.answers[:, 0].copy())
        changed = (a.answers[:, 0] != b.answers[:, 0]) | ~a.is_finite | ~b.is_finite
        self._labels.append(labels)
        self._first_in_a.append(a.answers[:, 0].copy())
        self._flags.append(
            np.array([changed, *hits(a.answers, a.is_finite, labels, 0), *hits(b.answers, b.is_finite, labels, 0)])
        )

    def accuracies(self, a_has_top5: bool, b_has_top5: bool) -> tuple[Accuracy, Accuracy]:
        labeled = sum(int(np.count_nonzero(labels != NO_CLASS)) for labels in self._labels)
        if not labeled:
            return Accuracy(), Accuracy()
        _, a1, a5, b1, b5 = (int(np.count_nonzero(row)) / labeled for row in np.hstack(self._flags))
        return Accuracy(a1, a5 if a_has_top5 else None), Accuracy(b1, b5 if b_has_top5 else None)

    def scores(self, class_count: int | None) -> tuple[HitRate, HitRate] | None:
        labels = np.concatenate(self._labels)
        labeled = labels != NO_CLASS
        if not labeled.any():
            return None
        _, right_a, _, right_b, _ = np.hstack(self._flags)
        positions, labels = np.concatenate(self._positions)[labeled], labels[labeled]
        a, b = (
            HitRate(positions, right[labeled], _chance(labels, np.concatenate(first)[labeled], class_count))
            for right, first in ((right_a, self._first_in_a), (right_b, self._first_in_b))
        )
        return a, b

    def statistics(self, class_name: Callable[[int], str | None]) -> PairedStatistics:
        changed, right_a, _, right_b, _ = np.hstack(self._flags)
        labels, count = np.concatenate(self._labels), int(np.count_nonzero(changed))
        rates = (count, count / len(changed), rate_upper_bound(count, len(changed)))
        if not (labeled := int(np.count_nonzero(labels != NO_CLASS))):
            hardest = _hardest_hit(np.concatenate(self._first_in_a), np.ones_like(changed), ~changed, class_name)
            return PairedStatistics(*rates, None, None, None, None, None, hardest)
        only_a, only_b = int(np.count_nonzero(right_a & ~right_b)), int(np.count_nonzero(right_b & ~right_a))
        change, interval = (only_b - only_a) / labeled, accuracy_change_interval(only_a, only_b, labeled)
        hardest = _hardest_hit(labels, right_a, right_b, class_name)
        return PairedStatistics(*rates, change, interval, only_a, only_b, mcnemar_p(only_a, only_b), hardest)


def _chance(labels: Array, answers: Array, class_count: int | None) -> float:
    """The accuracy of these answers in a random order. Where one label prevails, that of an even guess."""
    classes, counts = np.unique(labels, return_counts=True)
    if counts.max() > len(labels) / 2:
        return 1 / max(class_count or len(classes), 2)
    slots = np.searchsorted(classes, answers).clip(max=len(classes) - 1)
    return float(counts[slots][classes[slots] == answers].sum()) / len(labels) ** 2


def _hardest_hit(
    classes: Array, right_a: Array, right_b: Array, class_name: Callable[[int], str | None]
) -> tuple[ClassChange, ...]:
    differs = (right_a != right_b) & (classes != NO_CLASS)
    indices, slots = np.unique(classes[differs], return_inverse=True)
    lost = np.bincount(slots, np.where(right_a[differs], 1, -1), len(indices))
    changes = []
    for slot in np.argsort(-lost, kind="stable")[:_HARDEST_HIT]:
        if lost[slot] > 0:
            index = int(indices[slot])
            members = classes == index
            counts = (int(np.count_nonzero(members & flags)) for flags in (members, right_a, right_b))
            changes.append(ClassChange(index, class_name(index), *counts))
    return tuple(changes)
