"""The tables, and the migrations that bring an older repo up to date. docs/repo.md describes the format."""

import sqlite3
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sqlite_utils import Database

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

# MIGRATIONS[0] turns version 1 into version 2, and so on.
MIGRATIONS: list[Callable[["Database"], None]] = []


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
            from sqlite_utils import Database  # slow to import, so only a migration pays for it

            migration(Database(connection, execute_plugins=False))
        connection.execute(f"PRAGMA user_version = {max(version, current_version())}")
