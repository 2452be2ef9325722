"""What `build` returns."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from xcheck.records.result import VERDICT_STATUS, Result


@dataclass(frozen=True)
class StageCheck:
    """How a stage's outputs differ from those of the model that it was given."""

    frames: int
    error: float | None  # relative, for the worst output; None where it cannot be measured
    limit: float
    top1_changed: int | None  # None where the output is no vector of scores
    hurts: bool
    reason: str


@dataclass(frozen=True)
class BuiltStage:
    stage: str
    options: dict[str, Any]
    tool_version: str
    facts: dict[str, Any]
    input_hash: str
    model: str  # in the cache
    model_hash: str
    bytes: int
    cached: bool
    seconds: float  # that it took when it was built
    log: str
    python: str
    warnings: tuple[str, ...] = ()
    check: StageCheck | None = None


@dataclass(frozen=True)
class Build(Result):
    view: ClassVar[str] = "build"

    model: str
    stages: tuple[BuiltStage, ...]
    input: str
    files: tuple[str, ...]  # the model and its side files
    cached: bool  # every stage was
    verdict: str | None = None  # of --check
    first_harmful: str | None = None
    reasons: tuple[str, ...] = ()
    run_arguments: tuple[str, ...] = field(default=(), repr=False)  # what `xcheck run` needs besides the model

    @property
    def exit_status(self) -> int:
        return VERDICT_STATUS[self.verdict or "pass"]

    def to_rows(self) -> list[dict[str, Any]]:
        return [
            {name: getattr(stage, name) for name in ("stage", "tool_version", "cached", "seconds", "bytes", "model")}
            | {name: getattr(stage.check, name, None) for name in ("error", "hurts")}
            for stage in self.stages
        ]
