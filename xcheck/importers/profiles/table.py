"""Tables that tools print: a header among other lines, then rows of cells."""

import re
from collections.abc import Iterator
from pathlib import Path

from xcheck.formats.text import SEPARATORS, split_cells, stream_lines
from xcheck.importers.profiles.base import head
from xcheck.records.errors import InputError

_BOX = "│"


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
