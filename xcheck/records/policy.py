"""A team's rules for a comparison: tolerances, gates and waivers."""

import datetime
from dataclasses import dataclass, field
from typing import Any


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
