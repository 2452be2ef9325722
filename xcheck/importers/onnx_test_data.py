"""ONNX test data: `test_data_set_N/output_i.pb`."""

import re
from collections.abc import Iterator
from pathlib import Path

from xcheck.formats.arrays import check_frame_size, parse_tensor_proto
from xcheck.importers.base import Importer
from xcheck.importers.frame_files import numbered_folders
from xcheck.importers.frames import GAPS, ImportedFrame, batched, check_no_gaps
from xcheck.records.errors import InputError
from xcheck.records.frames import FrameBatch

_PREFIX = "test_data_set_"


class OnnxTestDataImporter(Importer):
    """The expected outputs in test_data_set_N folders."""

    options = (GAPS,)

    @classmethod
    def detect(cls, path: Path) -> bool:
        return bool(_data_sets(path))

    def batches(self) -> Iterator[FrameBatch]:
        self.has_batch_axis = True
        return batched(self._frames(), self.path)

    def _frames(self) -> Iterator[ImportedFrame]:
        sets = _data_sets(self.path)
        if not sets:
            raise InputError(f"{self.path} holds no {_PREFIX}N folders. Name the folder that does.")
        if self.path not in sets.values():
            check_no_gaps(list(sets), 0, _PREFIX + "{}", self.path, self.settings["gaps"])
        names = self._output_names(next(iter(sets.values())))
        for number, folder in sets.items():
            outputs = {}
            for position, name in enumerate(names):
                path = folder / f"output_{position}.pb"
                if not path.is_file():
                    raise InputError(f"{folder} lacks {path.name}. Copy the data set again.")
                check_frame_size(path.stat().st_size, str(path))
                outputs[name] = parse_tensor_proto(path.read_bytes(), str(path))
            is_named = self.context.names is None or self.context.find(folder.name)
            yield ImportedFrame(self.context.named(folder.name) if is_named else self.context.name(number), outputs)

    def _output_names(self, folder: Path) -> list[str]:
        """Files bind to a model's outputs by position, whatever name they hold."""
        count = max(1, len(list(folder.glob("output_*.pb"))))
        names = _model_outputs(folder.parent / "model.onnx")
        known = {spec.name for spec in self.context.outputs}
        if len(names) == count and (not known or known & set(names)):
            return names
        return [f"output_{position}" for position in range(count)]


def _data_sets(path: Path) -> dict[int, Path]:
    match = re.fullmatch(_PREFIX + r"(\d{1,18})", path.name)
    return {int(match[1]): path} if match and path.is_dir() else numbered_folders(path, _PREFIX)


def _model_outputs(model: Path) -> list[str]:
    if not model.is_file():
        return []
    import onnx
    from google.protobuf.message import DecodeError

    try:
        return [output.name for output in onnx.load(model, load_external_data=False).graph.output]
    except (OSError, DecodeError):  # the names are a convenience; the data stands without them
        return []
