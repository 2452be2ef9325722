"""`inputs`: the tensors that an experiment was fed, as files for a device."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from xcheck.engine.replay import RecordedFrames, recorded_inputs
from xcheck.features.share.device_files import LIST_NAME, OriginalWriter, PerInput, TensorWriter, conversions, filling
from xcheck.formats.files import absolute
from xcheck.formats.manifest import MANIFEST_NAME, ManifestFrame, write_manifest
from xcheck.records.errors import InputError, check_at_least, check_choice, counted
from xcheck.records.experiment import ExperimentRef, PathLike
from xcheck.records.frames import Progress
from xcheck.records.plain import to_plain
from xcheck.records.result import Result
from xcheck.records.tensors import TensorSpec
from xcheck.reports.document import Commands, Document, Headline, Table
from xcheck.store.repo import Repo

FORMATS = ("raw", "npy", "c", "original")
_FORMATS = {"raw": "raw tensors", "npy": ".npy files", "c": "C arrays", "original": "their original files"}


@dataclass(frozen=True)
class DeviceInputs(Result):
    experiment: str
    folder: str
    format: str
    frames: int
    inputs: tuple[TensorSpec, ...]  # as written; none for original files
    input_list: str
    manifest: str


def inputs(
    experiment: ExperimentRef,
    folder: PathLike,
    *,
    as_format: str = "raw",
    layout: PerInput = None,
    dtype: PerInput = None,
    scale: PerInput = None,
    zero_point: PerInput = None,
    byte_order: str = "little",
    limit: int | None = None,
    replace: bool = False,
    data: PathLike | None = None,
    allow_code: bool = False,
    repo: PathLike | None = None,
    progress: Progress | None = None,
) -> DeviceInputs:
    """Write a file per frame and input, `input_list.txt` and `manifest.json` to a new or empty folder.

    `layout`, `dtype`, `scale` and `zero_point` take one value for every input, or a dictionary by input.
    """
    requests = (layout, dtype, scale, zero_point)
    _check_options(as_format, byte_order, limit, converts=any(request not in (None, {}) for request in requests))
    writer: TensorWriter | OriginalWriter
    with Repo(repo) as store:
        found = store.find(experiment)
        if not found.frames:
            raise InputError(f"{found.label} holds no frames. Name an experiment that has some.")
        if as_format == "original":
            writer = OriginalWriter(RecordedFrames(store, found, data))
        else:
            recorded = recorded_inputs(store, found, data=data, allow_code=allow_code)
            writer = TensorWriter(recorded, conversions(found.provenance.inputs, *requests), as_format, byte_order)
    count = min(found.frames, limit or found.frames)
    with filling(absolute(folder), replace) as scratch:
        frames = _write_frames(writer, count, scratch, progress)
        specs = writer.finish(scratch)
        facts = {"experiment": {"id": found.id, "name": found.name}, "format": as_format, "byte_order": byte_order}
        write_manifest(scratch / MANIFEST_NAME, facts | {"inputs": to_plain(specs)}, frames)
    place = Path(folder)
    return DeviceInputs(
        found.label, str(place), as_format, count, specs, str(place / LIST_NAME), str(place / MANIFEST_NAME)
    )


def _check_options(as_format: str, byte_order: str, limit: int | None, converts: bool) -> None:
    check_choice("--as", as_format, FORMATS)
    check_choice("--byte-order", byte_order, ("little", "big"))
    check_at_least("--limit", limit, 1)
    if converts and as_format == "original":
        raise InputError("--as original copies files unchanged. Drop --layout, --dtype, --scale and --zero-point.")
    if byte_order == "big" and as_format != "raw":
        raise InputError(f"--byte-order is for raw files, not for --as {as_format}. Drop one of them.")


def _write_frames(
    writer: TensorWriter | OriginalWriter, count: int, folder: Path, progress: Progress | None
) -> list[ManifestFrame]:
    frames = []
    with (folder / LIST_NAME).open("w", encoding="utf-8", newline="\n") as input_list:
        for position, name in enumerate(writer.source.names[:count]):
            digest, written = writer.write(position, folder)
            print(*(f"{key}:={file}" if key else file for key, file in written), file=input_list)
            frames.append(ManifestFrame(name, digest, tuple(file for _, file in written)))
            if progress:
                progress(position + 1, count)
    return frames


def document(written: DeviceInputs) -> Document:
    frames = counted(written.frames, "frame")
    facts = [(f"input {spec.name}", str(spec)) for spec in written.inputs]
    back = ["xcheck", "import", "RESULTS", "--like", written.experiment, "-o", f"manifest={written.manifest}"]
    return [
        Headline(f"Wrote {frames} of {written.experiment} to {written.folder} as {_FORMATS[written.format]}"),
        Table(("", ""), [*facts, ("list", written.input_list), ("manifest", written.manifest)]),
        Commands([shlex.join(back)], "After running them"),
    ]
