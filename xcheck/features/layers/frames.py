"""Chooses the few frames on which layers are compared."""

from dataclasses import dataclass

import numpy as np

from xcheck.records.errors import InputError
from xcheck.records.experiment import Experiment
from xcheck.records.tensors import Array
from xcheck.store.reader import FrameReader
from xcheck.store.repo import Repo

_SCANNED_FRAMES = 2000
_SCANNED_BYTES = 64 * 2**20


@dataclass(frozen=True)
class ChosenFrames:
    """The most telling come first."""

    names: list[str]
    in_a: list[int]
    in_b: list[int]
    by_number: bool = False  # the sides have no name in common, and frame n was taken for frame n

    def only(self, places: list[int]) -> "ChosenFrames":
        names, in_a, in_b = self.names, self.in_a, self.in_b
        return ChosenFrames(
            [names[i] for i in places], [in_a[i] for i in places], [in_b[i] for i in places], self.by_number
        )


def choose_frames(repo: Repo, a: Experiment, b: Experiment, count: int) -> ChosenFrames:
    """By turns, a frame whose outputs differ most and one of an even spread: some faults show on few frames."""
    first, second = repo.reader(a), repo.reader(b)
    in_a, in_b, by_number = _join(first, second)
    most = min(_SCANNED_FRAMES, *(max(count, r.frames_within(_SCANNED_BYTES)) for r in (first, second)))
    scanned = np.unique(np.linspace(0, len(in_a) - 1, most).astype(int))
    in_a, in_b = in_a[scanned], in_b[scanned]
    worst = np.argsort(-_disagreement(first, second, in_a, in_b), kind="stable")[:count]
    spread = np.linspace(0, len(in_a) - 1, count + 2).astype(int)[1:-1]
    by_turns = [
        int(place) for both in zip(worst, spread[np.argsort(np.arange(count) % 2, kind="stable")]) for place in both
    ]
    chosen = list(dict.fromkeys([*by_turns, *worst.tolist()]))[:count]
    return ChosenFrames(first.names(in_a[chosen]), in_a[chosen].tolist(), in_b[chosen].tolist(), by_number)


def _join(first: FrameReader, second: FrameReader) -> tuple[Array, Array, bool]:
    _, in_a, in_b = np.intersect1d(first.name_keys(), second.name_keys(), return_indices=True)
    if len(in_a):
        order = np.argsort(in_a)
        return in_a[order], in_b[order], False
    for dump, other in ((second, first), (first, second)):
        names = dump.names() if dump.experiment.provenance.model is None else [""]
        if all(name.isdecimal() and len(name) < 10 for name in names):
            numbers = np.array([int(name) for name in names])
            if len(own := np.flatnonzero(numbers < len(other))):
                return (numbers[own], own, True) if dump is second else (own, numbers[own], True)
    a, b = first.experiment.label, second.experiment.label
    raise InputError(f"{a} and {b} have no frame name in common. Run or import {b} again with --like {a}.")


def _disagreement(first: FrameReader, second: FrameReader, in_a: Array, in_b: Array) -> Array:
    """For each frame, by the last output of each side, or else by its first class."""
    a, b = first.experiment, second.experiment
    if a.has_outputs and b.has_outputs:
        own = a.outputs[-1]
        theirs = next((spec for spec in b.outputs if spec.name == own.name), b.outputs[-1])
        x, y = first.output(own.name, in_a), second.output(theirs.name, in_b)
        if isinstance(x, np.ndarray) and isinstance(y, np.ndarray) and x.size == y.size > 0:
            with np.errstate(invalid="ignore"):
                gaps = np.abs(own.dequantize(x).reshape(len(x), -1) - theirs.dequantize(y).reshape(len(y), -1))
            return np.asarray(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max(axis=1))
    if a.ranking and b.ranking:
        return np.asarray(first.column("classes", in_a)[:, 0] != second.column("classes", in_b)[:, 0], float)
    return np.zeros(len(in_a))
