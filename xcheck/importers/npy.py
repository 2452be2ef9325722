"""A .npy whose first axis is frames, and a .npz with such an array per output."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from xcheck.formats.arrays import NPY_MAGIC, ArrayFile, open_npz
from xcheck.importers.base import ImportContext, Importer, head_bytes
from xcheck.importers.frames import ImportedFrame, batched, class_ids, frames_per_batch
from xcheck.records.errors import InputError, some
from xcheck.records.frames import FrameBatch
from xcheck.tasks import may_hold


class NpyImporter(Importer):
    """One array of outputs or class ids, whose first axis is frames."""

    priority = 20  # settled without reading any text
    declares_shapes = True

    @classmethod
    def detect(cls, path: Path) -> bool:
        return path.is_file() and (path.suffix.lower() == ".npy" or head_bytes(path).startswith(NPY_MAGIC))

    def batches(self) -> Iterator[FrameBatch]:
        return array_batches({"output": ArrayFile.open(self.path)}, self.path, self.context)


def array_batches(arrays: Mapping[str, ArrayFile], path: Path, context: ImportContext) -> Iterator[FrameBatch]:
    for array in arrays.values():
        if not array.shape or array.shape[-1] == 0:  # frames without rows, such as without boxes, are results
            raise InputError(f"{array.label} has the shape {array.shape}, which holds no frames along its first axis.")
    lengths = {len(array) for array in arrays.values()}
    if len(lengths) > 1:
        found = some(f"{name} has {len(array):,}" for name, array in arrays.items())
        raise InputError(
            f"The arrays in {path} differ in their number of frames: {found}. The first axis is frames; "
            "-o outputs=A,B picks some of the arrays."
        )
    count, step = lengths.pop(), frames_per_batch(sum(array.row_bytes for array in arrays.values()))
    for start in range(0, count, step):
        names = [context.name(number) for number in range(start, min(start + step, count))]
        yield FrameBatch(names, {name: array.rows(start, start + step) for name, array in arrays.items()})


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
            and may_hold(self.context.task, "classes")
            and self.settings["payload"] != "vector"
        )
        if not are_lists:
            self.outputs.bind(arrays)
            yield from array_batches({name: arrays[name] for name in self.outputs.names}, self.path, self.context)
            return
        for batch in array_batches(arrays, self.path, self.context):
            classes, scores = (np.asarray(batch.outputs[key]).reshape(len(batch), -1) for key in ("classes", "scores"))
            yield FrameBatch(batch.names, classes=class_ids(classes, self.path), scores=scores)
