"""Logs frames from the user's own inference loop."""

import dataclasses
import hashlib
import os
from collections.abc import Mapping
from contextlib import ExitStack
from types import TracebackType
from typing import Any, Self

import numpy as np

from xcheck.engine.pipeline import NONE
from xcheck.formats.files import existing, file_hash
from xcheck.recording.filing import Filing
from xcheck.recording.liked import Liked
from xcheck.recording.provenance import with_working_tree
from xcheck.recording.recording import Recording
from xcheck.records.errors import InputError
from xcheck.records.experiment import Experiment, ExperimentRef, PathLike, Precision, Provenance, Tags
from xcheck.records.frames import DIGEST_BYTES, FrameBatch
from xcheck.records.tensors import Array, TensorSpec
from xcheck.store.repo import Repo


class Recorder:
    """Made by `record`. Leaving its `with` block completes the experiment; an exception marks it failed."""

    def __init__(
        self, filing: Filing, liked: Liked, runtime: str, quantization: tuple[float | None, int], repo: PathLike | None
    ) -> None:
        self._filing, self._liked, self._quantization, self._repo = filing, liked, quantization, repo
        self._provenance = with_working_tree(Provenance(runtime=runtime, data=liked.provenance.data))
        self._truths = liked.truths.for_task(filing.chosen_task)
        self._open = ExitStack()
        self._store: Repo | None = None
        self._recording: Recording | None = None

    def __enter__(self) -> Self:
        with ExitStack() as opening:
            self._store = opening.enter_context(Repo(self._repo, create=True))
            self._filing.check_name(self._store)
            self._open = opening.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._store = None
        self._open.__exit__(kind, error, traceback)
        if error is None and self._recording is None:
            raise InputError("The recorder logged no frames, so nothing was stored. Call log() for each frame.")

    @property
    def experiment(self) -> Experiment:
        if self._recording is None:
            raise InputError("The recorder has no experiment until it has logged a frame.")
        return self._recording.experiment

    def log(
        self,
        frame: str | int,
        outputs: Any,
        *,
        label: int | None = None,
        latency_ms: float | None = None,
        source: PathLike | bytes | Array | None = None,
    ) -> None:
        """One frame's outputs: an array, a class id, or a dict of arrays. A leading axis of length 1 is dropped.

        `source` is the frame's file, bytes or array. With it, `compare` can tell that both sides saw the same input.
        """
        if self._store is None:
            raise InputError("Use the recorder in a with block: `with xcheck.record(...) as recorder:`.")
        named = outputs if isinstance(outputs, Mapping) else {"output": outputs}
        arrays = {
            str(name): np.array(np.asarray(value)) for name, value in named.items()
        }  # the caller may reuse its own
        batch = FrameBatch(
            [str(frame)],
            {name: value if value.shape[:1] == (1,) else value[None] for name, value in arrays.items()},
            labels=[self._liked.labels.get(str(frame)) if label is None else int(label)],
            digests=[None if source is None else _digest(source)],
            latencies_ms=None if latency_ms is None else [latency_ms],
        )
        if self._recording is None:
            self._recording = self._open.enter_context(self._begin(self._store, batch))
        self._recording.add(self._truths.attach(batch))

    def _begin(self, store: Repo, first: FrameBatch) -> Recording:
        specs = [TensorSpec(name, "", (), *self._quantization) for name in first.outputs]
        experiment = dataclasses.replace(
            self._filing.new_experiment(self._provenance, first), truth=self._truths.record
        )
        return Recording(store, self._filing, experiment, specs=specs, expects_classes=first.labels != [None])


def record(
    name: str | None = None,
    *,
    tags: Tags = None,
    meta: Mapping[str, object] | None = None,
    note: str | None = None,
    like: ExperimentRef | None = None,
    runtime: str = "recorded",
    task: str | None = None,
    scores: str = "auto",
    classes: PathLike | None = None,
    class_offset: int | None = None,
    box_order: str | None = None,
    precision: Precision | None = None,
    scale: float | None = None,
    zero_point: int = 0,
    top_k: int = 5,
    keep: str = "full",
    replace: bool = False,
    repo: PathLike | None = None,
) -> Recorder:
    """A recorder for a `with` block. `runtime` is a free label; `scale` and `zero_point` describe integer outputs."""
    if scale is not None and not scale > 0:
        raise InputError(f"scale must be above 0, not {scale}.")
    liked = Liked(like, repo, (NONE, NONE), allow_code=False)
    filing = Filing(
        name,
        replace,
        tags,
        task,
        scores,
        class_offset,
        classes,
        top_k,
        keep,
        liked.experiment,
        box_order,
        precision=precision,
        meta=meta,
        note=note,
    )
    return Recorder(filing, liked, runtime, (scale, zero_point), repo)


def _digest(source: PathLike | bytes | Array) -> bytes:
    if isinstance(source, str | os.PathLike):
        return bytes.fromhex(file_hash(existing(source, "The source")))[:DIGEST_BYTES]
    return hashlib.sha256(source if isinstance(source, bytes) else np.asarray(source).tobytes()).digest()[:DIGEST_BYTES]
