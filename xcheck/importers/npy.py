"""A .npy whose first axis is frames."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from xcheck.formats.arrays import NPY_MAGIC, ArrayFile
from xcheck.importers.base import Importer
from xcheck.importers.context import ImportContext
from xcheck.importers.frames import frames_per_batch
from xcheck.importers.sniff import head_bytes
from xcheck.records.errors import InputError, some
from xcheck.records.frames import FrameBatch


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
