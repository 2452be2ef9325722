"""The protocol that every importer of results implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from xcheck.records.errors import InputError
from xcheck.records.experiment import Experiment
from xcheck.records.frames import FrameBatch
from xcheck.records.options import Option
from xcheck.records.tensors import TensorSpec

BATCH_BYTES = 4 * 2**20


@dataclass(frozen=True)
class ImportContext:
    """What the user has said about the frames, beyond the importer's own options."""

    like: Experiment | None = None
    names: Sequence[str] | None = None  # from --like, else from --labels
    names_from: str = ""
    task: str | None = None

    def name(self, number: int) -> str:
        """What to call frame `number` of a format that does not name its frames."""
        if self.names is None:
            return str(number)
        if not 0 <= number < len(self.names):
            raise InputError(
                f"The results hold frame number {number:,}, and {self.names_from} names only {len(self.names):,} "
                "frames, from 0. Check that both describe the same data."
            )
        return self.names[number]


class Importer(ABC):
    """Reads one tool's results. A subclass implements `detect` and `batches`, and streams."""

    options: ClassVar[tuple[Option, ...]] = ()

    def __init__(self, path: Path, options: Mapping[str, Any], context: ImportContext) -> None:
        self.path, self.settings, self.context = path, options, context
        # `batches` may fill these in: an output's quantization or print error, the source's own tags, other facts.
        self.specs: dict[str, TensorSpec] = {}
        self.tags: list[str] = []
        self.details: dict[str, Any] = {}

    @classmethod
    @abstractmethod
    def detect(cls, path: Path) -> bool:
        """Whether the file or folder looks like this format. Reads little."""

    @abstractmethod
    def batches(self) -> Iterator[FrameBatch]:
        """The frames, a few megabytes at a time. Raises InputError, naming the file, for bad input."""
