"""The protocol that every importer of results implements."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

from xcheck.importers.context import ImportContext
from xcheck.importers.outputs import OutputOptions
from xcheck.importers.printed import PrintedNumbers
from xcheck.records.experiment import Experiment
from xcheck.records.frames import FrameBatch
from xcheck.records.options import Option
from xcheck.records.tensors import TensorSpec


class Importer(ABC):
    """Reads one tool's results. A subclass implements `detect` and `batches`, and streams.

    It yields outputs as its files hold them. The common options and `--like` are applied afterwards.
    """

    options: ClassVar[tuple[Option, ...]] = ()
    # Of the formats that claim a file, the highest wins. General ones, such as CSV, are below 0.
    priority: ClassVar[int] = 0
    # An option that, once given, says that this is the format.
    implied_by: ClassVar[str | None] = None
    # Whether the format states its shapes, so that giving flat values the reference's is worth a warning.
    declares_shapes: ClassVar[bool] = False

    def __init__(self, path: Path, options: Mapping[str, Any], context: ImportContext) -> None:
        self.path, self.settings, self.context = path, options, context
        self.outputs = OutputOptions(options, context.outputs)
        # `batches` may fill in the rest, before its first batch.
        self.specs: dict[str, TensorSpec] = {}  # an output's quantization, where the source gives it
        self.printed: defaultdict[str, PrintedNumbers] = defaultdict(PrintedNumbers)  # parses outputs that are text
        self.tags: list[str] = []
        self.details: dict[str, Any] = {}
        self.task: str | None = None  # where the source holds finished results of one task
        self.has_batch_axis = False  # whether a frame's leading axis of length 1 is a batch's
        self.declares_order = False  # whether the format says that frame n is line n of the labels
        self.exported: Experiment | None = None

    @classmethod
    @abstractmethod
    def detect(cls, path: Path) -> bool:
        """Whether the file or folder looks like this format. Reads little."""

    def repeats(self) -> Iterator[Iterator[FrameBatch]]:
        """The batches of each later pass over the same frames, where the source holds several."""
        return iter(())

    @abstractmethod
    def batches(self) -> Iterator[FrameBatch]:
        """The frames, a few megabytes at a time. Raises InputError, naming the file, for bad input."""
