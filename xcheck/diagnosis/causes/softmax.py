from collections.abc import Iterator
from typing import Any

import numpy as np

from xcheck.diagnosis.case import Case
from xcheck.diagnosis.cause import Cause, Sample
from xcheck.diagnosis.outputs import called, predicting, repairing
from xcheck.diagnosis.theory import Stage, Step
from xcheck.diagnosis.values import are_probabilities, sigmoid, softmax
from xcheck.records.tensors import Array


class Softmax(Cause):
    """A softmax, or a sigmoid, applied twice or not at all."""

    id = "softmax"

    def on_outputs(self, case: Case, sample: Sample) -> Iterator[Step]:
        for name, ours in sample.predicted.items() if not case.form.ranks else ():
            has_own, has_theirs = are_probabilities(ours), are_probabilities(sample.observed[name])
            for kind, function in (("softmax", softmax), ("sigmoid", sigmoid)):
                if has_theirs:
                    what = f"applies {kind} to {called(name, sample)}" + (
                        " a second time" if has_own else ", where the reference gives logits"
                    )
                    fix = f"Remove the {'second' if has_own else 'final'} {kind} from the port's model or its code."
                    yield self._step(name, what, f"with {kind} applied", fix, predict=predicting(name, function))
                elif has_own:
                    undo = _softmax_of_list if case.form.port_is_list and kind == "softmax" else function
                    what = f"gives logits in {called(name, sample)}, without the reference's {kind}"
                    fix = f"Apply {kind} to the port's output, or record it with --scores logits."
                    yield self._step(name, what, f"with {kind} applied to the port", fix, repair=repairing(name, undo))
            if not has_own and not has_theirs and np.nanmax(sample.observed[name]) <= 0:
                what = f"gives log-probabilities in {called(name, sample)}, where the reference gives logits"
                change = predicting(name, lambda values: np.log(softmax(values)))
                yield self._step(name, what, "with log-softmax applied", "Remove the log-softmax.", predict=change)

    def obstacle(self, case: Case) -> str | None:
        return "a record holds no scores" if case.form.ranks else None

    def _step(self, name: str, what: str, trial: str, fix: str, **change: Any) -> Step:
        return self.step(Stage.OUTPUT_VALUES, what, trial, fix, target=name, **change)


def _softmax_of_list(logits: Array) -> Array:
    """The filling of a list is only a bound, so it stays out of the sum."""
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    last = powers.min(axis=-1, keepdims=True)
    return np.asarray(powers / (np.where(powers > last, powers, 0).sum(axis=-1, keepdims=True) + last))
