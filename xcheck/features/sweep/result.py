"""What `sweep` returns."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, ClassVar, Literal

import numpy as np

from xcheck.records.errors import ToolError
from xcheck.records.experiment import Accuracy, main_metric
from xcheck.records.result import VERDICT_STATUS, Result, Verdict
from xcheck.records.tensors import Array

# `blocked`: its reference or baseline is broken. `interrupted`: its job was cancelled, and the next sweep runs it.
CellStatus = Literal["complete", "failed", "timeout", "interrupted", "blocked", "unavailable", "planned"]
BROKEN = ("failed", "timeout", "interrupted", "blocked")
_WORST_FIRST = (ToolError.exit_status, VERDICT_STATUS["fail"], VERDICT_STATUS["inconclusive"], VERDICT_STATUS["pass"])
_FIGURES = ("frames", "flagged", "distance", "latency_ms", "timed_alone", "size_bytes", "arena_bytes")


@dataclass(frozen=True)
class Cell:
    """One run of a sweep."""

    name: str  # that of its experiment
    status: CellStatus
    verdict: Verdict | None = None  # None for a reference, and for a port that could not be compared
    reference: str | None = None
    id: str | None = None
    reused: bool = False  # an earlier sweep ran it
    model: str = ""
    runtime: str = ""
    stages: tuple[str, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)
    matrix: dict[str, Any] = field(default_factory=dict)  # its value of each key that varies
    frames: int | None = None
    flagged: int | None = None
    accuracy: Accuracy = field(default_factory=Accuracy)
    metrics: dict[str, float] = field(default_factory=dict)  # every score against ground truth
    distance: float | None = None  # from the reference: the mean over frames of `measure`
    measure: str | None = None
    latency_ms: float | None = None  # the median per frame
    timed_alone: bool = True  # false where other jobs may have shared the machine
    size_bytes: int | None = None
    arena_bytes: int | None = None
    best_trade_off: bool = False  # no port of its reference is as good in all of quality, latency, size and arena
    fastest: bool = False  # among the ports of its reference that pass
    seconds: float | None = None
    reasons: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    log: str = ""  # the end of what a broken job printed

    @property
    def score(self) -> float | None:
        """The task's main one."""
        return self.metrics.get(main_metric(self.metrics) or "")

    @property
    def is_broken(self) -> bool:
        return self.status in BROKEN

    @property
    def exit_status(self) -> int | None:
        if self.is_broken:
            return ToolError.exit_status
        return VERDICT_STATUS[self.verdict] if self.verdict else None


@dataclass(frozen=True)
class Sweep(Result):
    view: ClassVar[str] = "xcheck.features.sweep.view"

    file: str
    cells: tuple[Cell, ...]  # the ports
    references: tuple[Cell, ...]
    repo: str
    dry_run: bool = False

    @property
    def exit_status(self) -> int:
        """A sweep in which no port could run has checked nothing, so it is no pass."""
        if self.dry_run:
            return 0
        statuses = {cell.exit_status for cell in (*self.references, *self.cells)}
        return next((status for status in _WORST_FIRST if status in statuses), VERDICT_STATUS["inconclusive"])

    @property
    def verdict(self) -> Verdict | Literal["error"] | None:
        """`error` where a cell is broken; None for a dry run."""
        verdicts = {status: verdict for verdict, status in VERDICT_STATUS.items()}
        return None if self.dry_run else verdicts.get(self.exit_status, "error")

    def __bool__(self) -> bool:
        """So that `assert sweep(file)` cannot pass a broken port."""
        return self.verdict == "pass"

    def ports_of(self, reference: Cell) -> list[Cell]:
        return [cell for cell in self.cells if cell.reference == reference.name]

    def label(self, cell: Cell) -> str:
        """The cell's name, without the file's name that generated ones start with."""
        return cell.name.removeprefix(name_prefix(self.file))

    def to_dict(self) -> dict[str, Any]:
        document = super().to_dict()
        fastest = [cell.name for cell in self.cells if cell.fastest]
        return {"schema": document["schema"], "verdict": self.verdict, "fastest": fastest} | document

    def to_rows(self) -> list[dict[str, Any]]:
        """One row per port."""
        scores = {
            reference.name: {"top1": None, main_metric(reference.metrics) or "top1": reference.score}
            for reference in self.references
        }
        return [
            {key: getattr(cell, key) for key in ("name", "status", "verdict", "reference", "model", "runtime")}
            | {"top1": cell.accuracy.top1, "top5": cell.accuracy.top5}
            | cell.metrics
            | {f"reference_{name}": value for name, value in scores[cell.reference or ""].items()}
            | {key: getattr(cell, key) for key in (*_FIGURES, "best_trade_off", "fastest", "reused", "id")}
            | {"reasons": " ".join(cell.reasons)}
            | {f"matrix.{key}": value for key, value in cell.matrix.items()}
            for cell in self.cells
        ]


def name_prefix(file: str) -> str:
    return f"{PurePath(file).stem}/"


def undominated(costs: Array) -> Array:
    """For each row, whether no other is as low in every column and lower in one. NaN is unknown, and beats nothing."""
    known = np.where(np.isnan(costs), np.inf, costs)
    return np.array([not ((known <= row).all(axis=1) & (known < row).any(axis=1)).any() for row in known], bool)


def marked(cells: Sequence[Cell]) -> list[Cell]:
    """The cells, with `best_trade_off` and `fastest` set. Quality is the score, and at equal scores the distance."""
    judged = [cell for cell in cells if cell.verdict and (cell.distance is not None or cell.score is not None)]
    ranks = {quality: rank for rank, quality in enumerate(sorted({_shortfall(cell) for cell in judged}))}
    costs = [(ranks[_shortfall(cell)], cell.latency_ms, cell.size_bytes, cell.arena_bytes) for cell in judged]
    best = {cell.name for cell, is_best in zip(judged, undominated(np.array(costs, float).reshape(-1, 4))) if is_best}
    passing = [cell for cell in cells if cell.verdict == "pass" and cell.latency_ms is not None]
    fastest = min(passing, key=lambda cell: cell.latency_ms or 0, default=None)
    return [dataclasses.replace(cell, best_trade_off=cell.name in best, fastest=cell is fastest) for cell in cells]


def _shortfall(cell: Cell) -> tuple[float, float]:
    return -(cell.score or 0), np.inf if cell.distance is None else cell.distance
