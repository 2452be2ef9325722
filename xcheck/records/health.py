"""What `doctor` found."""

from dataclasses import dataclass
from typing import ClassVar

from xcheck.records.errors import InputError, ToolError
from xcheck.records.result import Result


@dataclass(frozen=True)
class RuntimeHealth:
    name: str
    status: str  # works, installed (but not tried), absent or broken
    version: str | None
    detail: str | None


@dataclass(frozen=True)
class Health(Result):
    view: ClassVar[str] = "health"

    ok: bool
    repo: str | None  # None where there is none yet
    experiments: int
    problems: tuple[str, ...]
    damaged: tuple[str, ...]  # experiments, by label
    unfinished: tuple[str, ...]
    runtimes: tuple[RuntimeHealth, ...]

    @property
    def exit_status(self) -> int:
        return 0 if self.ok else InputError.exit_status if self.problems else ToolError.exit_status
