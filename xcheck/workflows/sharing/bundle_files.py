"""The plain files of a bundle: the worst frames' inputs and outputs, and the models."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from xcheck.datasets.sources import File
from xcheck.formats.model_files import model_files, model_hash
from xcheck.records.comparison import Comparison, FlaggedFrame
from xcheck.records.errors import InputError, XcheckError
from xcheck.records.experiment import Experiment
from xcheck.records.plain import to_plain
from xcheck.records.tensors import Array
from xcheck.store.repo import Repo
from xcheck.workflows.sharing.pictures import recorded_frames
from xcheck.workflows.sharing.redaction import Redactor


class Entry(NamedTuple):
    name: str
    kind: str
    content: bytes | Path


def frame_folders(result: Comparison, redact: Redactor) -> dict[str, FlaggedFrame]:
    """Worst first, also when sorted by name."""
    digits = max(2, len(str(len(result.flagged))))
    return {f"frames/{n:0{digits}}-{_safe(redact(frame.frame))}": frame for n, frame in enumerate(result.flagged, 1)}


def output_entries(store: Repo, result: Comparison, redact: Redactor) -> Iterator[Entry]:
    readers = {"expected": store.reader(result.a), "actual": store.reader(result.b, result.repeat)}
    for folder, frame in frame_folders(result, redact).items():
        facts = {{"a": "expected", "b": "actual"}.get(key, key): value for key, value in to_plain(frame).items()}
        yield Entry(f"{folder}/frame.json", "output", json.dumps(redact.values(facts), indent=2).encode())
        for (role, reader), position in zip(readers.items(), frame.positions):
            specs = reader.experiment.outputs if reader.experiment.has_outputs else ()
            for stem, spec in zip(_stems(role, [spec.name for spec in specs]), specs):
                yield Entry(f"{folder}/{stem}.npy", "output", _npy(reader.output(spec.name, np.array([position]))[0]))


def input_entries(store: Repo, result: Comparison, redact: Redactor, left_out: list[str]) -> Iterator[Entry]:
    """Inputs that cannot be had are named in `left_out`."""
    try:
        found = recorded_frames(store, result) if result.flagged else None
    except XcheckError as error:
        left_out.append(f"The inputs. {error}")
        return
    if found is None:
        left_out.extend(
            ["The inputs: the records do not say where they are. --data names them."] * bool(result.flagged)
        )
        return
    source, side = found
    for folder, frame in frame_folders(result, redact).items():
        try:
            parts = source.read(frame.positions[side]).parts
        except XcheckError as error:
            left_out.append(f"An input. {error}")
            continue
        for stem, part in zip(_stems("input", parts), parts.values()):
            suffix, content = (part.path.suffix, part.content) if isinstance(part, File) else (".npy", _npy(part))
            yield Entry(f"{folder}/{stem}{_safe(suffix)}", "input", content)


def model_entries(experiment: Experiment, folder: str) -> tuple[str, list[Entry]]:
    """Where the model lies in the bundle, and its files."""
    model = Path(experiment.provenance.model or "")
    if not model.exists() or model_hash(model) != experiment.provenance.model_hash:
        raise InputError(
            f"The model of {experiment.label} is no longer at {model}, or changed. Restore it, or drop --with-model."
        )
    names = {file: f"{folder}/{file.relative_to(model.parent).as_posix()}" for file in model_files(model)}
    return f"{folder}/{model.name}", [Entry(name, "model", file) for file, name in names.items()]


def _stems(role: str, keys: Iterable[object]) -> list[str]:
    names = [_safe(str(key)) for key in keys]
    return [role] if len(names) == 1 else [f"{role}-{number}-{name}" for number, name in enumerate(names)]


def _safe(name: str) -> str:
    """Fit to be part of a file's name on any system."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", name)[-60:].rstrip(".")


def _npy(values: Array) -> bytes:
    content = io.BytesIO()
    np.save(content, values, allow_pickle=False)
    return content.getvalue()
