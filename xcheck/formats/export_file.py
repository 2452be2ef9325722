"""The layout of xcheck's own exports, which `export` writes and `import` reads."""

import base64
import json
import math
import zlib
from collections.abc import Sequence
from typing import Any

from xcheck.records.experiment import Experiment
from xcheck.records.limits import MAX_LINE_LENGTH
from xcheck.records.plain import to_plain
from xcheck.records.tensors import TensorSpec

# The last column of a CSV. Its first row holds the experiment, so that every row is still a frame.
EXPERIMENT_COLUMN = "xcheck_experiment"
# What stands in for the outputs of a record that has only its best classes.
KEPT_FIELDS = ("kept_classes", "kept_scores", "kept_log_total", "kept_state")
_SPREADSHEET_COLUMNS = 16_000
_SPREADSHEET_CELL = 32_000
_COMPRESSED = "zlib:"


def describe(experiment: Experiment) -> dict[str, Any]:
    return {**to_plain(experiment), "class_names": list(experiment.class_names), "tally": to_plain(experiment.tally)}


def exported_outputs(experiment: Experiment) -> tuple[TensorSpec, ...]:
    return experiment.outputs if experiment.has_outputs else ()


def kept_fields(experiment: Experiment) -> Sequence[str]:
    if experiment.has_outputs or experiment.ranking is None:
        return ()
    return KEPT_FIELDS if experiment.ranking.has_scores else ("kept_classes", "kept_state")


def value_columns(experiment: Experiment) -> dict[str, list[str]]:
    """Per output, a column for each value while they fit in a spreadsheet. The others get `packed_columns`."""
    columns, room = {}, _SPREADSHEET_COLUMNS
    for spec in exported_outputs(experiment):
        size = math.prod(size or 0 for size in spec.shape)
        columns[spec.name] = [f"{spec.name}[{index}]" for index in range(size if size <= room else 0)]
        room -= len(columns[spec.name])
    return columns


def packed_columns(output: str) -> list[str]:
    """The headings of an output's shape and of its values, each one list in one cell."""
    return [f"{output}.shape", f"{output}[]"]


def pack_cell(description: dict[str, Any]) -> str:
    text = json.dumps(description, allow_nan=False)
    if len(text) <= _SPREADSHEET_CELL:
        return text
    return _COMPRESSED + base64.b64encode(zlib.compress(text.encode(), 9)).decode()


def unpack_cell(cell: str) -> Any:
    """Raises ValueError for a damaged cell."""
    if not cell.startswith(_COMPRESSED):
        return json.loads(cell)
    try:
        packed = base64.b64decode(cell.removeprefix(_COMPRESSED))
        return json.loads(zlib.decompressobj().decompress(packed, MAX_LINE_LENGTH))
    except zlib.error as error:
        raise ValueError(str(error)) from None
