"""Text as people save it: any BOM, UTF-16, Windows-1252, any line ending, any common separator."""

import codecs
import csv
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO

from xcheck.formats.files import open_binary
from xcheck.records.errors import InputError
from xcheck.records.limits import MAX_LINE_LENGTH, MAX_TEXT_BYTES

SEPARATORS = ("\t", ";", ",", "|")
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    """Takes the rest of the line: it was saved in one encoding, and a call per byte would crawl on binary files."""
    assert isinstance(error, UnicodeDecodeError)
    line_end = error.object.find(b"\n", error.end)
    end = error.end if error.encoding != "utf-8" else len(error.object) if line_end < 0 else line_end
    return error.object[error.start : end].decode("cp1252", "replace"), end


codecs.register_error("xcheck-windows-1252", _as_windows_1252)


def _encoding(head: bytes) -> str:
    for mark, encoding in _BOMS:
        if head.startswith(mark):
            return encoding
    for encoding, high_bytes, low_bytes in (("utf-16-le", head[1::2], head[::2]), ("utf-16-be", head[::2], head[1::2])):
        if high_bytes.count(0) > 0.9 * len(high_bytes) and 0 not in low_bytes:
            return encoding
    return "utf-8-sig"


def open_text(path: Path) -> TextIO:
    """A stream with `\\n` line ends. Bytes that are not UTF-8 are read as Windows-1252."""
    raw = open_binary(path)
    return io.TextIOWrapper(raw, encoding=_encoding(raw.peek(256)[:256]), errors="xcheck-windows-1252")


def stream_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, stripped, with its number from 1. Memory is bounded by the longest line."""
    with open_text(path) as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_LENGTH + 1), ""), 1):
            if len(line) > MAX_LINE_LENGTH:
                raise InputError(
                    f"{path} line {number} is longer than the limit of {MAX_LINE_LENGTH:,} characters. "
                    "Is this the right file?"
                )
            if line.strip(" \t\n\xa0\x1a\ufeff").strip():
                yield number, line.strip(" \n\xa0\x1a\ufeff")


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The lines of a file that a person typed, such as labels. Refuses binary and outsized files."""
    if path.is_file() and path.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_TEXT_BYTES:,} bytes. Is this the right file?")
    lines = []
    for number, line in stream_lines(path):
        if "\0" in line:
            raise InputError(f"{path} is not a text file (line {number} holds binary data). Save it as text or CSV.")
        lines.append((number, line))
    return lines


def read_text(path: Path) -> str:
    """A whole small file, such as TOML, with its lines where they were."""
    with open_text(path) as stream:
        text = stream.read(MAX_LINE_LENGTH + 1)
    if len(text) > MAX_LINE_LENGTH:
        raise InputError(f"{path} is longer than the limit of {MAX_LINE_LENGTH:,} characters. Is this the right file?")
    return text


def guess_separator(lines: Sequence[str]) -> str | None:
    """The separator that most lines hold outside quotes, or None if they hold none."""
    sample = lines[:200]
    if sample and sample[0].lower().startswith("sep=") and len(sample[0]) == 5:
        return sample[0][4]
    unquoted = ["".join(line.split('"')[::2]) for line in sample]
    shares = {separator: sum(separator in line for line in unquoted) for separator in SEPARATORS}
    best = max(shares, key=lambda separator: shares[separator])
    return best if shares[best] * 2 > len(sample) else None


def split_cells(line: str, separator: str) -> list[str]:
    """The stripped cells of one line, without empty ones at its end."""
    if '"' in line:
        try:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        except csv.Error as error:
            raise InputError(f"The line that starts {line[:40]!r} is not valid CSV: {error}.") from None
    else:
        cells = line.split(separator)
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def defuse_formula(text: str) -> str:
    """Text that a spreadsheet will not run as a formula. `restore_formula` undoes it exactly."""
    return f"'{text}" if text.lstrip("'").startswith(("=", "+", "-", "@", "\t", "\r")) else text


def restore_formula(text: str) -> str:
    return text[1:] if text.startswith("'") and defuse_formula(text) != text else text
