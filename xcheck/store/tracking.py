"""An experiment's rows of `series`, `meta`, `notes` and `verdicts`, and back."""

import json
import sqlite3
from collections.abc import Iterable, Sequence
from typing import Any

from xcheck.records.experiment import Experiment
from xcheck.records.plain import to_plain
from xcheck.records.tracking import SavedVerdict

_VERDICT_COLUMNS = ("created", "command", "verdict", "reference_id", "distance", "measure")
# Each table, which is also a field of Experiment, and what reads it for a row of `experiments e`.
SELECTED = {
    "series": "(SELECT name FROM series WHERE experiment_id = e.id)",
    "meta": "(SELECT json_group_object(key, value) FROM meta WHERE experiment_id = e.id)",
    "notes": "(SELECT json_group_array(json_array(created, text, accepts)) FROM notes WHERE experiment_id = e.id)",
    "verdicts": "(SELECT json_group_array(json_array(created, details)) FROM verdicts WHERE experiment_id = e.id)",
}


def fields_of(series: str | None, meta: str, notes: str, verdicts: str) -> dict[str, Any]:
    """As plain values, from what SELECTED gives."""
    return {
        "series": series,
        "meta": json.loads(meta),
        "notes": [{"created": at, "text": text, "accepts": bool(flag)} for at, text, flag in sorted(json.loads(notes))],
        "verdicts": [json.loads(details) for _, details in sorted(json.loads(verdicts))],
    }


def add(connection: sqlite3.Connection, experiment: Experiment) -> tuple[str, ...]:
    """Stores what the repo lacks, and returns the kinds of what was new."""
    _insert(connection, "series", experiment.id, [(experiment.series,)] if experiment.series else [])
    notes = [(note.created, note.text, note.accepts) for note in experiment.notes]
    added = {
        "meta": _insert(connection, "meta", experiment.id, experiment.meta.items()),
        "note": _insert(connection, "notes", experiment.id, notes),
        "verdict": add_verdicts(connection, experiment.id, experiment.verdicts),
    }
    return tuple(kind for kind, is_new in added.items() if is_new)


def add_verdicts(connection: sqlite3.Connection, identifier: str, verdicts: Sequence[SavedVerdict]) -> bool:
    """`details` holds the whole record. The other columns repeat what searches need."""
    rows = [(*map(plain.get, _VERDICT_COLUMNS), json.dumps(plain)) for plain in to_plain(verdicts)]
    return _insert(connection, "verdicts", identifier, rows)


def remove_verdict(connection: sqlite3.Connection, identifier: str, verdict: SavedVerdict) -> None:
    connection.execute("DELETE FROM verdicts WHERE experiment_id = ? AND created = ?", (identifier, verdict.created))


def forget_context(connection: sqlite3.Connection, experiment: Experiment) -> None:
    for table in ("meta", "notes", "verdicts"):
        connection.execute(f"DELETE FROM {table} WHERE experiment_id = ?", (experiment.id,))


def series_sizes(connection: sqlite3.Connection) -> dict[str, int]:
    """A run that was given no name has one that ends with its id, and makes no series."""
    is_named = "count(*) > 1 OR substr(name, -8) != substr(experiment_id, 1, 8)"
    return dict(connection.execute(f"SELECT name, count(*) FROM series GROUP BY name HAVING {is_named}").fetchall())


def _insert(connection: sqlite3.Connection, table: str, identifier: str, rows: Iterable[Sequence[object]]) -> bool:
    before = connection.total_changes
    for row in rows:
        connection.execute(f"INSERT OR IGNORE INTO {table} VALUES (?{', ?' * len(row)})", (identifier, *row))
    return connection.total_changes > before
