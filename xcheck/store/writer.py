"""Writes one experiment. Each call is one transaction, so the file always holds a whole number of chunks."""

import json
import sqlite3
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from xcheck.records.errors import InputError
from xcheck.records.experiment import Experiment
from xcheck.records.tensors import Stack
from xcheck.store import rows, tracking
from xcheck.store.connection import transaction
from xcheck.store.series import Chunk, array_chunk, names_chunk, output_chunks


def name_taken(name: str) -> InputError:
    return InputError(
        f"The name {name} is taken. Choose another --name, add --replace to move it to the new experiment, "
        "or continue an unfinished run with `run --resume`."
    )


def remove_abandoned(connection: sqlite3.Connection) -> None:
    """Within a transaction, reclaims the space of pending experiments whose writers were killed."""
    pending = connection.execute(
        "SELECT id, writer_host, writer_process, heartbeat FROM experiments WHERE status = ?", (rows.PENDING,)
    ).fetchall()
    abandoned = [(identifier,) for identifier, *writer in pending if not rows.is_alive(*writer)]
    connection.executemany("DELETE FROM experiments WHERE id = ?", abandoned)


class ExperimentWriter:
    def __init__(self, connection: sqlite3.Connection, path: Path) -> None:
        self._connection, self._folder = connection, path.parent
        self._is_pending = False

    def begin(self, experiment: Experiment, *, replaces: str | None = None, pending: bool = False) -> None:
        """Add a running experiment. `replaces` is a name that it takes over once it is complete.

        A `pending` one is not listed and holds no name until `end`, so a kill leaves nothing to be seen.
        """
        self._is_pending = pending
        columns = {
            "id": experiment.id,
            "name": None if pending else experiment.name,
            "created": experiment.created,
            "class_names": json.dumps(experiment.class_names),
            "replaces": replaces,
            **self._changing_columns(experiment),
        }
        with transaction(self._connection):
            remove_abandoned(self._connection)
            self._check_name(experiment)
            self._connection.execute(
                f"INSERT INTO experiments ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})",
                tuple(columns.values()),
            )
            self._connection.executemany(
                "INSERT INTO tags VALUES (?, ?)", [(experiment.id, t) for t in experiment.tags]
            )
            rows.write_provenance(self._connection, self._folder, experiment)
            tracking.add(self._connection, experiment)

    def take_over(self, experiment: Experiment) -> None:
        """Become the writer of an unfinished experiment, unless another process is."""
        with transaction(self._connection):
            status, *writer = self._connection.execute(
                "SELECT status, writer_host, writer_process, heartbeat FROM experiments WHERE id = ?", (experiment.id,)
            ).fetchone()
            if status == "running" and rows.is_alive(*writer):
                raise InputError(f"{experiment.label} is still running on {writer[0]}. Wait for it, or stop it first.")
            self._update(experiment)

    def append(
        self,
        experiment: Experiment,
        repeat: int,
        start: int,
        names: Sequence[str],
        columns: Mapping[str, Stack],
        outputs: Mapping[str, Stack],
    ) -> None:
        """Store frames, together with the experiment's summary as it stands with them."""
        fields = [names_chunk(start, names), *(array_chunk(field, start, values) for field, values in columns.items())]
        with transaction(self._connection):
            self._insert("frame_chunks", experiment.id, repeat, fields)
            for name, frames in outputs.items():
                self._insert("output_chunks", experiment.id, repeat, output_chunks(name, start, frames))
            self._update(experiment)

    def end(self, experiment: Experiment) -> None:
        """Store the final status and provenance. A complete experiment takes the name that it was to replace."""
        with transaction(self._connection):
            self._update(experiment)
            rows.write_provenance(self._connection, self._folder, experiment)
            row = self._connection.execute("SELECT replaces FROM experiments WHERE id = ?", (experiment.id,)).fetchone()
            if self._is_pending:
                self._check_name(experiment)
                self._connection.execute(
                    "UPDATE experiments SET name = ? WHERE id = ?", (experiment.name, experiment.id)
                )
            if (experiment.status == "complete" or self._is_pending) and row and row[0]:
                self._connection.execute("UPDATE experiments SET name = NULL WHERE name = ?", row)
                self._connection.execute(
                    "UPDATE experiments SET name = replaces, replaces = NULL WHERE id = ?", (experiment.id,)
                )

    def _check_name(self, experiment: Experiment) -> None:
        if self._connection.execute("SELECT 1 FROM experiments WHERE name = ?", (experiment.name,)).fetchone():
            raise name_taken(experiment.label)

    def _changing_columns(self, experiment: Experiment) -> dict[str, object]:
        columns = rows.summary_columns(experiment) | self._ownership()
        if self._is_pending and experiment.status == "running":
            columns["status"] = rows.PENDING
        return columns

    def _insert(self, table: str, experiment_id: str, repeat: int, chunks: Iterable[Chunk]) -> None:
        self._connection.executemany(
            f"INSERT INTO {table} (experiment_id, repeat, field, start, count, dtype, shapes, data, checksum) "
            "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
            ((experiment_id, repeat, *chunk, chunk.checksum()) for chunk in chunks),
        )

    def _update(self, experiment: Experiment) -> None:
        columns = self._changing_columns(experiment)
        assignments = ", ".join(f"{column} = ?" for column in columns)
        self._connection.execute(
            f"UPDATE experiments SET {assignments} WHERE id = ?", (*columns.values(), experiment.id)
        )

    @staticmethod
    def _ownership() -> dict[str, object]:
        return {
            "writer_host": rows.this_host(),
            "writer_process": rows.this_process(),
            "heartbeat": time.time(),
        }
