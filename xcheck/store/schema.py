"""The tables, and the migrations that bring an older repo up to date. docs/repo.md describes the format."""

import sqlite3
from collections.abc import Callable

APPLICATION_ID = 0x7863686B  # "xchk"

_EXPERIMENT = "experiment_id TEXT NOT NULL REFERENCES experiments (id) ON DELETE CASCADE"
_CHUNKS = f"""(
    id INTEGER PRIMARY KEY, {_EXPERIMENT}, repeat INTEGER NOT NULL, field TEXT NOT NULL,
    start INTEGER NOT NULL, count INTEGER NOT NULL, dtype TEXT NOT NULL, shapes TEXT NOT NULL,
    checksum TEXT NOT NULL, data BLOB NOT NULL, UNIQUE (experiment_id, repeat, field, start))"""

# Released: never edit these statements. Append to MIGRATIONS instead.
_VERSION_1 = (
    """CREATE TABLE experiments (
        id TEXT PRIMARY KEY, name TEXT UNIQUE, created TEXT NOT NULL, status TEXT NOT NULL, task TEXT NOT NULL,
        frames INTEGER NOT NULL, top1 REAL, top5 REAL, p50_ms REAL,
        writer_host TEXT, writer_process TEXT, heartbeat REAL, replaces TEXT, seal TEXT,
        record TEXT NOT NULL, class_names TEXT NOT NULL)""",
    f"CREATE TABLE tags ({_EXPERIMENT}, tag TEXT NOT NULL, UNIQUE (experiment_id, tag))",
    "CREATE INDEX tags_by_tag ON tags (tag, experiment_id)",
    f"CREATE TABLE provenance ({_EXPERIMENT}, key TEXT NOT NULL, value TEXT NOT NULL, UNIQUE (experiment_id, key))",
    f"CREATE TABLE frame_chunks {_CHUNKS}",
    f"CREATE TABLE output_chunks {_CHUNKS}",
    f"""CREATE TABLE documents (
        id TEXT PRIMARY KEY, {_EXPERIMENT}, kind TEXT NOT NULL, created TEXT NOT NULL,
        checksum TEXT NOT NULL, body TEXT NOT NULL)""",
    "CREATE INDEX documents_by_experiment ON documents (experiment_id, kind, created)",
)


def _setting(key: str) -> str:
    return f"(SELECT json_extract(value, '$') FROM provenance WHERE experiment_id = e.id AND key = '{key}')"


def _last(column: str, table: str) -> str:
    return f"(SELECT {column} FROM {table} WHERE experiment_id = e.id ORDER BY created DESC LIMIT 1)"


# The columns of the view `listing`, over `experiments e`. Searches use these and not the view, which a file could fake.
LISTING = {
    "id": "e.id",
    "name": "e.name",
    "tags": "(SELECT coalesce(group_concat(tag), '') FROM (SELECT tag FROM tags WHERE experiment_id = e.id "
    "ORDER BY rowid))",
    "status": "e.status",
    "frames": "e.frames",
    "task": "e.task",
    "runtime": _setting("runtime"),
    "top1": "e.top1",
    "top5": "e.top5",
    "p50_ms": "e.p50_ms",
    "created": "e.created",
    "series": "(SELECT name FROM series WHERE experiment_id = e.id)",
    "model": "(SELECT substr(path, length(rtrim(path, replace(path, '/', ''))) + 1) FROM (SELECT json_extract(value, "
    "'$') AS path FROM provenance WHERE experiment_id = e.id AND key = 'model'))",
    "runtime_version": _setting("runtime_version"),
    "precision": "json_extract(e.record, '$.precision')",
    "score": "coalesce(e.top1, (SELECT value FROM json_each(e.record, '$.metrics')))",
    "size_bytes": _setting("model_bytes"),
    "cpu": _setting("cpu"),
    "verdict": _last("verdict", "verdicts"),
    "distance": _last("distance", "verdicts"),
    "git_commit": _setting("git_commit"),
    "git_dirty": _setting("git_dirty"),
    "note": _last("text", "notes"),
}
_VERSION_2 = (
    f"TABLE series ({_EXPERIMENT} PRIMARY KEY, name TEXT NOT NULL, UNIQUE (name, experiment_id)) WITHOUT ROWID",
    f"TABLE meta ({_EXPERIMENT}, key TEXT NOT NULL, value TEXT NOT NULL, UNIQUE (experiment_id, key))",
    f"""TABLE notes (
        {_EXPERIMENT}, created TEXT NOT NULL, text TEXT NOT NULL, accepts INTEGER NOT NULL,
        UNIQUE (experiment_id, created, text))""",
    f"""TABLE verdicts (
        {_EXPERIMENT}, created TEXT NOT NULL, command TEXT NOT NULL, verdict TEXT NOT NULL, reference_id TEXT,
        distance REAL, measure TEXT, details TEXT NOT NULL, UNIQUE (experiment_id, created, command))""",
    f"""VIEW listing AS SELECT {", ".join(f"{value} AS {name}" for name, value in LISTING.items())}
        FROM experiments e WHERE e.status != 'pending' ORDER BY e.created, e.rowid""",
    """VIEW metrics AS SELECT e.id AS experiment_id, m.key AS metric, m.value
        FROM experiments e, json_each(coalesce(json_extract(record, '$.metrics'), json_extract(record, '$.accuracy'))) m
        WHERE m.value NOT NULL""",
    """VIEW options AS SELECT experiment_id, o.key, o.value
        FROM provenance p, json_each(p.value) o WHERE p.key = 'options'""",
    """VIEW gates AS SELECT experiment_id, created, json_extract(g.value, '$.name') AS gate,
        json_extract(g.value, '$.status') AS status, json_extract(g.value, '$.value') AS value,
        json_extract(g.value, '$.bound') AS bound, json_extract(g.value, '$.limit') AS threshold
        FROM verdicts, json_each(details, '$.gates') g""",
)


def _add_tracking(connection: sqlite3.Connection, create: str) -> None:
    from xcheck.store.format_1 import recover_series, recover_verdicts

    for definition in _VERSION_2:
        connection.execute(f"{create} {definition}")
    recover_series(connection)
    recover_verdicts(connection)


# MIGRATIONS[0] turns version 1 into version 2, and so on. Each only adds, with the words for CREATE that it is given,
# so a reader can have the additions as temporary tables and need not copy the file.
MIGRATIONS: list[Callable[[sqlite3.Connection, str], None]] = [_add_tracking]


def current_version() -> int:
    return 1 + len(MIGRATIONS)


def stored_version(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def upgrade(connection: sqlite3.Connection) -> None:
    """Create or migrate the tables in one transaction, so that a crash or a rival writer finds all or nothing."""
    if stored_version(connection) == 0:
        connection.execute("PRAGMA page_size = 16384")
        connection.execute("PRAGMA auto_vacuum = FULL")  # `rm` gives its space back
    connection.execute("BEGIN IMMEDIATE")
    with connection:
        version = stored_version(connection)
        if version == 0:
            for statement in _VERSION_1:
                connection.execute(statement)
            connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        for migration in MIGRATIONS[max(version, 1) - 1 :]:
            migration(connection, "CREATE")
        connection.execute(f"PRAGMA user_version = {max(version, current_version())}")


def upgrade_for_reading(connection: sqlite3.Connection) -> None:
    """For this connection alone. The file stays as it is."""
    connection.execute("PRAGMA temp_store = MEMORY")
    connection.execute("BEGIN")
    with connection:
        for migration in MIGRATIONS[stored_version(connection) - 1 :]:
            migration(connection, "CREATE TEMP")
