from collections.abc import Iterator

import numpy as np

from xcheck.diagnosis.case import Case
from xcheck.diagnosis.cause import Cause, Sample
from xcheck.diagnosis.theory import Stage, Step
from xcheck.diagnosis.values import flat
from xcheck.records.tensors import Tensors


class ClassOffset(Cause):
    """Class indices that are off by a constant, as between 1000 and 1001 classes."""

    id = "class-offset"

    def on_outputs(self, case: Case, sample: Sample) -> Iterator[Step]:
        for name, values in sample.predicted.items():
            ours, theirs = flat(values), flat(sample.observed[name])
            extra = theirs.shape[1] - ours.shape[1]
            if values.ndim != 2 or ours.shape[1] < 2 or abs(extra) > max(1, ours.shape[1] // 3):
                continue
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
            first, last = max(offset, 0), min(width, own_width + offset)
            moved[:, first:last] = ours[:, first - offset : last - offset]
            return {**predicted, name: moved}

        widths = f" ({width:,} classes against {own_width:,})" * (width != own_width)
        side = "port" if offset > 0 else "reference"
        what = f"numbers its classes {abs(offset)} {'higher' if offset > 0 else 'lower'} than the reference{widths}"
        fix = (
            f"If the {side}'s first output is a background class, record it with --class-offset {abs(offset)}. "
            f"Otherwise {'subtract' if offset > 0 else 'add'} {abs(offset)} where the port's index becomes a label."
        )
        return self.step(
            Stage.OUTPUT_MEMORY,
            what if offset else f"has another number of classes at the end{widths}",
            f"with its classes moved by {offset:+d}",
            fix if offset else "Drop the last classes of the longer output, with --postprocess.",
            parameters={"offset": offset},
            target=name,
            predict=predict,
        )
