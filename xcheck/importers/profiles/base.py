"""The protocol that every importer of timings implements, and the tables that tools print."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

from xcheck.formats.text import SEPARATORS, open_text, split_cells, stream_lines
from xcheck.importers.printed import plain_number
from xcheck.records.errors import InputError
from xcheck.records.options import Option
from xcheck.records.timing import OpSamples

MICROSECONDS = {"ns": 1e-3, "us": 1.0, "ms": 1e3, "s": 1e6}
SKIP = Option("skip", "Inferences to leave out at the start, as warm-up.", int, 0, minimum=0)
_HEAD_CHARACTERS = 2**18  # a tool's log lines may come before its table
_LONGEST_DURATION = 1e18
_BOX = "│"


class ProfileImporter(ABC):
    """Reads one tool's per-op timings. A subclass implements `detect` and `events`."""

    options: ClassVar[tuple[Option, ...]] = ()
    # Whether ops that an accelerator left to the CPU would be among its events. If not, --no-fallback cannot pass.
    shows_cpu_ops: ClassVar[bool] = False

    def __init__(self, path: Path, options: Mapping[str, Any]) -> None:
        self.path, self.settings = path, options
        # `events` may fill these in.
        self.latency: OpSamples | None = None  # whole inferences, where the tool times them apart from its ops
        self.accelerator_requested = False
        self.estimated = False  # by a compiler: nothing ran
        self.omits_cpu_ops = False  # this file does, though others of its format show them
        self.notes: list[str] = []

    @classmethod
    @abstractmethod
    def detect(cls, path: Path) -> bool:
        """Whether the file looks like this format. Reads little."""

    @abstractmethod
    def events(self) -> list[OpSamples]:
        """Ops in the order in which they ran, and the events around them. Raises InputError for bad input."""

    def broken(self, why: str) -> InputError:
        return InputError(f"{self.path} is cut or corrupt: {why}. Copy the whole file again, or record it again.")

    def duration(self, value: object, where: str) -> float:
        """A number that is finite and not negative. Text may have a decimal comma or groups of digits."""
        try:
            number = float(plain_number(value) if isinstance(value, str) else value)  # type: ignore[arg-type]
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if isinstance(value, bool) or not 0 <= number < _LONGEST_DURATION:
            raise self.broken(f"{where} has {str(value)[:40]!r} where a duration belongs")
        return number


def head(path: Path, length: int = _HEAD_CHARACTERS) -> str:
    """The start of a text file in lower case, for `detect`; empty for a folder."""
    if not path.is_file():
        return ""
    with open_text(path) as text:
        return text.read(length).lower()


def column_key(heading: str) -> str:
    """A heading's letters and digits, in lower case."""
    return re.sub(r"[^a-z0-9]", "", heading.lower())


def has_columns(path: Path, *keys: str) -> bool:
    """Whether a line near the start of the file names all of these."""
    lines = re.sub(r"[ _-]", "", head(path)).split("\n")
    return any(all(key in line for key in keys) for line in lines)


def table_rows(path: Path, known_column: str, what: str) -> Iterator[tuple[int, dict[str, str]]]:
    """The line number and the cells, by column key, of each row below the header that holds `known_column`.

    A header that comes again, as in a file that a tool appends to, is skipped. So are rules and lines of prose.
    """
    header: list[str] = []
    separator = ""
    for number, line in stream_lines(path):
        if not header:
            separator = max((_BOX, *SEPARATORS), key=line.count)
        cells = _cells(line, separator) if separator in line else []
        if any(cell[:1].lower() == known_column[0] and column_key(cell) == known_column for cell in cells):
            header = [column_key(cell) for cell in cells]
        elif header and any(map(column_key, cells)):
            yield number, dict(zip(header, cells))
    if not header:
        raise InputError(f"{path} holds no table of {what}.")


def _cells(line: str, separator: str) -> list[str]:
    if separator == _BOX:
        return [cell.strip() for cell in line.split(separator)]
    return split_cells(line, separator)
