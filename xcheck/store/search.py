"""Runs a parsed query. Its SQL is made of this file's own text; whatever a user wrote is bound as a parameter."""

import json
import sqlite3
from typing import Any

from xcheck.records.query import Condition, Expression, Junction, Negation, Query, QueryField, SortKey
from xcheck.records.tracking import StoredPoint
from xcheck.store import rows
from xcheck.store.schema import LISTING

_STATUS = (
    "CASE WHEN e.status = 'running' AND NOT is_alive(e.writer_host, e.writer_process, e.heartbeat) "
    "THEN 'interrupted' ELSE e.status END"
)
_COLUMNS = LISTING | {"status": _STATUS, "tag": LISTING["tags"]}
_LISTED = f"e.status IS NOT '{rows.PENDING}'"
# Each is one value as `{}` reads it. Text that only starts with digits is no number.
_GROUPS = {
    "meta": "(SELECT {} FROM (SELECT value AS v FROM meta WHERE experiment_id = e.id AND key = {}))",
    "options": "(SELECT {} FROM (SELECT o.value AS v FROM provenance p, json_each(p.value) o "
    "WHERE p.experiment_id = e.id AND p.key = 'options' AND o.key = {}))",
}
_AS_TEXT = "CAST(v AS TEXT)"
_AS_NUMBER = "CASE WHEN CAST(v AS NUMERIC) = v THEN CAST(v AS NUMERIC) END"
_AS_EITHER = f"coalesce({_AS_NUMBER}, v)"
_RELATIONS = {relation: relation for relation in ("=", "!=", "<", "<=", ">", ">=", "in", "like")}


def identifiers(connection: sqlite3.Connection, query: Query) -> list[str]:
    writer = _SqlWriter()
    order = ", ".join([*map(writer.order, query.sort), "e.created", "e.rowid"])
    page = f"LIMIT {writer.bound(min(query.limit or -1, 2**62))} OFFSET {writer.bound(query.offset)}"
    statement = f"SELECT e.id FROM experiments e WHERE {writer.where(query)} ORDER BY {order} {page}"
    return [identifier for (identifier,) in _rows(connection, statement, writer.parameters)]


def count(connection: sqlite3.Connection, query: Query) -> int:
    writer = _SqlWriter()
    statement = f"SELECT count(*) FROM experiments e WHERE {writer.where(query)}"
    return int(_rows(connection, statement, writer.parameters)[0][0])


def points(connection: sqlite3.Connection, series: str) -> list[StoredPoint]:
    declared = _GROUPS["meta"].format("v", "'machine'")
    statement = f"""SELECT e.id, e.name, s.name, e.created, {_STATUS}, e.frames,
            CASE WHEN e.top1 NOT NULL THEN json_extract(e.record, '$.accuracy')
                ELSE json_extract(e.record, '$.metrics') END,
            e.p50_ms, {LISTING["size_bytes"]}, coalesce({declared}, {LISTING["cpu"]}), v.verdict, v.distance, v.measure,
            (SELECT text FROM notes WHERE experiment_id = e.id AND accepts ORDER BY created DESC LIMIT 1)
        FROM series s JOIN experiments e ON e.id = s.experiment_id
        LEFT JOIN verdicts v
            ON v.rowid = (SELECT rowid FROM verdicts WHERE experiment_id = e.id ORDER BY created DESC LIMIT 1)
        WHERE s.name = :series AND {_LISTED} ORDER BY e.created, e.rowid"""
    found = _rows(connection, statement, {"series": series})
    return [StoredPoint._make((*row[:6], _scores(row[6]), *row[7:])) for row in found]


def _scores(stored: str | None) -> dict[str, float]:
    return {name: value for name, value in json.loads(stored or "{}").items() if value is not None}


def _rows(connection: sqlite3.Connection, statement: str, parameters: dict[str, Any]) -> list[Any]:
    connection.create_function("is_alive", 3, rows.is_alive)
    return connection.execute(statement, parameters).fetchall()


class _SqlWriter:
    def __init__(self) -> None:
        self.parameters: dict[str, Any] = {}

    def bound(self, value: object) -> str:
        name = f"p{len(self.parameters)}"
        self.parameters[name] = value
        return f":{name}"

    def where(self, query: Query) -> str:
        return " AND ".join([_LISTED, *map(self._expression, query.conditions)])

    def order(self, key: SortKey) -> str:
        return f"{self._value(key.field, _AS_EITHER)} {'DESC' if key.is_descending else 'ASC'} NULLS LAST"

    def _expression(self, expression: Expression) -> str:
        match expression:
            case Negation(operand):
                return f"NOT {self._expression(operand)}"
            case Junction(word, operands):
                return f"({(' AND ' if word == 'and' else ' OR ').join(map(self._expression, operands))})"
        return self._on_tags(expression) if expression.field.name == "tag" else self._condition(expression)

    def _condition(self, condition: Condition) -> str:
        if condition.relation == "is null":
            return f"({self._value(condition.field, 'v')} IS NULL)"
        texts = [value for value in condition.values if isinstance(value, str)]
        numbers = [value for value in condition.values if not isinstance(value, str)]
        tests = [
            f"{self._value(condition.field, reading)} {self._test(condition.relation, values)}"
            for reading, values in ((_AS_TEXT, texts), (_AS_NUMBER, numbers))
            if values
        ]
        return f"({' OR '.join(tests)})"

    def _on_tags(self, condition: Condition) -> str:
        """It holds if it holds for one of the tags; but `!=` means that none is equal."""
        relation = "=" if condition.relation == "!=" else condition.relation
        test = "NOT NULL" if relation == "is null" else self._test(relation, condition.values)
        is_absent = condition.relation in ("!=", "is null")
        return f"(e.id {'NOT ' * is_absent}IN (SELECT experiment_id FROM tags WHERE tag {test}))"

    def _test(self, relation: str, values: Any) -> str:
        return f"{_RELATIONS[relation]} ({', '.join(map(self.bound, values))})"

    def _value(self, field: QueryField, reading: str) -> str:
        if field.name in _GROUPS:
            return _GROUPS[field.name].format(reading, self.bound(field.key))
        return _COLUMNS.get(field.name) or f"json_extract(e.record, {self.bound(f'$.metrics.{field.name}')})"
