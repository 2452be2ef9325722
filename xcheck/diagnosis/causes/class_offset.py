from collections.abc import Iterator
from types import EllipsisType

import numpy as np

from xcheck.diagnosis.case import Case
from xcheck.diagnosis.cause import Cause, Observation, Sample
from xcheck.diagnosis.theory import Stage, Step, Theory
from xcheck.diagnosis.values import flat
from xcheck.records.explanation import Finding
from xcheck.records.tensors import Array, Tensors

_ONE_CLASS_SHARE = 0.8
_MOST_LEFT_OVER = 2
_FEWEST_IDS = 12
_WIDEST_ROW = 7  # a box, its score, its class and its image


class ClassOffset(Cause):
    """Class indices that are off by a constant, as between 1000 and 1001 classes."""

    id = "class-offset"

    def observe(self, case: Case, lead: Theory) -> Observation | None:
        """Class ids among other outputs, as a detector gives. As magnitudes, they would hardly show an offset."""
        for name, where in _class_ids(case):
            ours, theirs = case.reference[name][case.rows][where], case.observed[name][case.rows][where]
            moves = np.where((ours == 0) & (theirs == 0), np.nan, theirs - ours)  # zeros on both sides are padding
            hits = {move: int(np.sum(moves == move)) for move in (0, 1, -1, 2, -2)}
            offset, total = max(hits, key=hits.__getitem__), int(np.sum(~np.isnan(moves)))
            if hits[offset] >= max(_FEWEST_IDS, total / 2, 5 * hits[0]) and offset:
                mended = case.observed[name].copy()
                mended[where] -= offset * ((case.reference[name][where] != 0) | (mended[where] != 0))
                finding = Finding(
                    self.id,
                    True,
                    f"{_numbers(offset)} in {name}",
                    f"{hits[offset]:,} of its {total:,} class ids are the reference's {offset:+d}; {hits[0]:,} agree.",
                    f"{_correction(offset).capitalize()} Label files differ in whether they count a background class.",
                    {"tensor": name, "offset": offset},
                    len(case.rows),
                )
                return Observation(finding, case.narrowed(case.rows, {**case.observed, name: mended}))
        return None

    def on_outputs(self, case: Case, sample: Sample) -> Iterator[Step]:
        for name, values in sample.predicted.items():
            ours, theirs = flat(values), flat(sample.observed[name])
            extra = theirs.shape[1] - ours.shape[1]
            if values.ndim != 2 or ours.shape[1] < 2 or abs(extra) > max(1, ours.shape[1] // 3):
                continue
            if not extra and _is_one_class(theirs) and not _is_one_class(flat(case.reference[name])[sample.rows]):
                continue  # a port that has collapsed to one answer is some offset away from any other that has
            moves, counts = np.unique(theirs.argmax(axis=1) - ours.argmax(axis=1), return_counts=True)
            for offset in dict.fromkeys((int(moves[counts.argmax()]), extra, 1, -1, 0)):
                if (offset or extra) and abs(offset) <= max(ours.shape[1] // 2, extra) and ours.shape[1] + extra > 2:
                    yield self._moved(name, offset, ours.shape[1], theirs.shape[1], bool(case.form.ranks))

    def _moved(self, name: str, offset: int, own_width: int, width: int, is_ranks: bool) -> Step:
        def predict(predicted: Tensors, observed: Tensors) -> Tensors:
            ours, moved = flat(predicted[name]), flat(observed[name]).copy()  # nothing predicts the classes left over
            if (ours.shape[1], moved.shape[1]) != (own_width, width):
                return predicted
            if is_ranks:
                padded = np.pad(ours, ((0, 0), (0, max(width - own_width, 0))), "minimum")
                return {**predicted, name: np.roll(padded, offset, axis=1)[:, :width]}
            if width == own_width and abs(offset) > _MOST_LEFT_OVER:  # copying so many would bring any port closer
                return {**predicted, name: np.roll(ours, offset, axis=1)}
            first, last = max(offset, 0), min(width, own_width + offset)
            moved[:, first:last] = ours[:, first - offset : last - offset]
            return {**predicted, name: moved}

        widths = f" ({width:,} classes against {own_width:,})" * (width != own_width)
        side = "port" if offset > 0 else "reference"
        fix = (
            f"If the {side}'s first output is a background class, record it with --class-offset {abs(offset)}. "
            f"Otherwise {_correction(offset)}"
        )
        return self.step(
            Stage.OUTPUT_MEMORY,
            f"{_numbers(offset)}{widths}" if offset else f"has another number of classes at the end{widths}",
            f"with its classes moved by {offset:+d}",
            fix if offset else "Drop the last classes of the longer output, with --postprocess.",
            parameters={"offset": offset},
            target=name,
            predict=predict,
        )


def _numbers(offset: int) -> str:
    return f"numbers its classes {abs(offset)} {'higher' if offset > 0 else 'lower'} than the reference"


def _correction(offset: int) -> str:
    return f"{'subtract' if offset > 0 else 'add'} {abs(offset)} where the port's index becomes a label."


def _is_one_class(scores: Array) -> bool:
    return bool(np.bincount(scores.argmax(axis=1)).max() > _ONE_CLASS_SHARE * len(scores))


def _class_ids(case: Case) -> Iterator[tuple[str, tuple[EllipsisType | int, ...]]]:
    """Each output, or column of rows, in which both sides hold only whole numbers that could be classes."""
    for name, ours in case.reference.items() if not case.form.is_classifier else ():
        theirs = case.observed[name]
        columns = range(ours.shape[-1]) if ours.ndim == 3 and ours.shape[-1] <= _WIDEST_ROW else ()
        for where in ((...,), *((..., column) for column in columns)) if ours.shape == theirs.shape else ():
            both = np.stack([ours[where], theirs[where]])
            if ours[where][0].size > 1 and both.min() >= -1 and np.array_equal(both, np.rint(both)):
                yield name, where
