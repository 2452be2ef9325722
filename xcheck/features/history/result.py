"""What `history` returns."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from xcheck.records.experiment import Status
from xcheck.records.result import VERDICT_STATUS, Result, Verdict


@dataclass(frozen=True)
class SeriesPoint:
    id: str
    created: str
    metrics: dict[str, float]  # none for an unfinished experiment
    status: Status
    verdict: Verdict | None
    machine: str | None
    accepted_by: str | None  # the text of a note


@dataclass(frozen=True)
class Mover:
    """A frame, with the distance between its two outputs; or an op, with the change of its time."""

    name: str
    amount: str


@dataclass(frozen=True)
class LevelChange:
    id: str  # of the first experiment after it
    previous: str  # and of the last before it
    created: str
    metric: str
    before: float
    after: float
    is_worse: bool
    settings: dict[str, tuple[str | None, str | None]]
    blames_machine: bool = False  # the time moved a little, and nothing that xcheck ran has changed
    frames: tuple[Mover, ...] = ()
    ops: tuple[Mover, ...] = ()
    command: str | None = None


@dataclass(frozen=True)
class Regression:
    """What the newest point lies in, and nobody has accepted."""

    id: str  # of the experiment that it began with
    metric: str | None  # None where the newest experiment did not finish
    reason: str


@dataclass(frozen=True)
class SeriesHistory:
    name: str
    points: tuple[SeriesPoint, ...]
    changes: tuple[LevelChange, ...]
    regressions: tuple[Regression, ...]
    notes: tuple[str, ...]

    def values(self, metric: str) -> list[float]:
        return [point.metrics[metric] for point in self.points if metric in point.metrics]


@dataclass(frozen=True)
class History(Result):
    view: ClassVar[str] = "xcheck.features.history.view"

    verdict: Verdict | None = field(init=False)  # None without a gate
    series: tuple[SeriesHistory, ...]
    against: str | None = None
    is_gated: bool = field(default=False, repr=False)

    def __post_init__(self) -> None:
        verdict = "fail" if any(each.regressions for each in self.series) else "pass" if self.series else "inconclusive"
        object.__setattr__(self, "verdict", verdict if self.is_gated else None)

    @property
    def exit_status(self) -> int:
        return VERDICT_STATUS[self.verdict or "pass"]

    def __bool__(self) -> bool:
        """So that `assert history(name)` cannot pass a regression."""
        return bool(self.series) and not any(each.regressions for each in self.series)

    def to_rows(self) -> list[dict[str, Any]]:
        """One row per point."""
        return [
            {"series": each.name, "id": point.id, "created": point.created, "status": point.status}
            | {"verdict": point.verdict, **point.metrics}
            | {"steps": " ".join(change.metric for change in each.changes if change.id == point.id)}
            for each in self.series
            for point in each.points
        ]

    def columns(self) -> list[str]:
        return list(dict.fromkeys(["series", "id", "created", "status", "verdict", "steps", *super().columns()]))
