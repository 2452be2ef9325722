"""The frames of one experiment, read lazily and by position."""

import sqlite3
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xxhash

from xcheck.records.errors import InputError
from xcheck.records.experiment import Experiment
from xcheck.records.frames import NO_CLASS, FrameBatch
from xcheck.records.tensors import Array, Stack
from xcheck.records.truth import FrameTruth
from xcheck.store.connection import DamageError
from xcheck.store.series import Series, split_names

_BATCH_BYTES = 16 * 2**20
_BATCH_FRAMES = 4096


class FrameReader:
    """Columns are `digest`, `label` and `latency`, and with a ranking `classes`, `scores`, `log_total` and `state`."""

    def __init__(self, connection: sqlite3.Connection, path: Path, experiment: Experiment, repeat: int = 0) -> None:
        self._connection, self._path, self.experiment, self.repeat = connection, path, experiment, repeat
        self._series: dict[tuple[str, str], Series] = {}
        self._scattered = False
        self._frames = self._stored_frames() if repeat and experiment.status != "complete" else experiment.frames

    def __len__(self) -> int:
        return self._frames

    def twin(self) -> "FrameReader":
        """A second reader of these frames, which keeps its own place in them."""
        return FrameReader(self._connection, self._path, self.experiment, self.repeat)

    def expect_scattered_reads(self) -> None:
        """Hold columns (not outputs) in memory from now on, as reading them out of order needs."""
        self._scattered = True
        self._series.clear()

    def column(self, field: str, positions: Array | None = None) -> Array:
        return np.asarray(self._open("frame_chunks", field).take(self._all() if positions is None else positions))

    def output(self, name: str, positions: Array) -> Stack:
        """One full output in its native dtype. The arrays may be read-only."""
        return self._open("output_chunks", name).take(positions)

    def truths(self, positions: Array) -> list[FrameTruth | None]:
        if self.experiment.truth is None or not len(positions):
            return [None] * len(positions)
        packed = self._open("frame_chunks", "truth").take(positions)
        return [FrameTruth.unpack(row.tobytes()) if len(row) else None for row in packed]

    def names(self, positions: Array | None = None) -> list[str]:
        series = self._open("frame_chunks", "name")
        if positions is None:
            return [name for chunk in series.chunks() for name in split_names(chunk.data)]
        found = [""] * len(positions)
        for number, where, offsets in series.group(positions):
            names = split_names(series.chunk(number).data)
            for index, offset in zip(where.tolist(), offsets.tolist()):
                found[index] = names[offset]
        return found

    def names_fingerprint(self) -> bytes:
        """Equal for two experiments with the same frames in the same order, however they were chunked."""
        digest = xxhash.xxh3_128()
        for chunk in self._open("frame_chunks", "name").chunks():
            digest.update(chunk.data)
        return digest.digest()

    def name_keys(self) -> Array:
        """A 64-bit hash of each name, which joins a million frames without holding their names."""
        keys = np.empty(len(self), np.uint64)
        for chunk in self._open("frame_chunks", "name").chunks():
            names = bytes(chunk.data).split(b"\0")[:-1]
            keys[chunk.start : chunk.start + chunk.frames] = list(map(xxhash.xxh3_64_intdigest, names))
        return keys

    def labels_by_name(self) -> dict[str, int]:
        return {name: label for name, label in zip(self.names(), self.column("label").tolist()) if label != NO_CLASS}

    def frames_within(self, size: int) -> int:
        """How many frames' outputs fit in `size` bytes, on average; at least one."""
        (total,) = self._connection.execute(
            "SELECT total(length(data)) FROM output_chunks WHERE experiment_id = ? AND repeat = ?",
            (self.experiment.id, self.repeat),
        ).fetchone()
        return max(1, min(_BATCH_FRAMES, int(size * len(self) / total))) if total else _BATCH_FRAMES

    def batch(self, positions: Array) -> FrameBatch:
        """All that is stored about these frames. Outputs and scores are in their native dtype."""
        experiment, ranking = self.experiment, self.experiment.ranking
        kept = experiment.outputs if experiment.has_outputs else ()
        return FrameBatch(
            names=self.names(positions),
            outputs={spec.name: self.output(spec.name, positions) for spec in kept},
            classes=self.column("classes", positions).astype(np.int32) if ranking else None,
            scores=self.column("scores", positions) if ranking and ranking.has_scores else None,
            labels=[None if label == NO_CLASS else label for label in self.column("label", positions).tolist()],
            digests=[row.tobytes() if row.any() else None for row in self.column("digest", positions)],
            latencies_ms=self.column("latency", positions).tolist(),
            truths=self.truths(positions) if experiment.truth else None,
        )

    def blocks(self) -> Iterator[Array]:
        """Every position, in runs whose outputs fit in memory."""
        step = self.frames_within(_BATCH_BYTES)
        return (np.arange(start, min(start + step, len(self))) for start in range(0, len(self), step))

    def verify(self) -> None:
        """Read every chunk. Raises InputError at the first that is missing or damaged."""
        experiment, ranking = self.experiment, self.experiment.ranking
        fields = ["name", "digest", "label", "latency"]
        if experiment.truth:
            fields += ["truth"]
        if ranking:
            fields += ["classes", "state"]
        if ranking and ranking.has_scores:
            fields += ["scores", "log_total"]
        series = [self._open("frame_chunks", field) for field in fields]
        if experiment.has_outputs:
            series += [self._open("output_chunks", spec.name) for spec in experiment.outputs]
        for each in series:
            for _ in each.chunks():
                pass

    def _all(self) -> Array:
        return np.arange(len(self))

    def _open(self, table: str, field: str) -> Series:
        if (table, field) not in self._series:
            series = Series(self._connection, table, (self.experiment.id, self.repeat, field), len(self), self._damaged)
            if self._scattered and table == "frame_chunks" and field not in ("name", "truth"):
                series.hold()
            self._series[table, field] = series
        return self._series[table, field]

    def _stored_frames(self) -> int:
        query = "SELECT total(count) FROM frame_chunks WHERE experiment_id = ? AND repeat = ? AND field = 'name'"
        return int(self._connection.execute(query, (self.experiment.id, self.repeat)).fetchone()[0])

    def _damaged(self, what: str) -> InputError:
        return DamageError(self._path, f"in experiment {self.experiment.label}, {what}")
