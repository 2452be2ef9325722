"""Reads a whole repo, to find what is damaged."""

import sqlite3
from collections.abc import Iterator

from xcheck.records.experiment import Experiment
from xcheck.store.connection import DamageError
from xcheck.store.repo import Repo, body_checksum
from xcheck.store.rows import UNREADABLE


def file_problems(repo: Repo) -> list[str]:
    """What SQLite finds wrong with its own structures."""
    try:
        found = [row[0] for row in repo.connection.execute("PRAGMA integrity_check(10)") if row[0] != "ok"]
        orphans = {row[0] for row in repo.connection.execute("PRAGMA foreign_key_check")}
    except sqlite3.DatabaseError as error:
        return [str(error)]
    return [*found, *(f"rows of {table} belong to no experiment" for table in sorted(orphans))]


def experiment_problems(repo: Repo, experiment: Experiment) -> Iterator[str]:
    if experiment.error == UNREADABLE:
        yield f"the record of {experiment.label} cannot be read"
    try:
        for repeat in range(experiment.repeats):
            repo.reader(experiment, repeat).verify()
        query = "SELECT kind, checksum, body FROM documents WHERE experiment_id = ?"
        for kind, checksum, body in repo.connection.execute(query, (experiment.id,)).fetchall():
            if not isinstance(body, str) or body_checksum(body) != checksum:
                yield f"the {kind} of {experiment.label} fails its checksum"
    except DamageError as error:
        yield error.what
    except sqlite3.DatabaseError as error:
        yield f"{experiment.label} cannot be read ({error})"
