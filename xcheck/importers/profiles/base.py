"""The protocol that every importer of timings implements."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from xcheck.formats.text import open_text
from xcheck.records.errors import InputError
from xcheck.records.options import Option
from xcheck.records.timing import OpSamples

MICROSECONDS = {"ns": 1e-3, "us": 1.0, "ms": 1e3, "s": 1e6}
SKIP = Option("skip", "Inferences to leave out at the start, as warm-up.", int, 0, minimum=0)
_HEAD_CHARACTERS = 2**18  # a tool's log lines may come before its table
_LONGEST_DURATION = 1e18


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
            number = float(_plain_number(value) if isinstance(value, str) else value)  # type: ignore[arg-type]
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if isinstance(value, bool) or not 0 <= number < _LONGEST_DURATION:
            raise self.broken(f"{where} has {str(value)[:40]!r} where a duration belongs")
        return number


def _plain_number(text: str) -> str:
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise ValueError(text)  # a thousand, or a decimal comma: no telling which
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?", text):
        return text.replace(",", "")
    return text.replace(",", ".")


def head(path: Path) -> str:
    """The start of a text file in lower case, for `detect`; empty for a folder."""
    if not path.is_file():
        return ""
    with open_text(path) as text:
        return text.read(_HEAD_CHARACTERS).lower()
