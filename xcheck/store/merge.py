"""Copies experiments from one repo into another: verified, a chunk at a time, and in one transaction."""

import dataclasses
import itertools
import os
import sqlite3
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from xcheck.records.errors import InputError
from xcheck.records.experiment import Experiment, HookRef, Provenance, Status
from xcheck.store import rows, tracking
from xcheck.store.connection import explain, transaction
from xcheck.store.repo import TAG_PREFIX, Repo, body_checksum
from xcheck.store.series import Chunk

_CHUNK_TABLES = ("frame_chunks", "output_chunks")
_CHUNK_COLUMNS = "repeat, field, start, count, dtype, shapes, data, checksum"
# The writer's identity and the seal stay behind: they vouch for one file on one machine.
_COPIED_COLUMNS = ("created", "task", "frames", "top1", "top5", "p50_ms", "record", "class_names")

# An unfinished copy is `replaced` by one that got further.
MergeAction = Literal["added", "updated", "replaced", "unchanged"]


@dataclass(frozen=True)
class MergedExperiment:
    id: str
    name: str | None  # in the target
    action: MergeAction
    status: Status
    frames: int
    file: str
    renamed_from: str | None = None  # its name in the file, where another experiment holds that one
    displaced: str | None = None  # the id of the experiment that lost the name to it
    new_tags: tuple[str, ...] = ()
    new_records: tuple[str, ...] = ()  # the kinds of those that came along, such as profile, note or verdict
    differs: bool = False  # both sides finished it, separately; the target's copy was kept

    @property
    def label(self) -> str:
        return self.name or self.id[:12]


def copy_experiments(
    source: Repo,
    target: Repo,
    experiments: Sequence[Experiment] | None = None,
    *,
    prefix: str = "",
    take_names: bool = False,
    outputs: bool = True,
    origin: Path | None = None,
) -> list[MergedExperiment]:
    """Copy these experiments, or all, with all that is said of them. What the target has is not copied again.

    Names gain `prefix`. A taken one stays with its holder, unless `take_names` is set. Without `outputs`, the copies
    serve `--like` only. `origin` is the file that `source` was unpacked from. Paths go on naming the same files.
    """
    origin = origin or source.path
    copier = _Copier(source, target, origin, outputs)
    source.connection.execute("BEGIN")  # one state of a repo that is still being written to
    try:
        with transaction(target.connection):
            identifiers = copier.identifiers() if experiments is None else [each.id for each in experiments]
            return [copier.merge(identifier, prefix, take_names) for identifier in identifiers]
    except sqlite3.Error as error:
        raise explain(error, target.path) from error
    finally:
        source.connection.rollback()


@dataclasses.dataclass(frozen=True)
class _Copier:
    source: Repo
    target: Repo
    origin: Path
    outputs: bool

    def identifiers(self) -> list[str]:
        views = {name.lower() for (name,) in self._read("SELECT name FROM sqlite_master WHERE type = 'view'")}
        if views & {
            "experiments",
            "tags",
            "provenance",
            "documents",
            *_CHUNK_TABLES,
            *tracking.SELECTED,
        }:  # it could run for ever
            raise self._damaged("a view stands in for one of its tables")
        listed = self._read("SELECT id FROM experiments WHERE status IS NOT ? ORDER BY created, rowid", rows.PENDING)
        return [identifier for (identifier,) in listed]

    def merge(self, identifier: str, prefix: str, take_names: bool) -> MergedExperiment:
        theirs = self._their_record(identifier, self.origin.parent)
        found = rows.read_experiments(
            self.target.connection, self.target.path.parent, "id = ?", (identifier,), class_names=False
        )
        ours = found[0] if found else None
        is_copied = ours is None or self._is_further(theirs, ours)
        if is_copied:
            self._copy(theirs)
        tags, kinds = self._add_tags(theirs), self._add_documents(theirs) + self._add_tracking(theirs, prefix)
        name, wanted, displaced = ours.name if ours else None, theirs.name and prefix + theirs.name, None
        if wanted and wanted != name and (ours is None or take_names):
            name, displaced = self._give_name(identifier, wanted, take_names)
        kept = theirs if is_copied or ours is None else ours
        if ours is None or is_copied:
            action: MergeAction = "replaced" if ours else "added"
        else:
            action = "updated" if tags or kinds or name != ours.name else "unchanged"
        return MergedExperiment(
            id=identifier,
            name=name,
            action=action,
            status=kept.status,
            frames=kept.frames,
            file=str(self.origin),
            renamed_from=wanted if wanted != name else None,
            displaced=displaced,
            new_tags=tags,
            new_records=kinds,
            differs=theirs.status == "complete" and _results(kept) != _results(theirs),
        )

    def _their_record(self, identifier: str, home: Path) -> Experiment:
        try:
            (record,) = rows.read_experiments(self.source.connection, home, "id = ?", (identifier,), class_names=True)
        except (sqlite3.Error, ValueError, RecursionError) as error:
            raise self._damaged(f"the experiment {identifier} cannot be read ({error})") from None
        if record.error == rows.UNREADABLE:
            raise self._damaged(f"the record of {record.label} cannot be read")
        texts = (record.id, record.name or "", record.created, record.status, record.task, *record.tags)
        if not all(isinstance(text, str) for text in texts) or not isinstance(record.frames, int):
            raise self._damaged(f"the record of the experiment {identifier} is malformed")
        # Nobody writes to the copy, whatever goes on in the source.
        return dataclasses.replace(record, status="interrupted") if record.status == "running" else record

    def _is_further(self, theirs: Experiment, ours: Experiment) -> bool:
        if ours.status in ("complete", "running"):
            return False
        stored = "SELECT total(count) FROM frame_chunks WHERE experiment_id = ? AND field = 'name'"
        ours_stored = self.target.connection.execute(stored, (ours.id,)).fetchone()
        return theirs.status == "complete" or bool(next(self._read(stored, ours.id)) > ours_stored)

    def _copy(self, theirs: Experiment) -> None:
        (values,) = self._read(f"SELECT {', '.join(_COPIED_COLUMNS)} FROM experiments WHERE id = ?", theirs.id)
        columns = ("status", *_COPIED_COLUMNS)
        self.target.connection.execute(
            f"INSERT INTO experiments (id, {', '.join(columns)}) VALUES (?{', ?' * len(columns)}) ON CONFLICT (id) "
            f"DO UPDATE SET seal = NULL, replaces = NULL, {', '.join(f'{c} = excluded.{c}' for c in columns)}",
            (theirs.id, theirs.status, *values),
        )
        relocated = dataclasses.replace(theirs, provenance=self._relocated(theirs))
        rows.write_provenance(self.target.connection, self.target.path.parent, relocated)
        fields = ["name", "digest", "label", "latency"]
        if theirs.ranking:
            fields += ["classes", "scores"] if theirs.ranking.has_scores else ["classes"]
        self._copy_chunks("frame_chunks", theirs, fields)
        if self.outputs:
            self._copy_chunks("output_chunks", theirs, [spec.name for spec in theirs.outputs if theirs.has_outputs])

    def _relocated(self, theirs: Experiment) -> Provenance:
        """A repo is often sent without its data. What is not beside the source is then looked for beside the target."""
        there, here = theirs.provenance, self._their_record(theirs.id, self.target.path.parent).provenance
        paths = {key: path for key, path in vars(here).items() if isinstance(path, str) and path != getattr(there, key)}
        found: dict[str, Any] = {
            key: path for key, path in paths.items() if _exists(path) and not _exists(getattr(there, key))
        }
        return dataclasses.replace(there, **found)

    def _copy_chunks(self, table: str, theirs: Experiment, required: Sequence[str]) -> None:
        self.target.connection.execute(f"DELETE FROM {table} WHERE experiment_id = ?", (theirs.id,))
        insert = f"INSERT INTO {table} (experiment_id, {_CHUNK_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"
        query = f"SELECT {_CHUNK_COLUMNS} FROM {table} WHERE experiment_id = ? ORDER BY repeat, field, start"
        repeats = theirs.repeats if theirs.status == "complete" else 1
        ends: dict[tuple[int, str], int] = {}
        for row in self._read(query, theirs.id):
            repeat, chunk, checksum = row[0], Chunk(*row[1:-1]), row[-1]
            if tuple(map(type, row)) != (int, str, int, int, str, str, bytes, str) or chunk.checksum() != checksum:
                raise self._damaged(f"in {theirs.label}, a chunk of {chunk.field} fails its checksum")
            if chunk.start != ends.get((repeat, chunk.field), 0):
                raise self._damaged(f"in {theirs.label}, chunks of {chunk.field} are missing")
            ends[repeat, chunk.field] = chunk.start + chunk.frames
            self.target.connection.execute(insert, (theirs.id, *row))
        for repeat in range(repeats if required and theirs.frames else 0):
            if short := [field for field in required if ends.get((repeat, field)) != theirs.frames]:
                raise self._damaged(f"in {theirs.label}, chunks of {short[0]} are missing")

    def _add_tags(self, theirs: Experiment) -> tuple[str, ...]:
        insert = "INSERT OR IGNORE INTO tags VALUES (?, ?)"
        return tuple(tag for tag in theirs.tags if self.target.connection.execute(insert, (theirs.id, tag)).rowcount)

    def _add_documents(self, theirs: Experiment) -> tuple[str, ...]:
        kinds = []
        query = "SELECT id, experiment_id, kind, created, checksum, body FROM documents WHERE experiment_id = ?"
        for row in self._read(query, theirs.id):
            if not all(isinstance(value, str) for value in row) or body_checksum(row[5]) != row[4]:
                raise self._damaged(f"the {row[2]} of {theirs.label} fails its checksum")
            if self.target.connection.execute(
                "INSERT OR IGNORE INTO documents VALUES (?, ?, ?, ?, ?, ?)", row
            ).rowcount:
                kinds.append(row[2])
        return tuple(dict.fromkeys(kinds))

    def _add_tracking(self, theirs: Experiment, prefix: str) -> tuple[str, ...]:
        """It stays in its series even where its name is taken."""
        series = theirs.series and (prefix + theirs.series).removeprefix(TAG_PREFIX)
        return tracking.add(self.target.connection, dataclasses.replace(theirs, series=series))

    def _give_name(self, identifier: str, wanted: str, take: bool) -> tuple[str, str | None]:
        """The name that the experiment gets, and the id of the one that loses it."""
        execute, holder = self.target.connection.execute, "SELECT id FROM experiments WHERE name = ?"
        name, displaced = wanted.removeprefix(TAG_PREFIX), None  # such a name could never be looked up
        if take and (row := execute(holder, (name,)).fetchone()):
            displaced = row[0]
            execute("UPDATE experiments SET name = NULL WHERE id = ?", row)
        marked = f"{name}-{identifier[:8]}"
        candidates = itertools.chain([name, marked], (f"{marked}-{number}" for number in itertools.count(2)))
        name = next(candidate for candidate in candidates if not execute(holder, (candidate,)).fetchone())
        execute("UPDATE experiments SET name = ? WHERE id = ?", (name, identifier))
        return name, displaced

    def _read(self, query: str, *parameters: object) -> Iterator[Any]:
        """Rows of the source. Its errors must not be taken for the target's."""
        try:
            # `yield from` would close the cursor when this generator is collected, perhaps after its connection.
            for row in self.source.connection.execute(query, parameters):  # noqa: UP028
                yield row
        except sqlite3.Error as error:
            raise self._damaged(str(error)) from None

    def _damaged(self, what: str) -> InputError:
        return InputError(f"{self.origin} is damaged: {what}. Nothing of it was merged; get a sound copy.")


def _results(experiment: Experiment) -> tuple[object, ...]:
    return experiment.frames, experiment.tally, experiment.latency_ms


def _exists(path_or_hook: str) -> bool:
    hook = HookRef.parse(path_or_hook)
    return os.path.exists(hook.file if hook else path_or_hook)  # noqa: PTH110  (Path.exists can raise)
