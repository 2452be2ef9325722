"""Turns batches of frames into a stored experiment, committing as it goes."""

import contextlib
import dataclasses
import sqlite3
import time
from collections.abc import Iterable
from typing import Self

import numpy as np

from xcheck.records.errors import InputError, XcheckError, counted, note, warn
from xcheck.records.experiment import Experiment, Latency, Provenance
from xcheck.records.frames import FrameBatch
from xcheck.records.tensors import Array, TensorSpec
from xcheck.store.repo import Repo
from xcheck.workflows.execution.consent import seal_if_needed
from xcheck.workflows.recording.columns import basic_columns, batch_bytes, join_batches
from xcheck.workflows.recording.filing import Filing
from xcheck.workflows.recording.summary import Summarizer

CHUNK_FRAMES = 4096
_CHUNK_BYTES = 8 * 2**20
_CHUNK_SECONDS = 2.0


class Recording:
    """Use it in a `with` block. Leaving it normally completes the experiment, and an error marks it unfinished.

    `specs` give the quantization of outputs. `expects_classes` says that labels came with the frames. With
    `all_or_nothing`, the experiment appears only once it is whole. A `summarizer` replaces the one that ranks outputs.
    """

    def __init__(
        self,
        repo: Repo,
        filing: Filing,
        experiment: Experiment,
        *,
        specs: Iterable[TensorSpec] = (),
        expects_classes: bool = False,
        all_or_nothing: bool = False,
        resumes: bool = False,
        summarizer: Summarizer | None = None,
    ) -> None:
        self._repo, self._writer, self._all_or_nothing = repo, repo.writer(), all_or_nothing
        self._summarizer = summarizer or Summarizer(filing, specs, expects_classes)
        self._pending: list[FrameBatch] = []
        self._pending_frames = self._pending_bytes = self._repeat = 0
        self._flushed_at = time.monotonic()
        self.experiment = dataclasses.replace(experiment, status="running", error=None)
        self._position = experiment.frames
        self._final_status = "complete"
        if resumes:
            self._writer.take_over(self.experiment)
        else:
            self._writer.begin(
                self.experiment, replaces=filing.name if filing.replace else None, pending=all_or_nothing
            )
            seal_if_needed(repo, self.experiment)

    def add(self, batch: FrameBatch) -> None:
        if not len(batch):
            return
        self._pending.append(batch)
        self._pending_frames += len(batch)
        self._pending_bytes += batch_bytes(batch)
        is_large = self._pending_frames >= CHUNK_FRAMES or self._pending_bytes >= _CHUNK_BYTES
        if is_large or time.monotonic() - self._flushed_at > _CHUNK_SECONDS:
            self.flush()

    def begin_repeat(self, repeat: int) -> int:
        """Send what follows to another pass over the frames. Returns how many that pass already holds."""
        self.flush()
        self._repeat, self._position = repeat, len(self._repo.reader(self.experiment, repeat))
        return self._position

    def declare(self, specs: Iterable[TensorSpec]) -> None:
        """Update what is known of the outputs, such as how coarsely they were printed."""
        self.flush()
        self.experiment = self._summarizer.declare(self.experiment, specs)

    def amend(self, provenance: Provenance) -> None:
        self.experiment = dataclasses.replace(self.experiment, provenance=provenance)

    def end_unfinished(self, status: str, error: str | None) -> None:
        """For the frames of a run that did not finish, which must not be stored as complete even for a moment."""
        self._final_status = status
        self.experiment = dataclasses.replace(self.experiment, error=error)

    def flush(self) -> None:
        pending, self._pending, self._pending_frames, self._pending_bytes = self._pending, [], 0, 0
        for batch in join_batches(pending, CHUNK_FRAMES):
            experiment, ranked = self._summarizer.absorb(self.experiment, batch, is_repeat=self._repeat > 0)
            outputs = batch.outputs if experiment.keep == "full" else {}
            columns = basic_columns(batch) | ranked
            self._writer.append(experiment, self._repeat, self._position, batch.names, columns, outputs)
            self.experiment, self._position = experiment, self._position + len(batch)
        self._flushed_at = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is not None:
            self._abandon(error)
            return
        try:
            self._complete()
        except BaseException as late_error:
            self._abandon(late_error)
            raise

    def _complete(self) -> None:
        self.flush()
        reader = self._repo.reader(self.experiment)
        if not len(reader):
            raise InputError("There were no frames to record. Check the input.")
        keys = reader.name_keys()
        order = np.argsort(keys)
        if len(repeated := order[1:][keys[order[1:]] == keys[order[:-1]]]):
            raise InputError(
                f"Frame {reader.names(repeated[:1])[0]} occurs more than once. Frames are joined by name, "
                "so give each its own."
            )
        latency = _latency(reader.column("latency"))
        self._writer.end(dataclasses.replace(self.experiment, status=self._final_status, latency_ms=latency))
        self.experiment = self._repo.find(self.experiment)
        for hint in self._summarizer.hints(self.experiment):
            warn(hint)

    def _abandon(self, error: BaseException) -> None:
        # On a full disk even this fails. The experiment then shows as interrupted once the process has gone.
        with contextlib.suppress(sqlite3.Error, XcheckError):
            if self._all_or_nothing or (isinstance(error, InputError) and not self.experiment.frames):
                self._repo.remove([self.experiment])
                return
            with contextlib.suppress(sqlite3.Error, XcheckError):
                self.flush()
            stored = self._repo.find(self.experiment)
            if isinstance(error, Exception):
                reason = f"{error}\n{getattr(error, 'log', '')}".strip()
                self._writer.end(dataclasses.replace(stored, status="failed", error=reason))
            else:
                self._writer.end(dataclasses.replace(stored, status="interrupted"))
            note(
                f"Kept {stored.label}, unfinished, with {counted(stored.frames, 'frame')}. `run --resume` continues it."
            )


def _latency(milliseconds: Array) -> Latency | None:
    known = np.asarray(milliseconds, np.float64)
    known = known[np.isfinite(known)]
    if not len(known):
        return None
    p10, p50, p90 = np.percentile(known, [10, 50, 90]).tolist()
    return Latency(p10, p50, p90, float(known.mean()))
