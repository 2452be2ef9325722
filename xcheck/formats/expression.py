"""Parses `--where` and `--sort`."""

import re
from collections.abc import Callable
from typing import Literal, NamedTuple, NoReturn, TypeVar

from xcheck.records.errors import InputError, did_you_mean
from xcheck.records.query import (
    FIELD_GROUPS,
    FIELD_TYPES,
    Condition,
    Expression,
    Junction,
    Negation,
    QueryField,
    Relation,
    SortKey,
)

T = TypeVar("T")
_TOKEN = re.compile(
    r"""\s*(?:(?P<text>'(?:[^']|'')*')
    |(?P<number>[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?%?(?![\w.-]))
    |(?P<word>\w[\w.-]*)
    |(?P<sign><=|>=|!=|<>|==|\S)
    |(?P<end>\Z))""",
    re.VERBOSE,
)
_RELATIONS: dict[str, Relation] = {
    "=": "=",
    "==": "=",
    "!=": "!=",
    "<>": "!=",
    "<": "<",
    "<=": "<=",
    ">": ">",
    ">=": ">=",
}
_SYNONYMS = {"tags": "tag", "latency_ms": "p50_ms", "latency": "p50_ms", "size": "size_bytes", "commit": "git_commit"}
_SWITCHES = {"true": 1.0, "false": 0.0}
# SQLite's own limits lie above these.
_MOST_NESTING, _MOST_TOKENS = 12, 1000


class _Token(NamedTuple):
    kind: str
    text: str
    start: int


def parse_where(text: str) -> Expression:
    parser = _ExpressionParser(text, "--where")
    return parser.whole(parser.disjunction(), "`and`, `or` or the end")


def parse_sort(text: str) -> tuple[SortKey, ...]:
    """Keys with commas between them. `-KEY` and `KEY desc` put the highest first."""
    parser = _ExpressionParser(text, "--sort")
    return parser.whole(parser.several(parser.sort_key, ","), "a comma or the end")


class _ExpressionParser:
    def __init__(self, text: str, flag: str) -> None:
        self._text, self._flag, self._place, self._depth = text, flag, 0, 0
        self._tokens = [
            _Token(kind, match[kind], match.start(kind)) for match in _TOKEN.finditer(text) if (kind := match.lastgroup)
        ]
        if invalid := re.search("[\0\ud800-\udfff]", text):
            self._fail("This is not valid text.", _Token("", "", invalid.start()))
        if len(self._tokens) > _MOST_TOKENS:
            self._fail(f"It has over {_MOST_TOKENS:,} parts. Shorten it.", self._tokens[_MOST_TOKENS])

    def whole(self, parsed: T, wanted: str) -> T:
        if self._next.kind != "end":
            self._expected(wanted)
        return parsed

    def several(self, parse: Callable[[], T], separator: str) -> tuple[T, ...]:
        found = [parse()]
        while self._takes(separator):
            found.append(parse())
        return tuple(found)

    def sort_key(self) -> SortKey:
        is_descending, field = self._takes("-"), self._field()
        return SortKey(field, not self._takes("asc") and (self._takes("desc") or is_descending))

    def disjunction(self) -> Expression:
        return self._joined("or", lambda: self._joined("and", self._operand))

    def _joined(self, word: Literal["and", "or"], parse: Callable[[], Expression]) -> Expression:
        operands = self.several(parse, word)
        return operands[0] if len(operands) == 1 else Junction(word, operands)

    def _operand(self) -> Expression:
        if self._depth > _MOST_NESTING:
            self._fail(f"It is nested over {_MOST_NESTING} deep. Flatten it.")
        self._depth += 1
        if self._takes("not"):
            found: Expression = Negation(self._operand())
        elif self._takes("("):
            found = self.disjunction()
            self._require(")")
        else:
            found = self._condition(self._field())
        self._depth -= 1
        return found

    def _condition(self, field: QueryField) -> Expression:
        if relation := _RELATIONS.get(self._next.text):
            self._place += 1
            return Condition(field, relation, (self._value(field),))
        asks_for_null, is_negated = self._takes("is"), self._takes("not")
        if asks_for_null:
            self._require("null")
            found = Condition(field, "is null")
        elif self._takes("in"):
            self._require("(")
            found = Condition(field, "in", self.several(lambda: self._value(field), ","))
            self._require(")")
        elif self._takes("like"):
            if self._next.kind != "text":
                self._expected("a pattern in single quotes, such as 'int8%'")
            found = Condition(field, "like", (self._value(field),))
        else:
            self._expected("one of = != < <= > >=, `in`, `like` or `is null`")
        return Negation(found) if is_negated else found

    def _field(self) -> QueryField:
        if self._next.kind != "word" or self._next.text.lower() in ("and", "or"):
            self._expected("a field, such as top1 or meta.KEY")
        name, _, key = self._next.text.partition(".")
        name = _SYNONYMS.get(name.lower(), name.lower())
        if name not in (FIELD_GROUPS if key else FIELD_TYPES):
            hint = did_you_mean(
                name, [*FIELD_TYPES, *_SYNONYMS, *(f"{group}.{key or 'KEY'}" for group in FIELD_GROUPS)]
            )
            known = f"The fields are {', '.join(FIELD_TYPES)}, meta.KEY and options.KEY."
            self._fail(f"There is no field {self._next.text}.{hint} {known}")
        self._place += 1
        return QueryField(name, key or None)

    def _value(self, field: QueryField) -> str | float:
        kind, text, _ = self._next
        value: str | float
        if kind == "text":
            if field.type == "number":
                self._fail(f"{field.name} is a number, and {text} is text. Compare it with a number, without quotes.")
            value = text[1:-1].replace("''", "'")
        elif kind == "number" or text.lower() in _SWITCHES:
            if field.type == "text":
                self._fail(f"{field.name} is text. Put the value in single quotes: '{text}'.")
            value = _SWITCHES[text.lower()] if kind == "word" else float(text.replace("%", "")) / 100 ** ("%" in text)
        elif text == "'":
            self._fail("This text has no closing quote. Add one; a quote within text is written twice.")
        else:
            self._expected("a number" if field.type == "number" else "a value; text goes in single quotes")
        self._place += 1
        return value

    @property
    def _next(self) -> _Token:
        return self._tokens[self._place]

    def _takes(self, word: str) -> bool:
        is_there = self._next.text.lower() == word
        self._place += is_there
        return is_there

    def _require(self, word: str) -> None:
        if not self._takes(word):
            self._expected(f"`{word}`")

    def _expected(self, wanted: str) -> NoReturn:
        found = "It ends here" if self._next.kind == "end" else f"Found {self._next.text}"
        self._fail(f"{found}, and expected {wanted}.")

    def _fail(self, message: str, token: _Token | None = None) -> NoReturn:
        start = (token or self._next).start
        line = "".join(character if character.isprintable() else " " for character in self._text)
        raise InputError(f"{self._flag}, column {start + 1}: {message}\n  {line}\n  {' ' * start}^")
