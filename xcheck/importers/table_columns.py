"""What each column of a table of results holds, and the cells that describe a frame."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from xcheck.formats.text import FRAME_HEADINGS, LABEL_HEADINGS
from xcheck.importers.base import Importer
from xcheck.importers.printed import to_number
from xcheck.records.errors import InputError, some, warn

_ROLES = {
    "frame": rf"({FRAME_HEADINGS}|input)s?( ?(name|path|id|file|number|no|index|idx))?|qsl idx",
    "label": rf"(true |gt )?({LABEL_HEADINGS}|truth)( ?(id|idx|index|name))?|true class|class correct",
    "latency": r"(latency|time|duration)( ms)|latency",
    "output": r"(output|tensor)( ?name)?",
    "class": r"class(es)?( ?(id|idx|index))?s?|category|top ?k|topn",
    "prediction": r"(pred|predicted|prediction)( ?(class|label))?( ?(id|idx|index))?|class topmost|argmax",
    "index": r"index|idx|element|position|variable|i",
    "value": r"(value|score|prob|logit|confidence)s?|probabilit(y|ies)",
    "counter": r"|unnamed \d+|#",
    "ignored": r"rank|digest|timestamp|date|correct|class name|name \d+|schema",
}
_RANKED_CLASS = re.compile(r"(?:class|top|pred) ?(\d{1,4})(?: (?:class|id|index))?")
_RANKED_SCORE = re.compile(
    r"(?:score|prob|probability|confidence) ?(\d{1,4})|top ?(\d{1,4}) (?:score|prob|probability|confidence)"
)
_ELEMENT = re.compile(r"(.*?)(?:\[(\d{1,9})\]|[ _.:-]?(\d{1,9}))")
_MILLISECONDS = {"ns": 1e-6, "us": 1e-3, "\N{MICRO SIGN}s": 1e-3, "ms": 1.0, "s": 1e3}
_DURATION = re.compile(rf"(\d+(?:\.\d+|,(?!\d{{3}}\D)\d+)?)\s?({'|'.join(_MILLISECONDS)})")
# A line's number, and its cells.
Row = tuple[int, Sequence[Any]]


def _plain(heading: str) -> str:
    return re.sub(r"[^\w#]+|_+", " ", heading.casefold()).strip()


def role_of(heading: str) -> str | None:
    return next((role for role, pattern in _ROLES.items() if re.fullmatch(pattern, _plain(heading))), None)


def are_numbered(headings: Iterable[str]) -> bool:
    """Whether most are the elements of vectors, as `p0`, `p1` and `boxes[0]` are."""
    matches = [_ELEMENT.fullmatch(heading) for heading in headings]
    elements = {(match[1], int(match[2] or match[3])) for match in matches if match}
    in_series = [match for match in matches if match and (match[2] or (match[1], 1) in elements)]
    return bool(in_series) and 2 * len(in_series) >= len(matches)


@dataclass
class ColumnRoles:
    """Positions. `roles` holds the first column of each role; `values` those that are left."""

    headings: Sequence[str]
    roles: dict[str, int] = field(default_factory=dict)
    ranked_classes: list[int] = field(default_factory=list)
    ranked_scores: list[int] = field(default_factory=list)
    values: list[int] = field(default_factory=list)

    @classmethod
    def from_headings(cls, headings: Sequence[str]) -> "ColumnRoles":
        columns = cls(headings)
        for position, heading in enumerate(headings):
            role = role_of(heading)
            if role is None or (role == "value" and role in columns.roles):
                columns.values.append(position)
            else:
                columns.roles.setdefault(role, position)
        roles = columns.roles
        if "frame" not in roles and (role := "index" if "index" in roles else "counter") in roles:
            roles["frame"] = roles.pop(role)
        columns._take_ranked()
        return columns

    def _take_ranked(self) -> None:
        """`class_1` is the best class only beside `score_1`; alone, it heads the score of class 1."""
        plain = {position: _plain(self.headings[position]) for position in self.values}
        classes = {int(m[1]): position for position, text in plain.items() if (m := _RANKED_CLASS.fullmatch(text))}
        scores = {
            int(m[1] or m[2]): position for position, text in plain.items() if (m := _RANKED_SCORE.fullmatch(text))
        }
        is_paired = classes.keys() == scores.keys()
        if classes and (is_paired or all(plain[position].startswith("top") for position in classes.values())):
            self.ranked_classes = [classes[rank] for rank in sorted(classes)]
            self.ranked_scores = [scores[rank] for rank in sorted(scores)] if is_paired else []
            taken = {*self.ranked_classes, *self.ranked_scores}
            self.values = [position for position in self.values if position not in taken]

    def outputs(self, positions: Sequence[int], known: Sequence[str]) -> dict[str, list[int]]:
        """Columns of single numbers, grouped into outputs: by `name[i]` or `name_i`, or by the reference's names."""
        groups: dict[str, dict[int, int]] = {}
        for position in positions:
            heading = self.headings[position]
            match = None if heading in known else _ELEMENT.fullmatch(heading)
            name, index = (match[1], int(match[2] or match[3])) if match else (heading, 0)
            groups.setdefault(name, {})[index] = position
        is_whole = sum(map(len, groups.values())) == len(positions)
        is_grouped = all(len(group) > 1 or name in known for name, group in groups.items())
        is_bracketed = all(self.headings[position].endswith("]") for position in positions)
        series = [group for group in groups.values() if len(group) > 1]
        if (
            is_whole
            and not (is_grouped or is_bracketed)
            and len(series) == 1
            and {1, len(series[0]) - 1} <= {*series[0]}
        ):
            others = [self.headings[position] for position in positions if position not in series[0].values()]
            warn(f"Left out the columns {some(others)}, which are not part of the numbered ones.")
            return {"output": [series[0][index] for index in sorted(series[0])]}
        if not is_whole or not (is_grouped or is_bracketed):
            return {"output": list(positions)}
        named = len(groups) > 1 or is_bracketed
        return {(name if named else "") or "output": [g[i] for i in sorted(g)] for name, g in groups.items()}


class TableCells:
    def __init__(self, importer: Importer, columns: ColumnRoles) -> None:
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
