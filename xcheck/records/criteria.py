"""What a comparison is held to: tolerances, and a policy's gates and waivers."""

import datetime
from dataclasses import dataclass, field, replace
from typing import Any

from xcheck.records.errors import InputError, check_at_least, check_choice
from xcheck.records.experiment import TASKS


@dataclass(frozen=True)
class Criteria:
    """None leaves a value to the task's default. An explicit one that cannot be checked makes a pass inconclusive."""

    task: str | None = None
    delta: float | None = None
    top_k: int | None = None
    tie: float | None = None
    flag: tuple[str, ...] = ()  # the kinds that flag a frame; empty for all
    atol: float | None = None
    rtol: float | None = None
    steps: float | None = None
    iou: float | None = None
    min_score: float | None = None
    min_agreement: float | None = None
    min_cosine: float | None = None
    mask: str | None = None
    outputs: tuple[str, ...] = ()  # A's outputs to compare; empty for all
    pair: tuple[tuple[str, str], ...] = ()  # an output of A, and B's name for it

    def __post_init__(self) -> None:
        if self.task is not None:
            check_choice("--task", self.task, TASKS)
        check_at_least("--top-k", self.top_k, 1)
        for name in ("delta", "tie", "atol", "rtol", "steps", "iou", "min_score", "min_agreement", "min_cosine"):
            flag, value = f"--{name.replace('_', '-')}", getattr(self, name)
            check_at_least(flag, value, 0)
            if name.startswith(("iou", "min_")) and value is not None and value > 1:
                raise InputError(f"{flag} must be between 0 and 1, not {value}.")

    def for_other_port(self) -> "Criteria":
        """Without what is particular to B: its outputs' names and quantization."""
        return replace(self, pair=(), steps=None)

    def scope(self, recorded_task: str) -> list[str]:
        """The options that a calibration and the comparisons against it must share, as words of a command."""
        task = ["--task", self.task] if self.task and self.task != recorded_task else []
        return task + (["--mask", self.mask] if self.mask else [])


@dataclass(frozen=True)
class Rule:
    key: str  # as the file spells it, which is the gate's name
    metric: str
    bound: str  # min or max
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
