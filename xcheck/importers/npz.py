"""A .npz with an array per output."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from xcheck.formats.arrays import open_npz
from xcheck.importers.base import Importer
from xcheck.importers.frames import ImportedFrame, batched, class_ids
from xcheck.importers.npy import array_batches
from xcheck.records.frames import FrameBatch


class NpzImporter(Importer):
    """An array per output, whose first axis is frames; or top-k lists, as the arrays `classes` and `scores`."""

    priority = 20  # settled without reading any text
    declares_shapes = True

    @classmethod
    def detect(cls, path: Path) -> bool:
        return path.is_file() and path.suffix.lower() == ".npz"

    def batches(self) -> Iterator[FrameBatch]:
        arrays = open_npz(self.path)
        if self.context.are_frames(arrays):
            self.has_batch_axis = True
            frames = (ImportedFrame(self.context.named(key), {"output": arrays[key].whole()}) for key in arrays)
            yield from batched(frames, self.path)
            return
        are_lists = (
            arrays.keys() == {"classes", "scores"}
            and arrays["classes"].shape == arrays["scores"].shape
            and arrays["classes"].dtype.kind in "iu"
            and self.context.task in (None, "classification")
            and self.settings["payload"] != "vector"
        )
        if not are_lists:
            self.outputs.bind(arrays)
            yield from array_batches({name: arrays[name] for name in self.outputs.names}, self.path, self.context)
            return
        for batch in array_batches(arrays, self.path, self.context):
            classes, scores = (np.asarray(batch.outputs[key]).reshape(len(batch), -1) for key in ("classes", "scores"))
            yield FrameBatch(batch.names, classes=class_ids(classes, self.path), scores=scores)
