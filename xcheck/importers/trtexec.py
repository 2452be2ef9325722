"""trtexec --exportOutput. Its writer escapes nothing and prints a bare nan, so this is not read as JSON."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

from xcheck.formats.text import open_text
from xcheck.importers.base import Importer, head_text
from xcheck.importers.frame_files import name_files
from xcheck.importers.frames import FIRST, GAPS, ImportedFrame, batched
from xcheck.importers.printed import split_numbers
from xcheck.records.errors import InputError
from xcheck.records.frames import FrameBatch
from xcheck.records.limits import MAX_TEXT_BYTES
from xcheck.records.tensors import Array, Tensors

# Real files lack the comma after the name in some releases.
_FIELD = re.compile(r'"(name|dimensions|values)"\s*:\s*(?:"(.{0,4096}?)"(?=\s*[,}"])|\[([^\[\]]*)\])')
_REMARK = re.compile(r"Final shape is[^\n\"]{0,200}?(?:,? (?:size|volume)[^\n]*|\n)")
_FINAL_SHAPE = re.compile(r"Final shape is ([\dx]+|\([\d, ]*\))")
_SIGNIFICANT_DIGITS = 6


class TrtexecImporter(Importer):
    """The JSON of trtexec --exportOutput: one file, or a folder with one per frame."""

    options = (FIRST, GAPS)

    @classmethod
    def detect(cls, path: Path) -> bool:
        return bool(next(_exports(path), None)) if path.is_dir() else _is_export(path)

    def batches(self) -> Iterator[FrameBatch]:
        self.has_batch_axis = True
        if not self.path.is_dir():
            rows = self.outputs.rows(self._outputs(self.path))
            own_name = self.context.find(self.path.stem) if len(rows) == 1 else None
            frames = (ImportedFrame(own_name or self.context.name(number), row) for number, row in enumerate(rows))
            return batched(frames, self.path)
        if not next(_exports(self.path), None):
            return iter(())
        files = [file.name for file in sorted(self.path.glob("*.json")) if _belongs(file)]
        paths = {name: self.path / file for name, file in name_files(files, self).items()}
        return batched((ImportedFrame(name, self._outputs(path)) for name, path in paths.items()), self.path)

    def _outputs(self, path: Path) -> Tensors:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_TEXT_BYTES:,} bytes. Dump raw outputs instead.")
        with open_text(path) as stream:
            text = stream.read().strip()
        outputs, fields = {}, {}
        for match in _FIELD.finditer(text):
            fields[match[1]] = match[3] if match[2] is None else match[2]
            if len(fields) == 3:
                outputs[fields["name"]] = self._tensor(path, **fields)
                fields = {}
        if fields or not outputs or not re.search(r"\}\s*\]$", text[-1000:]):
            raise InputError(f"{path} is truncated, or is not from trtexec --exportOutput. Export it again.")
        return dict(sorted(outputs.items()))

    def _tensor(self, path: Path, name: str, dimensions: str, values: str) -> Array:
        self.printed[name].least_digits = _SIGNIFICANT_DIGITS
        flat = self.printed[name].parse(split_numbers(_REMARK.sub("", values)), f"{name} in {path}")
        if final := _FINAL_SHAPE.search(values):  # of an output whose shape depends on the data
            dimensions = final[1]
        shape = [int(size) for size in re.findall(r"-?\d{1,18}", dimensions)][:32]
        if math.prod(shape) != len(flat) or min(shape, default=0) < 0:
            raise InputError(
                f"{name} in {path} has the dimensions {dimensions[:100]} and {len(flat):,} values. Export it again."
            )
        return flat.reshape(shape)


def _is_export(path: Path) -> bool:
    head = head_text(path, 4096)
    return head.startswith("[") and '"dimensions"' in head and '"values"' in head


def _exports(folder: Path) -> Iterator[Path]:
    return (path for path in sorted(folder.glob("*.json"))[:8] if _is_export(path))


def _belongs(path: Path) -> bool:
    """An empty or cut export must be reported, and a profile or a manifest beside them left alone."""
    return not path.name.startswith(".") and (_is_export(path) or len(head_text(path, 4096)) < 40)
