"""The runtimes that xcheck can use."""

from dataclasses import dataclass
from typing import Any, ClassVar

from xcheck.records.result import Result


@dataclass(frozen=True)
class OptionHelp:
    name: str
    help: str
    default: Any
    choices: tuple[str, ...]


@dataclass(frozen=True)
class RuntimeInfo:
    name: str
    available: bool
    version: str | None
    formats: tuple[str, ...]
    description: str
    problem: str | None  # why it is not available, and the cure
    options: tuple[OptionHelp, ...]


@dataclass(frozen=True)
class RuntimeList(Result):
    view: ClassVar[str] = "runtime_list"

    runtimes: tuple[RuntimeInfo, ...]

    def to_rows(self) -> list[dict[str, Any]]:
        return [
            {"name": info.name, "available": info.available, "version": info.version, "formats": " ".join(info.formats)}
            for info in self.runtimes
        ]
