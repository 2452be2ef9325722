"""The layout of xcheck's own exports, which `export` writes and `import` reads."""

import base64
import dataclasses
import json
import math
import re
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
# Controls that a terminal would act on, and a backslash that would be read as the start of one.
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]|\\(?=u[0-9a-f]{4})")


def describe(experiment: Experiment) -> dict[str, Any]:
    """Every field, and `layout`. Without that key, an export has one repeat, and its text is not escaped."""
    fields = {field.name: to_plain(getattr(experiment, field.name)) for field in dataclasses.fields(experiment)}
    return fields | {"layout": 2}


def exported_repeats(experiment: Experiment) -> int:
    """Repeats that equal the first are not written again."""
    return experiment.repeats if experiment.unstable_frames and experiment.status == "complete" else 1


def escape_controls(text: str) -> str:
    """Text for a CSV cell, which is safe to print. `restore_controls` undoes it exactly."""
    return _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def restore_controls(text: str) -> str:
    return re.sub(r"\\u([0-9a-f]{4})", lambda match: chr(int(match[1], 16)), text)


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
