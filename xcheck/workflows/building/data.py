"""The frames that a build calibrates on and is checked with."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from xcheck.datasets.hooks import HookSpec, names_code
from xcheck.datasets.sources import open_source
from xcheck.formats.files import existing, file_hash
from xcheck.formats.python_source import with_imports
from xcheck.records.errors import InputError
from xcheck.records.experiment import PathLike
from xcheck.records.tensors import Tensors
from xcheck.stages.base import save_tensors

if TYPE_CHECKING:
    from xcheck.adapters.base import Runtime


class Sample:
    """At most `most` frames, spread evenly: the first ones of a data set in class folders are all of one class."""

    def __init__(self, data: PathLike, preprocess: HookSpec | None, most: int) -> None:
        self._source, self._preprocess = open_source(data, any_files=names_code(preprocess)), preprocess
        total = len(self._source.names)
        self._indices = [step * total // min(most, total) for step in range(min(most, total))]

    def __len__(self) -> int:
        return len(self._indices)

    def digest(self) -> str:
        """Of the frames' content, and of the code that preprocesses them. Decodes nothing."""
        if callable(self._preprocess):
            return os.urandom(32).hex()  # what a live function depends on cannot be known, so it never matches
        digest = hashlib.sha256(b"".join(self._source.read(index).digest for index in self._indices))
        file, separator, _ = (self._preprocess or "").rpartition(".py:")
        if separator:
            hook = existing(f"{file}.py", "--preprocess")
            digest.update(file_hash(*with_imports(hook.resolve(), hook.parent)).encode())
        return digest.hexdigest()

    def feeds(self, model: Path, runtime: "Runtime") -> Iterator[Tensors]:
        from xcheck.datasets.choosing import choose_feeder
        from xcheck.datasets.feeder import load_preprocess

        feeder = choose_feeder(model, runtime.inputs, load_preprocess(self._preprocess), self._source)
        for index in self._indices:
            frame = self._source.read(index)
            feeds = feeder.feed(frame)
            if not all(np.isfinite(values).all() for values in feeds.values()):
                raise InputError(f"Frame {frame.name} of {self._source.path} holds NaN or infinity. Remove it.")
            yield feeds

    def write(self, model: Path, folder: Path) -> None:
        """Store whole batches for this model, where `Stage.frames` reads them."""
        from xcheck.workflows.execution.engine import Engine, batch_axis

        with Engine.choose(model).opened() as runtime:
            rows = batch_axis(runtime) or 1
            for number, batch in enumerate(_batches(self.feeds(model, runtime), rows)):
                save_tensors(folder / f"frame-{number:08}.npz", batch)


def _batches(frames: Iterator[Tensors], rows: int) -> Iterator[Tensors]:
    for first in frames:
        if rows == 1 or any(len(values) != 1 for values in first.values()):
            yield first
        else:
            group = [first, *(next(frames, first) for _ in range(rows - 1))]
            yield {name: np.concatenate([feeds[name] for feeds in group]) for name in first}
