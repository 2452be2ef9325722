"""Numbers that were printed as text: how they are written, and how much the printing may have changed them."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from xcheck.records.errors import InputError
from xcheck.records.tensors import Array

_NUMBER = re.compile(r"\s*[-+]?(\d*)(\.\d*)?(?:[eE]([-+]?\d{1,3}))?\s*")
_SEPARATORS = str.maketrans("[](){},;|", " " * 9)
_NAN = re.compile(r"[-+]?(nan\(\w*\)|1\.#(qnan|snan|ind)\d*)", re.IGNORECASE)
_DECIMAL_COMMA_SIGN = re.compile(r"(?<!\d)0,\d\d|,0\d|,\d{4}")
_FULL_SAMPLE = 50_000  # after this many numbers, only the first few of each vector are looked at
_THIN_SAMPLE = 4
_LOSSLESS_DIGITS = 15
_GAPS = "'\u2019\xa0\u202f"
_FORMATTED_NUMBER = r"[-+]?\d+{}\d+([eE][-+]?\d+)?"
_GROUPED = r"[-+]?[1-9]\d{{0,2}}([{}]\d{{3}})+({}\d+)?"
# By the decimal mark. `1,003` is both a fraction with a comma and a grouped number with a point.
_FRACTIONS = {mark: re.compile(_FORMATTED_NUMBER.format(re.escape(mark))) for mark in ".,"}
_GROUPS = {mark: re.compile(_GROUPED.format(f"{other} {_GAPS}", re.escape(mark))) for mark, other in (".,", ",.")}


def split_numbers(text: str) -> list[str]:
    """The words of a printed vector, whatever its brackets and separators."""
    return text.translate(_SEPARATORS).split()


def with_decimal_points(text: str) -> str:
    """`0,25; 0,75` as a device in another locale prints it. Pairs of integers, such as `3,7`, stay as they are."""
    if "." in text or not _DECIMAL_COMMA_SIGN.search(text):
        return text
    words = re.split(r",?[\s;]+", text.strip("[]() \n"))
    is_one_per_word = all(word.count(",") <= 1 for word in words)
    return " ".join(words).replace(",", ".") if is_one_per_word and len(words) > 1 else text


def to_number(word: str) -> float | None:
    try:
        return None if "_" in word else float(word.replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return np.nan if _NAN.fullmatch(word) else None


class PrintedNumbers:
    """Parses one output's values, and learns their format from all of them, since any one may have lost its zeros."""

    def __init__(self) -> None:
        self.is_rounded = False  # known to be, as a log is; else short numbers such as 0.5 are taken as exact
        self.least_digits = 0  # significant ones, where the writer's format is known
        self._seen = 0
        self._places: set[int] = set()  # of last digits: 4 for 0.1234
        self._digits = 0  # the most significant digits in a number,
        self._places_at_most_digits: set[int] = set()  # and where those numbers end
        self._has_fraction = self._has_exponent = self._keeps_zeros = False

    @property
    def are_integers(self) -> bool:
        return bool(self._places) and not self._has_fraction

    def parse(self, words: Sequence[str], where: str) -> Array:
        try:
            values = np.array(words, np.float64)
        except ValueError:
            numbers = [to_number(word) for word in words]
            if None in numbers:
                word = words[numbers.index(None)]
                raise InputError(
                    f"{where} holds {repr(word[:40]) if word else 'an empty cell'} where a number should be. "
                    "Correct it, or write that frame again."
                ) from None
            values = np.array(numbers, np.float64)
        for word in set(words if self._seen < _FULL_SAMPLE else words[:_THIN_SAMPLE]):
            self._learn(word)
        self._seen += len(words)
        return values

    def errors(self) -> tuple[float, float]:
        """Half of the last printed digit: as an amount, and as a share of the value."""
        if not self._has_fraction or not self._places or self._digits >= _LOSSLESS_DIGITS:
            return 0.0, 0.0
        if self.least_digits:
            return 0.0, 0.5 * 10.0 ** (1 - max(self._digits, self.least_digits))
        absolute = 0.5 * 10.0 ** -max(0, *self._places)
        is_fixed = len(self._places) == 1 and not self._has_exponent
        if not (self.is_rounded or self._digits >= 3 or (is_fixed and self._keeps_zeros) or max(self._places) >= 3):
            return 0.0, 0.0
        if is_fixed or self._places_at_most_digits <= {max(self._places)}:
            return absolute, 0.0
        # As %g prints: larger numbers end sooner. Small ones alone, such as 1e-05, say nothing about the others.
        return absolute, 0.5 * 10.0 ** (1 - self._digits) if self._digits >= 3 or self._keeps_zeros else 0.0

    def _learn(self, word: str) -> None:
        match = _NUMBER.fullmatch(word)
        if not match:
            self._has_fraction = True  # NaN or infinity
            return
        whole, fraction, exponent = match[1], (match[2] or "")[1:], match[3]
        self._has_fraction |= match[2] is not None or exponent is not None
        self._has_exponent |= exponent is not None
        self._keeps_zeros |= len(fraction) > 1 and fraction.endswith("0")
        digits, place = len((whole + fraction).lstrip("0")), len(fraction) - int(exponent or 0)
        self._places.add(place)
        if digits > self._digits:
            self._digits, self._places_at_most_digits = digits, {place}
        elif digits == self._digits > 0:
            self._places_at_most_digits.add(place)


def _readings(cell: str) -> dict[str, str]:
    """The cell as a plain number, by each decimal mark under which it is one."""
    return {
        mark: re.sub(rf"[^-+\deE{mark}]", "", cell).replace(",", ".")
        for mark in ".,"
        if _FRACTIONS[mark].fullmatch(cell) or _GROUPS[mark].fullmatch(cell)
    }


def plain_number(text: str) -> str:
    """One number, without a decimal comma or groups. Raises ValueError for `1,003`, which may be either."""
    if "," not in text:
        return text
    (plain,) = set(_readings(text.strip()).values())
    return plain


def _is_one_number(text: str) -> bool:
    return to_number(text) is not None or bool(_readings(text))


def _is_list(cell: str) -> bool:
    words = split_numbers(cell.removesuffix("%"))
    return len(words) > 1 and to_number(words[0]) is not None and not _is_one_number(cell.strip(" %"))


class NumberStyle:
    """Learns a table's decimal mark from its first rows, and refuses a cell that could be either of two numbers."""

    def __init__(self, path: Path, rows: Sequence[Sequence[str]]) -> None:
        self._path = path
        self._lists = {column for row in rows for column, cell in enumerate(row) if _is_list(cell)}
        self._decimal_marks: set[str] = set()
        numbers = set()  # the columns that hold a single number for sure
        for row in rows:
            for column, cell in enumerate(row):
                readings = _readings(cell.removesuffix("%").strip())
                if column not in self._lists and len(set(readings.values())) == len(readings) == 1:
                    self._decimal_marks |= {mark for mark in readings if mark in cell}
                if to_number(cell) is not None or any("." in number for number in readings.values()):
                    numbers.add(column)
        # `65,970,230` and `65 970 230` are class ids, unless their column has other numbers.
        self._lists |= set(range(max(map(len, rows), default=0))) - numbers - self._columns_with_gaps(rows)
        self._has_decimal_commas = self._decimal_marks == {","}
        self._may_change = re.compile(f"[,%( {_GAPS}{'.' if self._has_decimal_commas else ''}]").search

    @staticmethod
    def _columns_with_gaps(rows: Sequence[Sequence[str]]) -> set[int]:
        return {column for row in rows for column, cell in enumerate(row) if set(cell) & set(_GAPS)}

    def plain(self, cells: list[str], line: int) -> list[str]:
        if not self._may_change("".join(cells)):
            return cells
        return [self._plain(cell, column, line) for column, cell in enumerate(cells)]

    def _plain(self, cell: str, column: int, line: int) -> str:
        if not self._may_change(cell):
            return cell
        if self._has_decimal_commas and column not in self._lists and _FRACTIONS[","].fullmatch(cell):
            return cell.replace(",", ".")
        if cell.startswith("(") and _is_one_number(cell[1:].removesuffix(")").strip(" %")):
            raise InputError(
                f"{self._path} line {line} holds {cell[:40]!r}, which may be a negative number or a list of one. "
                "Save it with a minus sign, or without the brackets."
            )
        is_percentage = cell.endswith("%")
        text = cell.removesuffix("%").strip()
        if column in self._lists and not is_percentage:
            return cell
        readings = _readings(text)
        if len(set(readings.values())) > 1:
            text = readings[self._decimal_mark(cell, line)]
        elif readings:
            text = next(iter(readings.values()))
        if to_number(text) is None:
            return cell
        return f"{text}e-2" if is_percentage else text

    def _decimal_mark(self, cell: str, line: int) -> str:
        if "." in cell and not self._has_decimal_commas:
            return "."
        if "," in cell and len(self._decimal_marks) == 1:
            return next(iter(self._decimal_marks))
        raise InputError(
            f"{self._path} line {line} holds {cell!r}, which may be a fraction or a number of thousands. "
            "Save the table with decimal points, and without thousands separators."
        )
