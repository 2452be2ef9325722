"""xcheck's own exports, as CSV or JSON."""

import base64
import csv
import dataclasses
import io
import math
import re
import types
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from xcheck.formats import export_file
from xcheck.formats.json_stream import JsonReader
from xcheck.formats.text import guess_separator, open_text, restore_formula
from xcheck.importers.base import Importer, head_text
from xcheck.importers.frames import GAPS, ImportedFrame, batched
from xcheck.records.errors import InputError, warn
from xcheck.records.experiment import Experiment
from xcheck.records.frames import DIGEST_BYTES, NO_CLASS, FrameBatch
from xcheck.records.limits import MAX_TEXT_BYTES
from xcheck.records.plain import from_plain
from xcheck.records.result import SCHEMA
from xcheck.records.tensors import DTYPES, Array, Tensors
from xcheck.records.truth import FrameTruth

_MOST_REPEATS = 100_000
_HEADER_LENGTH = 2**22


def exported_experiment(description: Any, path: Path) -> Experiment:
    try:
        experiment = from_plain(Experiment, description)
        is_sound = _has_type(experiment, Experiment) and _is_consistent(experiment)
    except (TypeError, ValueError, AttributeError, KeyError, RecursionError):
        is_sound = False
    if not is_sound:
        raise InputError(f"The description of the experiment in {path} is damaged. Export it again.")
    return experiment


def _is_consistent(experiment: Experiment) -> bool:
    ranking, specs = experiment.ranking, experiment.outputs
    if not all(spec.dtype in set(DTYPES) - {"bfloat16"} and (spec.scale is None or spec.scale > 0) for spec in specs):
        return False
    if not 1 <= experiment.repeats <= _MOST_REPEATS:
        return False
    truth = experiment.truth
    if truth and not (
        truth.shown and set(truth.shown) <= set(truth.ids) and (truth.kind == "boxes" or max(truth.ids) < 2**16)
    ):
        return False
    if ranking is None:
        return experiment.has_outputs
    return ranking.depth > 0 and ranking.output in (None, *(spec.name for spec in specs))


def _has_type(value: Any, kind: Any) -> bool:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return any(_has_type(value, argument) for argument in arguments)
    if origin is typing.Literal:
        return value in arguments
    if typing.is_typeddict(kind):
        return isinstance(value, dict)
    if origin is tuple:
        return isinstance(value, tuple) and all(_has_type(item, arguments[0]) for item in value)
    if origin is dict:
        return isinstance(value, dict) and all(_has_type(item, arguments[1]) for item in value.values())
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        fields = dataclasses.fields(kind)
        return isinstance(value, kind) and all(_has_type(getattr(value, f.name), hints[f.name]) for f in fields)
    if kind in (int, float):
        return type(value) in (int, kind) and math.isfinite(value) and (kind is float or abs(value) < 2**62)
    return kind is Any or isinstance(value, kind)


class XcheckImporter(Importer):
    """The CSV or JSON of `xcheck export`."""

    options = (GAPS,)
    priority = 10  # it may quote any other format's words

    @classmethod
    def detect(cls, path: Path) -> bool:
        head = head_text(path)
        if head.startswith("{"):
            return bool(re.search(r'"exported_by":\s*"xcheck', head))
        has_column = re.match(r'(sep=.\n)?(.{0,2}[,;\t])?"?frame\b', head) and head_text(path, _HEADER_LENGTH)
        return export_file.EXPERIMENT_COLUMN in "".join(str(has_column).split("\n", 2)[:2])

    def batches(self) -> Iterator[FrameBatch]:
        return batched(self._frames(1), self.path)

    def repeats(self) -> Iterator[Iterator[FrameBatch]]:
        assert self.exported is not None
        if self.exported.status == "complete":
            for repeat in range(2, self.exported.repeats + 1):
                yield batched(self._frames(repeat if self.exported.unstable_frames else 1), self.path)

    def _frames(self, repeat: int) -> Iterator[ImportedFrame]:
        """The file is read once per repeat, since a spreadsheet may have mixed their rows."""
        records = self._json_records() if head_text(self.path).startswith("{") else self._csv_records()
        count = 0
        try:
            for record in records:
                if int(record.get("repeat", 1)) == repeat:
                    yield self._frame(record)
                    count += 1
        except (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError, csv.Error) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:100]
            raise InputError(
                f"{self.path} is damaged or truncated at frame {count + 1:,} ({cause}). Export it again."
            ) from None
        if self.exported and count < self.exported.frames:
            problem = f"{self.path} holds {count:,} of the {self.exported.frames:,} frames that were exported."
            if self.settings["gaps"] != "allow":
                raise InputError(f"{problem} If it is truncated, copy it again; else add -o gaps=allow.")
            warn(problem)

    def _begin(self, description: Any) -> Experiment:
        self.exported = exported_experiment(description, self.path)
        self._is_escaped = "layout" in description
        if "layout" not in description and export_file.exported_repeats(self.exported) > 1:
            lost = f"{self.path.name} holds only the first of {self.exported.repeats} repeats, which differed."
            warn(f"{lost} It is imported as unfinished, so it cannot pass. Export it again.")
            self.exported = dataclasses.replace(self.exported, status="interrupted", error=lost)
        self.specs = {spec.name: spec for spec in self.exported.outputs}
        self.tags, self.task = list(self.exported.tags), self.exported.task
        return self.exported

    def _json_records(self) -> Iterator[dict[str, Any]]:
        with open_text(self.path) as text:
            reader = JsonReader(text, str(self.path))
            for key in reader.members():
                if key == "frames" and self.exported:
                    yield from (reader.value() for _ in reader.items())
                elif key == "experiment":
                    self._begin(reader.value())
                elif reader.value() != SCHEMA and key == "schema":
                    raise InputError(f"{self.path} has a schema that this xcheck does not read. Upgrade xcheck.")
            reader.finish()

    def _csv_records(self) -> Iterator[dict[str, Any]]:
        rows = self._csv_rows()
        description = next((cell for row in rows if (cell := row[export_file.EXPERIMENT_COLUMN])), None)
        if description is None:
            raise InputError(f"{self.path} has lost the row that describes its experiment. Import it with --from csv.")
        experiment = self._begin(export_file.unpack_cell(description))
        columns = export_file.value_columns(experiment)
        for row in self._csv_rows(self._is_escaped):
            record: dict[str, Any] = {key: row[key] or None for key in ("label", "digest", "latency_ms")}
            record |= {key: row[key].strip("[]").split() for key in export_file.kept_fields(experiment)}
            record |= {"frame": _text(row["frame"], self._is_escaped), "outputs": {}, "shapes": {}}
            record["repeat"] = row.get("repeat", 1)
            record["truth"] = _text(row["truth"], self._is_escaped) if experiment.truth else None
            for name, headings in columns.items():
                if headings:
                    record["outputs"][name] = [row[heading] or "nan" for heading in headings]  # as pandas saves NaN
                else:
                    lists = (row[heading].strip("[]").split() for heading in export_file.packed_columns(name))
                    record["shapes"][name], record["outputs"][name] = lists
            yield record

    def _csv_rows(self, is_escaped: bool = False) -> Iterator[dict[str, str]]:
        head = head_text(self.path).split("\n", 1)[:1]
        separator = guess_separator(head) or ","
        csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_BYTES))
        with open_text(self.path) as text:
            assert isinstance(text, io.TextIOWrapper)
            text.reconfigure(newline="")  # a name may hold a line break
            rows = (row for row in csv.reader(text, delimiter=separator, strict=True) if any(row))
            if head[0].startswith("sep="):
                next(rows)
            headings = [_text(heading, is_escaped) for heading in next(rows, [])]
            for row in rows:
                if len(row) < len(headings):
                    raise ValueError(f"a row has {len(row):,} of {len(headings):,} cells")
                cells = dict(zip(headings, row))
                if separator != ",":  # a spreadsheet saved it, perhaps with decimal commas
                    verbatim = ("frame", export_file.EXPERIMENT_COLUMN)
                    cells = {key: cell if key in verbatim else cell.replace(",", ".") for key, cell in cells.items()}
                yield cells

    def _frame(self, record: dict[str, Any]) -> ImportedFrame:
        experiment, label, digest, latency = self.exported, record["label"], record["digest"], record["latency_ms"]
        assert experiment is not None
        if digest is not None and len(bytes.fromhex(digest)) != DIGEST_BYTES:
            raise ValueError("a digest has the wrong length")
        frame = ImportedFrame(
            name=self.context.named(record["frame"]),
            label=None if label is None else int(np.int32(int(float(label)))),
            latency_ms=None if latency is None else float(latency),
            digest=None if digest is None else bytes.fromhex(digest),
        )
        if experiment.truth and record["truth"]:
            truth = FrameTruth.unpack_checked(base64.b64decode(record["truth"], validate=True), experiment.truth.kind)
            frame = dataclasses.replace(frame, truth=truth)
        if experiment.has_outputs:
            return dataclasses.replace(frame, outputs=_outputs(experiment, record))
        return _with_lists(frame, experiment, record)


def _text(cell: str, is_escaped: bool) -> str:
    text = restore_formula(cell)
    return export_file.restore_controls(text) if is_escaped else text


def _array(values: Any, dtype: str) -> Array:
    with np.errstate(over="ignore"):
        return np.array(values, np.uint8).astype(bool) if dtype == "bool" else np.array(values, dtype)


def _outputs(experiment: Experiment, record: dict[str, Any]) -> Tensors:
    outputs = {}
    for spec in experiment.outputs:
        shape = [int(size) for size in record["shapes"][spec.name]] if None in spec.shape else spec.shape
        values = _array(record["outputs"][spec.name], spec.dtype)
        if values.size != math.prod(size or 0 for size in shape):
            raise ValueError(f"{spec.name} holds {values.size:,} values")
        outputs[spec.name] = values.reshape([size or 0 for size in shape])
    return outputs


def _with_lists(frame: ImportedFrame, experiment: Experiment, record: dict[str, Any]) -> ImportedFrame:
    """Lists that were cut from whole vectors travel as outputs, with what the store knew of the rest."""
    ranking = experiment.ranking
    assert ranking is not None
    dtypes = {
        "kept_classes": "int32",
        "kept_scores": experiment.output(ranking.output).dtype if ranking.output else "float64",
        "kept_log_total": "float64",
        "kept_state": "uint8",
    }
    shapes = {"kept_classes": (ranking.depth,), "kept_scores": (ranking.depth,)}
    kept = {
        key: _array(record[key], dtypes[key]).reshape(shapes.get(key, ()))
        for key in export_file.kept_fields(experiment)
    }
    listed = kept["kept_classes"] != NO_CLASS
    if ranking.output:
        if ranking.width and not np.all((kept["kept_classes"] >= 0) & (kept["kept_classes"] < ranking.width)):
            raise ValueError("a class is out of range")
        return dataclasses.replace(frame, outputs=kept)
    scores = kept["kept_scores"][listed].tolist() if ranking.has_scores else None
    return dataclasses.replace(frame, classes=kept["kept_classes"][listed].tolist(), scores=scores)
