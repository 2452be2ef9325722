"""The cells of a table that describe a frame: its name, label, latency and classes."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from xcheck.importers.base import Importer
from xcheck.importers.printed import to_number
from xcheck.importers.table_columns import Columns
from xcheck.records.errors import InputError, warn

_MILLISECONDS = {"ns": 1e-6, "us": 1e-3, "\N{MICRO SIGN}s": 1e-3, "ms": 1.0, "s": 1e3}
_DURATION = re.compile(rf"(\d+(?:\.\d+|,(?!\d{{3}}\D)\d+)?)\s?({'|'.join(_MILLISECONDS)})")

# A line's number, and its cells.
Row = tuple[int, Sequence[Any]]


class TableCells:
    def __init__(self, importer: Importer, columns: Columns) -> None:
        self._importer, self.columns = importer, columns
        names = importer.context.class_names
        counts = Counter(name.casefold() for name in names)
        self._classes = {name.casefold(): index for index, name in enumerate(names) if counts[name.casefold()] == 1}
        self._names = set(importer.context.names or ())

    def where(self, line: int) -> str:
        return f"{self._importer.path} line {line}"

    def text(self, row: Sequence[Any], role: str) -> str:
        return str(row[self.columns.roles[role]]) if role in self.columns.roles else ""

    def frame(self, row: Sequence[Any], count: int) -> str:
        """A number is a position among the reference's frames, unless one of those has it as its name."""
        context, first = self._importer.context, self._importer.settings["first"]
        if "frame" not in self.columns.roles:
            return context.name(count)
        text = self.text(row, "frame")
        if not text:
            raise InputError(f"A row of {self._importer.path} has no frame name. Give every row one.")
        number = whole_number(text)
        if number is None or (first is None and (text in self._names or context.names is None)):
            return context.named(text)
        if context.names and number == len(context.names) and not first:
            raise InputError(
                f"{self._importer.path} holds frame {number}, and {context.names_from} names frames 0 to {number - 1}. "
                "If they are numbered from 1, add -o first=1."
            )
        return context.name(number - (first or 0))

    def label(self, row: Sequence[Any]) -> int | None:
        text = self.text(row, "label")
        label = self.find_class(text)
        if text and label is None:
            warn(f"The labels in {self._importer.path.name} are not class ids, and are left out. Add --classes.")
        return label

    def latency(self, row: Sequence[Any]) -> float | None:
        text = self.text(row, "latency")
        if with_unit := _DURATION.fullmatch(text):
            return float(with_unit[1].replace(",", ".")) * _MILLISECONDS[with_unit[2]]
        milliseconds = to_number(text)
        if text and milliseconds is None:
            warn(f"Left out the latencies in {self._importer.path.name} that are not a number of milliseconds.")
        return milliseconds

    def find_class(self, text: str) -> int | None:
        number = whole_number(text)
        return self._classes.get(text.casefold()) if number is None else number

    def class_of(self, text: str, line: int) -> int:
        found = self.find_class(text)
        if found is None:
            raise InputError(f"{self.where(line)} has the class {text[:40]!r}. Give its index, or add --classes FILE.")
        return found

    def number(self, text: str, line: int) -> float:
        value = to_number(text)
        if value is None:
            raise InputError(f"{self.where(line)} holds {text[:40]!r} where a number should be. Correct it.")
        return value


def whole_number(text: str) -> int | None:
    value = to_number(text)
    return int(value) if value is not None and -1 <= value < 2**31 and value.is_integer() else None
