"""`export`: an experiment's frames as CSV or JSON, which `import` reads back."""

import base64
import dataclasses
import json
import math
import os
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import numpy as np

import xcheck
from xcheck.features.share.overwriting import check_output
from xcheck.formats import export_file
from xcheck.formats.export_file import exported_repeats, kept_fields
from xcheck.formats.files import replacing
from xcheck.formats.text import defuse_formula
from xcheck.recording.secrets import LEFT_OUT, Secrets
from xcheck.records.errors import check_choice, counted, warn
from xcheck.records.experiment import Experiment, ExperimentRef, PathLike
from xcheck.records.frames import NO_CLASS, FrameBatch
from xcheck.records.result import SCHEMA, Result
from xcheck.records.tensors import Array
from xcheck.reports.document import Document, Paragraph
from xcheck.store.reader import FrameReader
from xcheck.store.repo import Repo
from xcheck.tasks import holds
from xcheck.tasks.ranking import to_probabilities

_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]|^\s|\s$')
_JSON_NONFINITE = {"nan": '"NaN"', "inf": '"Infinity"', "-inf": '"-Infinity"'}


@dataclass(frozen=True)
class Exported(Result):
    experiment: str
    frames: int
    format: str
    path: str | None  # None for a stream


@dataclass(frozen=True)
class ExportedFrame:
    name: str
    repeat: int  # from 1
    label: int | None
    digest: str | None
    latency_ms: float | None
    best: list[tuple[int, float | None]]  # class and probability, for people to read
    outputs: dict[str, Array]  # in their native dtype
    kept: dict[str, Array]
    truth: str | None  # its boxes or mask, as the repo packs them, in Base64


def listed_classes(experiment: Experiment) -> int:
    """How many of its best classes each frame shows."""
    ranking = experiment.ranking
    return min(experiment.top_k, ranking.depth) if ranking and holds(experiment.task, "classes") else 0


def exported_frames(reader: FrameReader) -> Iterator[ExportedFrame]:
    for positions in reader.blocks():
        batch = reader.batch(positions)
        assert batch.labels is not None and batch.digests is not None and batch.latencies_ms is not None
        kept = {key: reader.column(key.removeprefix("kept_"), positions) for key in kept_fields(reader.experiment)}
        best = _best(reader, positions, batch)
        for row, name in enumerate(batch.names):
            digest, latency = batch.digests[row], batch.latencies_ms[row]
            truth = batch.truths[row] if batch.truths else None
            yield ExportedFrame(
                name=name,
                repeat=reader.repeat + 1,
                label=batch.labels[row],
                digest=digest.hex() if digest else None,
                latency_ms=float(str(np.float32(latency))) if math.isfinite(latency) else None,
                best=best[row],
                outputs={output: np.asarray(frames[row]) for output, frames in batch.outputs.items()},
                kept={key: np.asarray(values[row]) for key, values in kept.items()},
                truth=base64.b64encode(truth.pack()).decode() if truth else None,
            )


def _best(reader: FrameReader, positions: Array, batch: FrameBatch) -> list[list[tuple[int, float | None]]]:
    experiment, ranking, count = reader.experiment, reader.experiment.ranking, listed_classes(reader.experiment)
    if ranking is None or batch.classes is None or not count:
        return [[] for _ in batch.names]
    real = np.full((len(batch), count), np.nan) if batch.scores is None else batch.scores[:, :count]
    if batch.scores is not None and ranking.output:
        real = experiment.output(ranking.output).dequantize(real)
    if experiment.scores == "logits":
        real = to_probabilities(real, reader.column("log_total", positions), ranking.width)
    return [
        [
            (index - experiment.class_offset, float(f"{score:.9g}") if math.isfinite(score) else None)
            for index, score in zip(indices, scores)
            if index != NO_CLASS
        ]
        for indices, scores in zip(batch.classes[:, :count].tolist(), real.tolist())
    ]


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
    if experiment.truth:
        plain["truth"] = frame.truth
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
    if experiment.truth:
        yield "truth"
    kinds = ("class", "name", "probability") if experiment.class_names else ("class", "probability")
    yield from (f"{kind}_{rank + 1}" for rank in range(listed_classes(experiment)) for kind in kinds)
    for name, headings in columns.items():
        yield from headings or export_file.packed_columns(name)
    yield from (*export_file.kept_fields(experiment), export_file.EXPERIMENT_COLUMN)


def _summary(experiment: Experiment, frame: ExportedFrame) -> Iterator[object]:
    yield from (frame.name, frame.label, frame.digest, frame.latency_ms)
    if export_file.exported_repeats(experiment) > 1:
        yield frame.repeat
    if experiment.truth:
        yield frame.truth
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


def export(
    experiment: ExperimentRef,
    *,
    output: PathLike | TextIO | None = None,
    format: str | None = None,
    repo: PathLike | None = None,
) -> Exported:
    """Write every frame to `output`: a file, a text stream, or by default standard output.

    `format` is `csv` or `json`; by default the file's suffix decides, else it is `csv`.
    """
    path = os.fspath(output) if isinstance(output, str | os.PathLike) and output != "-" else None
    chosen = format or ("json" if Path(path or "").suffix.lower() == ".json" else "csv")
    check_choice("--format", chosen, WRITERS)
    if path is not None:
        check_output(path, {"experiment": experiment, "repo": repo})
    with Repo(repo) as store:
        found = store.find(experiment)
        if found.status != "complete":
            warn(f"{found.label} is {found.status}, so the export holds only the frames recorded so far.")
        readers = [store.reader(found, repeat) for repeat in range(exported_repeats(found))]
        frames = (frame for reader in readers for frame in exported_frames(reader))
        # Nothing is known of what a log holds.
        shared = dataclasses.replace(Secrets().experiment(found), error=found.error and LEFT_OUT)
        if path is None:
            stream = sys.stdout if output is None or isinstance(output, str | os.PathLike) else output
            WRITERS[chosen](shared, frames, stream)
            stream.flush()
        else:
            with (
                replacing(path) as scratch,
                scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
            ):
                WRITERS[chosen](shared, frames, file)
    return Exported(found.label, found.frames, chosen, path)


def document(export: Exported) -> Document:
    place = f" to {export.path}" if export.path else ""
    return [Paragraph(f"Wrote {counted(export.frames, 'frame')} of {export.experiment}{place} as {export.format}.")]
