"""What `bundle` packed."""

from dataclasses import dataclass
from typing import Any, ClassVar

from xcheck.records.result import Result


@dataclass(frozen=True)
class PackedFile:
    name: str  # its path in the zip
    kind: str  # report, records, policy, input, output, model or guide
    bytes: int
    sha256: str


@dataclass(frozen=True)
class Bundle(Result):
    view: ClassVar[str] = "bundle"

    path: str
    bytes: int
    verdict: str
    experiments: tuple[str, ...]  # the reference, the port, and any baseline
    frames: tuple[str, ...]  # those that have files of their own
    files: tuple[PackedFile, ...]
    left_out: tuple[str, ...]
    commands: tuple[str, ...]  # that reproduce the verdict

    def to_rows(self) -> list[dict[str, Any]]:
        return list(self.to_dict()["files"])
