"""A .npy whose first axis is frames."""

from collections.abc import Iterator
from pathlib import Path

from xcheck.formats.arrays import ArrayFile
from xcheck.importers.base import BATCH_BYTES, Importer
from xcheck.records.errors import InputError
from xcheck.records.frames import FrameBatch


class NpyImporter(Importer):
    """One array of outputs or class ids, whose first axis is frames."""

    @classmethod
    def detect(cls, path: Path) -> bool:
        return path.is_file() and path.suffix.lower() == ".npy"

    def batches(self) -> Iterator[FrameBatch]:
        array = ArrayFile.open(self.path)
        if not array.shape or not array.row_bytes:
            raise InputError(f"{self.path} has the shape {array.shape}, which holds no frames along its first axis.")
        step = max(1, min(4096, BATCH_BYTES // array.row_bytes))
        for start in range(0, len(array), step):
            rows = array.rows(start, start + step)
            yield FrameBatch([self.context.name(start + row) for row in range(len(rows))], {"output": rows})
