"""What a comparison is held to: tolerances, and a policy's gates and waivers."""

import datetime
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from xcheck.records.evidence import Bound


@dataclass(frozen=True)
class Criteria:
    """How two experiments are to be read, and how near they must be."""

    task: str | None = None
    # The task's own options, as given. One that cannot be checked makes a pass inconclusive.
    tolerances: Mapping[str, float] = field(default_factory=dict)
    flag: tuple[str, ...] = ()  # the kinds that flag a frame; empty for all
    mask: str | None = None
    outputs: tuple[str, ...] = ()  # A's outputs to compare; empty for all
    pair: tuple[tuple[str, str], ...] = ()  # an output of A, and B's name for it

    def for_other_port(self) -> "Criteria":
        """Without what is particular to B: its outputs' names, and the steps of its quantization."""
        tolerances = {name: value for name, value in self.tolerances.items() if name != "steps"}
        return replace(self, pair=(), tolerances=tolerances)

    def choice_of_outputs(self) -> list[str]:
        """`--outputs` and `--pair`, as words of a command."""
        words = ["--outputs", ",".join(self.outputs)] if self.outputs else []
        return words + [word for ours, theirs in self.pair for word in ("--pair", f"{ours}={theirs}")]

    def scope(self, recorded_task: str) -> list[str]:
        """The options that a calibration and the comparisons against it must share, as words of a command."""
        task = ["--task", self.task] if self.task and self.task != recorded_task else []
        return task + (["--mask", self.mask] if self.mask else [])


@dataclass(frozen=True)
class Rule:
    key: str  # as the file spells it, which is the gate's name
    metric: str
    bound: Bound
    limit: float
    output: str | None = None  # None for a metric of the whole comparison, or for one that every output must meet


@dataclass(frozen=True)
class Waiver:
    reason: str
    frames: tuple[str, ...] = ()
    gates: tuple[str, ...] = ()
    expires: datetime.date | None = None  # the last day on which it holds


@dataclass(frozen=True)
class Policy:
    settings: dict[str, Any] = field(default_factory=dict)  # options of `compare`, which explicit ones override
    rules: tuple[Rule, ...] = ()
    waivers: tuple[Waiver, ...] = ()
