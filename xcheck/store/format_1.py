"""What format 1 knew of series and verdicts, and kept only by the way. Damaged rows are left for `doctor` to find."""

import itertools
import json
import sqlite3
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from xcheck.records.tracking import SavedVerdict
from xcheck.store.tracking import add_verdicts

_SAME_PORT = ("runtime", "options", "python", "preprocess", "postprocess", "batch_size", "imported_from")


class _OldExperiment(NamedTuple):
    id: str
    created: str
    series: str | None  # where its own record tells
    marks: tuple[str, ...]  # what it shares with the other runs of its port, the surest first


def recover_series(connection: sqlite3.Connection) -> None:
    """One that lost its name, and does not tell it, joins the only later series that was made as it was."""
    experiments = list(_experiments(connection))
    last_made: dict[str, dict[str, str]] = defaultdict(dict)
    for known in experiments:
        for mark in known.marks if known.series else ():
            last_made[mark][known.series or ""] = known.created
    for each in experiments:
        later = ([name for name, created in last_made[mark].items() if created > each.created] for mark in each.marks)
        if series := each.series or next(filter(None, map(_only, later)), None):
            connection.execute("INSERT INTO series VALUES (?, ?)", (each.id, series))


def recover_verdicts(connection: sqlite3.Connection) -> None:
    query = "SELECT experiment_id, created, body FROM documents WHERE kind = 'sweep-verdict'"
    for identifier, created, body in connection.execute(query).fetchall():
        stored = _parsed(body)
        if isinstance(stored, dict) and stored.get("verdict") in ("pass", "fail", "inconclusive"):
            kept = {key: stored[key] for key in ("reasons", "flagged", "distance", "measure", "key") if key in stored}
            add_verdicts(connection, identifier, [SavedVerdict(stored["verdict"], "sweep", created, **kept)])


def _experiments(connection: sqlite3.Connection) -> Iterator[_OldExperiment]:
    query = """SELECT id, created, coalesce(replaces, name), task,
            (SELECT json_group_object(key, value) FROM provenance WHERE experiment_id = e.id),
            (SELECT body FROM documents WHERE experiment_id = e.id AND kind = 'sweep')
        FROM experiments e ORDER BY created"""
    for identifier, created, name, task, provenance, receipt in connection.execute(query).fetchall():
        made, job = json.loads(provenance), _parsed(receipt)
        command, lineage = (_parsed(made.get(key)) or [] for key in ("command", "lineage"))
        given, key = _name_given(command), job.get("key") if isinstance(job, dict) else None
        # A merge marks a name that is taken with the id. So does a run without a name, which no sweep has.
        if name and (given or key):
            name = name.removesuffix(f"-{identifier[:8]}")
        # A built model lies in the cache, under a path that changes with its content.
        model = [(stage.get("stage"), stage.get("options")) for stage in lineage] or made.get("model")
        program = command[:3] if key else command[:1]
        likeness = json.dumps([program, task, model, *map(made.get, _SAME_PORT)])
        yield _OldExperiment(identifier, created, name or given, (str(key), likeness) if key else (likeness,))


def _name_given(command: list[str]) -> str | None:
    if command[:1] != ["xcheck"]:
        return None
    words = [part for word in command for part in (word.split("=", 1) if word.startswith("--name=") else [word])]
    return next((name for flag, name in reversed(list(itertools.pairwise(words))) if flag == "--name"), None)


def _only(names: Collection[str]) -> str | None:
    """Copies that were merged with a prefix do not count."""
    shortest = min(names, key=len, default="")
    return shortest if names and all(name.endswith(shortest) for name in names) else None


def _parsed(text: Any) -> Any:
    try:
        return json.loads(text)
    except (TypeError, ValueError):
        return None
