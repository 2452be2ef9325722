"""Whether outputs show that numbered frames are in the order of a file of `file label` lines."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from xcheck.checks.statistics import binomial_cdf
from xcheck.records.errors import InputError, counted, note
from xcheck.records.frames import FrameBatch
from xcheck.workflows.recording.filing import Filing

_MOST_LUCK = 1e-6  # the probability that another order would match as often
_LEAST_KAPPA = 0.2  # the share of the way from chance to a full match
_TELLING_FRAMES = 10  # of one class


class LabelOrder:
    """Counts each label against its frame's first class."""

    def __init__(self, filing: Filing, class_offset: int) -> None:
        self._filing, self._class_offset = filing, class_offset
        self._pairs: Counter[tuple[int, int]] = Counter()

    def add(self, batch: FrameBatch, labels: Sequence[int | None]) -> None:
        for label, first in zip(labels, self._first_classes(batch)):
            if label is not None:
                self._pairs[label, first - self._class_offset] += 1

    def _first_classes(self, batch: FrameBatch) -> list[int]:
        if batch.classes is not None:
            ranks = np.zeros(len(batch), int) if batch.scores is None else np.argmax(batch.scores, axis=1)
            return [int(row[rank]) for row, rank in zip(batch.classes, ranks)]
        output, width = self._filing.score_output(batch)
        if output is None:
            return []
        if width == 1:
            return [int(frame.item()) for frame in batch.outputs[output] if frame.dtype.kind in "iu"]
        return [int(np.argmax(frame)) for frame in batch.outputs[output]]

    def check(self, source: object, labels: object, cure: str) -> None:
        frames = self._pairs.total()
        hits = sum(count for (label, first), count in self._pairs.items() if label == first)
        evidence = f"the outputs match {hits:,} of {counted(frames, 'label')} in that order"
        if self._is_evident(hits, frames):
            note(f"Frame n of {source} takes the nth label of {labels}: {evidence}.")
            return
        raise InputError(
            f"The frames of {source} have only numbers, and {labels} names files. Nothing shows that both are in the "
            f"same order{f': {evidence}, which another order could give' if frames else ''}. {cure}"
        )

    def _is_evident(self, hits: int, frames: int) -> bool:
        if not hits:
            return False
        labeled, predicted = Counter[int](), Counter[int]()
        for (label, first), count in self._pairs.items():
            labeled[label] += count
            predicted[first] += count
        # Where both are sorted by class, but the classes in two ways, some whole classes still match.
        for (label, _), count in self._pairs.items():
            is_taken_for_another = 2 * count > labeled[label] and _TELLING_FRAMES * self._pairs[label, label] < count
            if labeled[label] >= _TELLING_FRAMES and is_taken_for_another:
                return False
        chance = sum(count * predicted[label] for label, count in labeled.items()) / frames**2
        is_far = hits / frames - chance >= _LEAST_KAPPA * (1 - chance)
        return is_far and 1 - binomial_cdf(hits - 1, frames, chance) <= _MOST_LUCK
