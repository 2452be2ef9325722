"""Replaces what a copied repo says of its experiments, so that nothing of the old text stays in the file."""

import json
from collections.abc import Mapping
from typing import Any

from xcheck.records.experiment import Experiment
from xcheck.store import rows, tracking
from xcheck.store.connection import transaction
from xcheck.store.repo import Repo, body_checksum
from xcheck.store.series import names_chunk, split_names


def rewrite_experiment(
    repo: Repo, experiment: Experiment, documents: Mapping[str, dict[str, Any]], frame_names: Mapping[str, str]
) -> None:
    """`documents` has a new body for each kind to keep. `frame_names` gives new names to some of its frames.

    Its metadata, notes and saved verdicts go.
    """
    connection = repo.connection
    with transaction(connection):
        record = rows.summary_columns(experiment)["record"]
        connection.execute("UPDATE experiments SET record = ? WHERE id = ?", (record, experiment.id))
        rows.write_provenance(connection, repo.path.parent, experiment)
        tracking.forget_context(connection, experiment)
        _rewrite_documents(repo, experiment, dict(documents))
        if frame_names:
            _rename_frames(repo, experiment, frame_names)


def _rewrite_documents(repo: Repo, experiment: Experiment, bodies: dict[str, dict[str, Any]]) -> None:
    """The newest of a kind keeps its id and its date, by which a merge knows it."""
    query = "SELECT id, kind FROM documents WHERE experiment_id = ? ORDER BY created DESC"
    for row, kind in repo.connection.execute(query, (experiment.id,)).fetchall():
        if kind in bodies:
            text = json.dumps(bodies.pop(kind), allow_nan=False)
            update = "UPDATE documents SET body = ?, checksum = ? WHERE id = ?"
            repo.connection.execute(update, (text, body_checksum(text), row))
        else:
            repo.connection.execute("DELETE FROM documents WHERE id = ?", (row,))


def _rename_frames(repo: Repo, experiment: Experiment, new_names: Mapping[str, str]) -> None:
    query = "SELECT id, start, data FROM frame_chunks WHERE experiment_id = ? AND field = 'name'"
    for row, start, data in repo.connection.execute(query, (experiment.id,)).fetchall():
        chunk = names_chunk(start, [new_names.get(name, name) for name in split_names(data)])
        update = "UPDATE frame_chunks SET data = ?, checksum = ? WHERE id = ?"
        repo.connection.execute(update, (chunk.data, chunk.checksum(), row))


def write_afresh(repo: Repo, target: str) -> None:
    """A new file with the live rows alone. In the old one, replaced text lingers in the unused parts of pages."""
    repo.connection.execute("VACUUM INTO ?", (target,))
