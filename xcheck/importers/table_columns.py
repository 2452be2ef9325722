"""What each column of a table of results holds, by its heading."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from xcheck.records.errors import some, warn

_ROLES = {
    "frame": r"(frame|file|image|img|sample|input|path|name|id)s?( ?(name|path|id|file|number|no|index|idx))?|qsl idx",
    "label": r"(true |gt )?(label|target|ground ?truth|truth|gt)( ?(id|idx|index|name))?|true class|class correct",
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
class Columns:
    """Positions. `roles` holds the first column of each role; `values` those that are left."""

    headings: Sequence[str]
    roles: dict[str, int] = field(default_factory=dict)
    ranked_classes: list[int] = field(default_factory=list)
    ranked_scores: list[int] = field(default_factory=list)
    values: list[int] = field(default_factory=list)

    @classmethod
    def from_headings(cls, headings: Sequence[str]) -> "Columns":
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
