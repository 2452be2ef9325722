"""What `merge` returns."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar

from xcheck.records.plain import to_plain
from xcheck.records.result import Result


@dataclass(frozen=True)
class MergedExperiment:
    """`action` is `added`, `updated`, `replaced` (an unfinished copy, by a further one) or `unchanged`."""

    id: str
    name: str | None  # in the target
    action: str
    status: str
    frames: int
    file: str
    renamed_from: str | None = None  # its name in the file, where another experiment holds that one
    displaced: str | None = None  # the id of the experiment that lost the name to it
    new_tags: tuple[str, ...] = ()
    new_records: tuple[str, ...] = ()  # the kinds of those that came along, such as profile or calibration
    differs: bool = False  # both sides finished it, separately; the target's copy was kept

    @property
    def label(self) -> str:
        return self.name or self.id[:12]


@dataclass(frozen=True)
class Merge(Result):
    view: ClassVar[str] = "merge"

    repo: str
    experiments: tuple[MergedExperiment, ...]

    def to_rows(self) -> list[dict[str, Any]]:
        return [
            to_plain(merged) | {"new_tags": ",".join(merged.new_tags), "new_records": ",".join(merged.new_records)}
            for merged in self.experiments
        ]

    def columns(self) -> list[str]:
        return [field.name for field in fields(MergedExperiment)]
