"""A theory says how the port differs from the reference, precisely enough to predict its outputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import Any

from xcheck.records.tensors import Array, Tensors


class Stage(IntEnum):
    """Where in a pipeline a fault acts. The steps of a theory apply in this order."""

    FRAMES = 0
    LOADING = 1
    PIXELS = 2
    BYTES = 3
    VALUES = 4
    RANGE = 5
    MEMORY = 6
    OUTPUT_VALUES = 7
    OUTPUT_RANGE = 8
    OUTPUT_MEMORY = 9


@dataclass(frozen=True, eq=False)
class Step:
    """One fault, with its parameters. It sets the one callable, or `reload`, that suits its stage."""

    cause: str
    stage: Stage
    what: str  # follows the port's name: "is fed BGR for RGB"
    trial: str  # begins the evidence: "with channels swapped"
    fix: str
    parameters: Mapping[str, Any] = field(default_factory=dict)
    target: str = ""  # the input or output that it acts on
    is_fitted: bool = False  # free parameters can absorb noise, so they must gain more
    is_marked: bool = False  # fitted, but so far from no change that the bias of 8 bits would not lead there
    is_usual: bool = False  # so common that it is tried beside another fault even if it does not help alone
    source: Callable[[Array], Array] | None = None  # the port's positions to those that it really answered
    reload: Mapping[str, Any] = field(default_factory=dict)  # changes to the reference's preprocessing
    feed: Callable[[Tensors], Tensors] | None = None  # one frame's inputs, as real values
    predict: Callable[[Tensors, Tensors], Tensors] | None = None  # the prediction so far, and the port's outputs
    repair: Callable[[Tensors, Array], Tensors] | None = None  # undoes the fault in the port's outputs at these rows

    @cached_property
    def key(self) -> str:
        return repr((self.cause, self.target, self.trial, dict(self.parameters)))

    @property
    def slot(self) -> tuple[str, Stage, str]:
        """A theory holds one step per slot."""
        return self.cause, self.stage, self.target

    @property
    def is_on_inputs(self) -> bool:
        return Stage.FRAMES < self.stage < Stage.OUTPUT_VALUES

    @property
    def is_on_outputs(self) -> bool:
        return self.stage >= Stage.OUTPUT_VALUES


@dataclass(frozen=True, eq=False)
class Theory:
    """With no steps, it says that the port is the reference."""

    steps: tuple[Step, ...] = ()

    def plus(self, *steps: Step) -> "Theory":
        by_slot = {step.slot: step for step in (*self.steps, *steps)}
        return Theory(tuple(sorted(by_slot.values(), key=lambda step: step.slot[1:] + step.slot[:1])))

    def without(self, *steps: Step) -> "Theory":
        return Theory(tuple(step for step in self.steps if step not in steps))

    @cached_property
    def on_inputs(self) -> tuple[Step, ...]:
        return tuple(step for step in self.steps if step.is_on_inputs)

    @cached_property
    def on_outputs(self) -> tuple[Step, ...]:
        return tuple(step for step in self.steps if step.is_on_outputs)

    @property
    def causes(self) -> frozenset[str]:
        return frozenset(step.cause for step in self.steps)

    @property
    def key(self) -> tuple[str, ...]:
        return keys_of(self.steps)


@dataclass(frozen=True)
class Family:
    """Steps that differ in continuous parameters, which the search fits."""

    make: Callable[[Array], Step]
    start: Sequence[float]
    stride: Sequence[float]  # for each parameter, a change that is small but shows through noise
    choices: Sequence[Step] = ()  # instead of parameters
    is_last_resort: bool = False  # skipped once some theory is down to noise

    @classmethod
    def among(cls, choices: Sequence[Step]) -> "Family":
        return cls(lambda point: choices[0], (), (), choices)


def keys_of(steps: Sequence[Step]) -> tuple[str, ...]:
    return tuple(step.key for step in steps)
