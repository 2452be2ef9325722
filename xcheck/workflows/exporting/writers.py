"""Exported frames as text, a line each."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import TextIO

import numpy as np

import xcheck
from xcheck.formats import export_file
from xcheck.formats.text import defuse_formula
from xcheck.records.experiment import Experiment
from xcheck.records.result import SCHEMA
from xcheck.records.tensors import Array
from xcheck.workflows.exporting.frames import ExportedFrame, listed_classes

_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]|^\s|\s$')
_JSON_NONFINITE = {"nan": '"NaN"', "inf": '"Infinity"', "-inf": '"-Infinity"'}


def write_json(experiment: Experiment, frames: Iterable[ExportedFrame], stream: TextIO) -> None:
    stream.write(f'{{"schema": {SCHEMA}, "exported_by": "xcheck {xcheck.__version__}",\n')
    stream.write(f'"experiment": {json.dumps(export_file.describe(experiment), allow_nan=False)},\n"frames": [')
    for position, frame in enumerate(frames):
        stream.write(("," if position else "") + "\n" + _json_frame(experiment, frame))
    stream.write("\n]}\n")


def _json_frame(experiment: Experiment, frame: ExportedFrame) -> str:
    plain: dict[str, object] = {
        "frame": frame.name,
        "label": frame.label,
        "digest": frame.digest,
        "latency_ms": frame.latency_ms,
    }
    if export_file.exported_repeats(experiment) > 1:
        plain["repeat"] = frame.repeat
    if listed_classes(experiment):
        plain["top_k"] = [{"class": c, "name": experiment.class_name(c), "probability": p} for c, p in frame.best]
    varying = [spec.name for spec in export_file.exported_outputs(experiment) if None in spec.shape]
    if varying:
        plain["shapes"] = {name: frame.outputs[name].shape for name in varying}
    members = [json.dumps(plain)[1:-1], *(f'"{key}": {_json_list(values)}' for key, values in frame.kept.items())]
    if frame.outputs:
        outputs = ", ".join(f"{json.dumps(name)}: {_json_list(values)}" for name, values in frame.outputs.items())
        members.append(f'"outputs": {{{outputs}}}')
    return f"{{{', '.join(members)}}}"


def write_csv(experiment: Experiment, frames: Iterable[ExportedFrame], stream: TextIO) -> None:
    columns = export_file.value_columns(experiment)
    stream.write(",".join(map(_cell, _headings(experiment, columns))) + "\n")
    description = _quoted(export_file.pack_cell(export_file.describe(experiment)))
    for frame in frames:
        cells = list(map(_cell, _summary(experiment, frame)))
        for name, values in frame.outputs.items():
            cells += _numbers(values) if columns[name] else map(_list_cell, (np.array(values.shape), values))
        stream.write(",".join([*cells, *map(_list_cell, frame.kept.values()), description]) + "\n")
        description = ""


def _headings(experiment: Experiment, columns: dict[str, list[str]]) -> Iterator[str]:
    yield from ("frame", "label", "digest", "latency_ms")
    if export_file.exported_repeats(experiment) > 1:
        yield "repeat"
    kinds = ("class", "name", "probability") if experiment.class_names else ("class", "probability")
    yield from (f"{kind}_{rank + 1}" for rank in range(listed_classes(experiment)) for kind in kinds)
    for name, headings in columns.items():
        yield from headings or export_file.packed_columns(name)
    yield from (*export_file.kept_fields(experiment), export_file.EXPERIMENT_COLUMN)


def _summary(experiment: Experiment, frame: ExportedFrame) -> Iterator[object]:
    yield from (frame.name, frame.label, frame.digest, frame.latency_ms)
    if export_file.exported_repeats(experiment) > 1:
        yield frame.repeat
    for rank in range(listed_classes(experiment)):
        index, probability = frame.best[rank] if rank < len(frame.best) else (None, None)
        name = None if index is None else experiment.class_name(index)
        yield from (index, name, probability) if experiment.class_names else (index, probability)


def _cell(value: object) -> str:
    if not isinstance(value, str):
        return "" if value is None else str(value)
    return _quoted(defuse_formula(export_file.escape_controls(value)))


def _quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def _numbers(values: Array) -> list[str]:
    """The shortest text that reads back as the same value in its dtype."""
    flat = values.reshape(-1)
    if flat.dtype in (np.float16, np.float32):
        return list(map(str, flat))
    return list(map(repr, (flat.view(np.uint8) if flat.dtype == bool else flat).tolist()))


def _list_cell(values: Array) -> str:
    return f"[{' '.join(_numbers(values))}]"


def _json_list(values: Array) -> str:
    texts = _numbers(values)
    if not np.isfinite(values).all():
        texts = [_JSON_NONFINITE.get(text, text) for text in texts]
    return f"[{','.join(texts)}]" if values.ndim else texts[0]


WRITERS = {"csv": write_csv, "json": write_json}
