"""What a cause can do, where causes are found, and helpers for those that act on outputs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from xcheck.features.explain.case import Case
from xcheck.features.explain.result import Finding
from xcheck.features.explain.theory import Family, Input, Site, Step, Theory
from xcheck.numerics.values import flat
from xcheck.records.tensors import Array, Tensors


@dataclass(frozen=True)
class Observation:
    """A finding that predicts no outputs, and what it leaves to be explained."""

    finding: Finding
    rest: Case | None = None


@dataclass(frozen=True)
class Sample:
    """The theory so far on a few frames, from which a cause reads its parameters."""

    rows: Array
    predicted: Tensors
    observed: Tensors


class Cause:
    """A subclass overrides the methods that suit it. The search chooses among what they offer, and confirms it."""

    id: ClassVar[str]

    def on_frames(self, case: Case) -> Iterable[Step]:
        """Steps that pair the port's frames with other inputs."""
        return ()

    def on_outputs(self, case: Case, sample: Sample) -> Iterable[Step]:
        """Steps that need no run."""
        return ()

    def on_input(self, case: Case, tensor: Input) -> Iterable[Step]:
        """Steps that change one input of the reference. Each costs a few inferences."""
        return ()

    def on_model(self, case: Case) -> Iterable[Step]:
        """Steps that change the reference's model, or how it is run or decoded."""
        return ()

    def recorded(self, case: Case) -> Iterable[Step]:
        """Steps that stand for a difference between the two records. They are tried before any search."""
        return ()

    def mild(self, case: Case, tensor: Input) -> Iterable[Family]:
        """Families that start from no fault at all."""
        return ()

    def families(self, case: Case, step: Step) -> Iterable[Family]:
        """Ways to tune one of this cause's steps."""
        return ()

    def observe(self, case: Case, lead: Theory) -> Observation | None:
        """Before the search. `lead` is the best theory that needs no run."""
        return None

    def conclude(self, case: Case, errors: Array) -> Finding | None:
        """After a search that found no fault which reproduces the port. `errors` are those of the case's rows."""
        return None

    def obstacle(self, case: Case) -> str | None:
        """Why this cause cannot be tested, if it cannot."""
        return None

    def step(self, site: Site, what: str, trial: str, fix: str, **rest: Any) -> Step:
        return Step(self.id, site, what, trial, fix, **rest)


class InputCause(Cause):
    """A cause that only a run of the reference can test."""

    def obstacle(self, case: Case) -> str | None:
        if case.a.runner is None:
            return "the reference cannot be run again"
        applies = any(True for tensor in case.inputs for _ in self.on_input(case, tensor))
        return None if applies or any(True for _ in self.on_model(case)) else "it does not apply to these inputs"


def predicting(name: str, change: Callable[[Array], Array]) -> Callable[[Tensors, Tensors], Tensors]:
    """A step's `predict`, from a change to one predicted output."""
    return lambda predicted, observed: {**predicted, name: change(predicted[name])}


def repairing(name: str, change: Callable[[Array], Array]) -> Callable[[Tensors, Array], Tensors]:
    """A step's `repair`, from a change to one of the port's outputs."""
    return lambda observed, rows: {**observed, name: change(observed[name])}


def differing(sample: Sample) -> list[tuple[str, Array, Array]]:
    """The name, the prediction and the port's values of each output that has the right size and the wrong values."""
    pairs = [(name, values, sample.observed[name]) for name, values in sample.predicted.items()]
    return [
        (name, ours, theirs.reshape(ours.shape))
        for name, ours, theirs in pairs
        if ours.size == theirs.size and not np.array_equal(flat(ours), flat(theirs))
    ]


def called(name: str, sample: Sample) -> str:
    return "its output" if len(sample.predicted) == 1 else f"its output {name}"


def listed(numbers: Array) -> str:
    """As --preprocess takes them."""
    words = [f"{number:.4g}" for number in np.atleast_1d(numbers) + 0.0]
    return words[0] if len(set(words)) == 1 else ":".join(words)
