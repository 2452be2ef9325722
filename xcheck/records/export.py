"""What `export` wrote."""

from dataclasses import dataclass
from typing import ClassVar

from xcheck.records.result import Result


@dataclass(frozen=True)
class Export(Result):
    view: ClassVar[str] = "export"

    experiment: str
    frames: int
    format: str
    path: str | None  # None for a stream
