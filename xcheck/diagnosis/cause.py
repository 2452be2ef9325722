"""What a cause can do, and where causes are found."""

import importlib
import pkgutil
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

from xcheck.diagnosis import causes
from xcheck.diagnosis.case import Case
from xcheck.diagnosis.inputs import Input
from xcheck.diagnosis.theory import Family, Stage, Step, Theory
from xcheck.records.explanation import Finding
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
    order: ClassVar[int] = 50  # of `observe` and `conclude`: lower is earlier, and more specific

    def on_frames(self, case: Case) -> Iterable[Step]:
        """Steps that pair the port's frames with other inputs."""
        return ()

    def on_outputs(self, case: Case, sample: Sample) -> Iterable[Step]:
        """Steps that need no run."""
        return ()

    def on_input(self, case: Case, tensor: Input) -> Iterable[Step]:
        """Steps that change one input of the reference. Each costs a few inferences."""
        return ()

    def families(self, case: Case, step: Step) -> Iterable[Family]:
        """Ways to tune one of this cause's steps."""
        return ()

    def observe(self, case: Case, lead: Theory) -> Observation | None:
        """Before the search. `lead` is the best theory that needs no run."""
        return None

    def conclude(self, case: Case, errors: Array) -> Finding | None:
        """After a search that found nothing. `errors` are those of the case's rows."""
        return None

    def obstacle(self, case: Case) -> str | None:
        """Why this cause cannot be tested, if it cannot."""
        return None

    def step(self, stage: Stage, what: str, trial: str, fix: str, **rest: Any) -> Step:
        return Step(self.id, stage, what, trial, fix, **rest)


class InputCause(Cause):
    """A cause that only a run of the reference can test."""

    def obstacle(self, case: Case) -> str | None:
        if case.rerun is None:
            return "the reference cannot be run again"
        applies = any(True for tensor in case.inputs for _ in self.on_input(case, tensor))
        return None if applies else "it does not apply to these inputs"


@cache
def all_causes() -> tuple[Cause, ...]:
    found = []
    for entry in pkgutil.iter_modules(causes.__path__):
        module = importlib.import_module(f"{causes.__name__}.{entry.name}")
        kinds = [kind for kind in vars(module).values() if isinstance(kind, type) and issubclass(kind, Cause)]
        found += [kind() for kind in kinds if kind.__module__ == module.__name__]
    return tuple(sorted(found, key=lambda cause: (cause.order, cause.id)))


def cause_of(step: Step) -> Cause:
    return next(cause for cause in all_causes() if cause.id == step.cause)
