"""What `profile` returns, for one experiment and for two."""

from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

from xcheck.records.evidence import Gate, verdict_of
from xcheck.records.result import VERDICT_STATUS, Result, Verdict
from xcheck.records.timing import Role, Statistics

GROUPINGS = ("op", "type", "backend")


@dataclass(frozen=True)
class OpTiming:
    """An event, or a group of ops. Only rows whose `role` is `op` and whose unit is the same may be added."""

    id: str
    parent: str | None
    phase: str
    name: str
    op_types: tuple[str, ...]
    unit: str
    p10: float | None
    p50: float | None
    p90: float | None
    avg: float
    min: float | None
    max: float | None
    delegated: bool
    backend: str | None
    share: float | None  # of one inference in the same unit, by averages
    role: Role
    count: int | None  # of samples
    aliases: tuple[str, ...]


@dataclass(frozen=True)
class Total:
    """One inference under the profiler."""

    unit: str
    statistics: Statistics
    unaccounted: float | None  # the average that no op accounts for; None where the source has no total of its own


@dataclass(frozen=True)
class Partition:
    """Ops that run one after another on one back end."""

    backend: str | None
    delegated: bool
    ops: int
    avg: float
    unit: str


@dataclass(frozen=True)
class Fallback:
    name: str
    op_type: str


def _rows(kind: type, timings: tuple[OpTiming, ...]) -> list[dict[str, Any]]:
    names = [column.name for column in fields(kind)]
    rows = [{name: getattr(timing, name) for name in names} for timing in timings]
    return [{key: " + ".join(cell) if isinstance(cell, tuple) else cell for key, cell in row.items()} for row in rows]


@dataclass(frozen=True)
class _Gated(Result):
    verdict: Verdict | None = field(init=False)  # None without a gate
    gates: tuple[Gate, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "verdict", verdict_of(gate.status for gate in self.gates) if self.gates else None)

    def to_dict(self) -> dict[str, Any]:
        """A gate has `compare`'s keys, and `verdict` and `reason` too."""
        document = super().to_dict()
        for gate, shown in zip(self.gates, document["gates"]):
            shown |= {"verdict": verdict_of([gate.status]), "reason": gate.detail}
        return document

    @property
    def exit_status(self) -> int:
        return VERDICT_STATUS[self.verdict or "pass"]


@dataclass(frozen=True)
class ProfileReport(_Gated):
    view: ClassVar[str] = "xcheck.features.profile.view"

    experiment: str
    source: str
    estimated: bool  # by a compiler: nothing ran
    frames_per_inference: int | None
    load_us: float | None
    latency_us: Statistics | None  # whole inferences, timed from outside the profiler
    totals: tuple[Total, ...]  # one per unit
    partitions: tuple[Partition, ...]
    fallbacks: tuple[Fallback, ...] | None  # None where unknown
    notes: tuple[str, ...]
    by: str
    groups: tuple[OpTiming, ...]  # costliest first; empty by op
    ops: tuple[OpTiming, ...]  # every event, in the source's order
    show: int | None = field(repr=False)

    def to_rows(self) -> list[dict[str, Any]]:
        return _rows(OpTiming, self.ops if self.by == "op" else self.groups)

    def columns(self) -> list[str]:
        return [column.name for column in fields(OpTiming)]


@dataclass(frozen=True)
class OpChange(OpTiming):
    """Ops of A and the ops of B that stand for them. The inherited fields are B's, or A's where B has none."""

    a_ops: tuple[str, ...]
    b_ops: tuple[str, ...]
    paired_by: str | None  # name, order, type, partition or backend; None where one side has no such op
    a: float  # typical time, or a share where units differ; so are the next four
    b: float
    change: float
    low: float | None
    high: float | None
    noise: bool | None  # None where a source holds no spread
    part: float | None  # of all the ops' changes, each taken as positive


@dataclass(frozen=True)
class Slowdown:
    """B against A, as fractions: 0.1 is 10% slower."""

    measure: str  # latency, or total
    unit: str
    a: float
    b: float
    estimate: float
    low: float | None
    high: float | None
    noise: bool | None
    beyond_noise: float  # the part of the estimate that noise cannot explain, which the gate judges


@dataclass(frozen=True)
class ProfileComparison(_Gated):
    view: ClassVar[str] = "xcheck.features.profile.comparison_view"

    a: str
    b: str
    slowdown: Slowdown | None
    basis: str  # time, or share where the two sides' ops have different units
    by: str
    only_in_a: tuple[str, ...]
    only_in_b: tuple[str, ...]
    fallbacks: tuple[Fallback, ...] | None  # B's
    notes: tuple[str, ...]
    ops: tuple[OpChange, ...]  # the largest change first
    sides: tuple[ProfileReport, ProfileReport] = field(repr=False)
    show: int | None = field(repr=False)

    def to_rows(self) -> list[dict[str, Any]]:
        return _rows(OpChange, self.ops)

    def columns(self) -> list[str]:
        return [column.name for column in fields(OpChange)]
