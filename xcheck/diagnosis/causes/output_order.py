from collections.abc import Iterator
from itertools import combinations

import numpy as np

from xcheck.diagnosis.case import Case
from xcheck.diagnosis.cause import Cause, Sample
from xcheck.diagnosis.inputs import Input
from xcheck.diagnosis.theory import Stage, Step
from xcheck.diagnosis.values import flat
from xcheck.records.tensors import Array

_BY_NAME = "Bind the port's {} by name, not by position: converters reorder them."


class OutputOrder(Cause):
    """Outputs, or inputs, that come in another order."""

    id = "output-order"

    def on_outputs(self, case: Case, sample: Sample) -> Iterator[Step]:
        distances = sorted(
            (_distance(ours, theirs), own != other, own, other)
            for own, ours in sample.predicted.items()
            for other, theirs in sample.observed.items()
            if ours.size == theirs.size
        )
        found: dict[str, str] = {}
        for *_, own, other in distances:
            if own not in found and other not in found.values():
                found[own] = other
        moved = {own: other for own, other in found.items() if own != other}
        if moved and len(found) == len(sample.predicted):
            places = ", ".join(f"{own} in the place of {other}" for own, other in moved.items())
            yield self.step(
                Stage.OUTPUT_MEMORY,
                f"gives its outputs in another order: {places}",
                "with the outputs matched crosswise",
                _BY_NAME.format("outputs"),
                parameters={"outputs": moved},
                repair=lambda observed, rows: {own: observed[found[own]] for own in observed},
            )

    def on_input(self, case: Case, tensor: Input) -> Iterator[Step]:
        for first, second in combinations(case.inputs, 2):
            if first is tensor and np.prod(first.shape) == np.prod(second.shape):
                yield self._swapped(first, second)

    def obstacle(self, case: Case) -> str | None:
        return None if max(len(case.reference), len(case.inputs)) > 1 else "it does not apply to these inputs"

    def _swapped(self, first: Input, second: Input) -> Step:
        one, other = first.name, second.name
        return self.step(
            Stage.MEMORY,
            f"is fed its inputs {one} and {other} in each other's place",
            "with those inputs swapped",
            _BY_NAME.format("inputs"),
            parameters={"inputs": [one, other]},
            target=f"{one},{other}",
            feed=lambda x: {**x, one: x[other].reshape(x[one].shape), other: x[one].reshape(x[other].shape)},
        )


def _distance(ours: Array, theirs: Array) -> float:
    share = np.linalg.norm(flat(ours) - flat(theirs)) / (np.linalg.norm(ours) + np.linalg.norm(theirs) + 1e-30)
    return float(np.nan_to_num(share, nan=1.0))
