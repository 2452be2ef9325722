"""Numbers as spreadsheets format them: decimal commas, groups of digits, percentages and brackets."""

import re
from collections.abc import Sequence
from pathlib import Path

from xcheck.importers.printed import split_numbers, to_number
from xcheck.records.errors import InputError

_GAPS = "'\u2019\xa0\u202f"
_NUMBER = r"[-+]?\d+{}\d+([eE][-+]?\d+)?"
_GROUPED = r"[-+]?[1-9]\d{{0,2}}([{}]\d{{3}})+({}\d+)?"
# By the decimal mark. `1,003` is both a fraction with a comma and a grouped number with a point.
_FRACTIONS = {mark: re.compile(_NUMBER.format(re.escape(mark))) for mark in ".,"}
_GROUPS = {mark: re.compile(_GROUPED.format(f"{other} {_GAPS}", re.escape(mark))) for mark, other in (".,", ",.")}


def _readings(cell: str) -> dict[str, str]:
    """The cell as a plain number, by each decimal mark under which it is one."""
    return {
        mark: re.sub(rf"[^-+\deE{mark}]", "", cell).replace(",", ".")
        for mark in ".,"
        if _FRACTIONS[mark].fullmatch(cell) or _GROUPS[mark].fullmatch(cell)
    }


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
