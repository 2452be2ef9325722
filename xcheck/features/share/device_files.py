"""Converts inputs to a device's layout and type, and fills a folder with them all at once."""

import dataclasses
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from xcheck.datasets.shapes import image_shape
from xcheck.datasets.sources import File
from xcheck.engine.replay import RecordedFrames, RecordedInputs
from xcheck.formats import c_arrays
from xcheck.formats.c_arrays import INDEX_NAME
from xcheck.formats.files import files_below
from xcheck.formats.manifest import MANIFEST_NAME, Manifest, is_manifest
from xcheck.formats.shaping import transposition
from xcheck.records.errors import InputError, did_you_mean, some, warn
from xcheck.records.options import Option
from xcheck.records.tensors import DTYPES, Array, Tensors, TensorSpec, reencoded

# One value for every input, or values by input; the key "" stands for the others.
PerInput = str | float | Mapping[str, str | float] | None
_OPTIONS = (
    Option("layout", ""),
    Option("dtype", "", choices=tuple(dtype for dtype in DTYPES if dtype != "bfloat16")),
    Option("scale", "", float, minimum=1e-30),
    Option("zero-point", "", int),
)
LIST_NAME = "input_list.txt"
OWN_FILES = (LIST_NAME, MANIFEST_NAME, INDEX_NAME)
_PLAIN_PATH = re.compile(r"(\w[\w.+-]{0,100}/){0,10}\w[\w.+-]{0,200}", re.ASCII)
# One frame's files, by the input that each feeds. An empty name is left out of the list.
Written = list[tuple[str, str]]


@dataclass
class Conversion:
    """Of one input. It counts the values that the device's type could not hold."""

    fed: TensorSpec
    target: TensorSpec
    axes: tuple[int, ...]
    clipped: int = 0
    total: int = 0

    def __call__(self, values: Array, frame: str) -> Array:
        values = values.transpose(self.axes)
        self.total += values.size
        with np.errstate(all="ignore"):
            converted = reencoded(values, self.fed, self.target)
        if converted is values:
            return values
        real, limits = self.fed.dequantize(values), self.target.real_range()
        if limits is None and converted.dtype.kind == "f":
            self.clipped += int(np.count_nonzero(np.isinf(converted) & np.isfinite(real)))
        elif limits and self.target.scale and np.isfinite(real).all():
            margin = self.target.scale / 2
            self.clipped += int(np.count_nonzero((real < limits[0] - margin) | (real > limits[1] + margin)))
        elif not np.array_equal(converted, real):
            raise InputError(
                f"Frame {frame} holds values of {self.fed.name} that {self.target.dtype} cannot. "
                "Give the device's quantization with --scale and --zero-point, or choose another --dtype."
            )
        return converted


def conversions(specs: Sequence[TensorSpec], *requests: PerInput) -> dict[str, Conversion]:
    """`requests` are the layout, dtype, scale and zero point."""
    names = [spec.name for spec in specs]
    given = {option.name: _by_input(option, request, names) for option, request in zip(_OPTIONS, requests)}
    layouts = given["layout"]
    if layouts.get("", "").lower() in ("nhwc", "nchw") and not any(map(image_shape, specs)):
        raise InputError(
            f"No input is an image ({some(specs)}), so --layout {layouts['']} says nothing. "
            "Give the order of its axes instead, such as 0,2,1."
        )
    found = {}
    for spec in specs:
        layout, dtype, scale, zero_point = (values.get(spec.name, values.get("")) for values in given.values())
        axes = _axes(spec, layout)
        target = dataclasses.replace(_encoded(spec, dtype, scale, zero_point), shape=tuple(spec.shape[a] for a in axes))
        found[spec.name] = Conversion(spec, target, axes)
    return found


def _by_input(option: Option, request: PerInput, names: Sequence[str]) -> dict[str, Any]:
    values = request if isinstance(request, Mapping) else {} if request is None else {"": request}
    for name in values:
        if name and name not in names:
            raise InputError(
                f"--{option.name} names {name}, and the inputs are {some(names)}.{did_you_mean(name, names)}"
            )
    return {name: option.convert(value, f"--{option.name}") for name, value in values.items()}


def _axes(spec: TensorSpec, layout: str | None) -> tuple[int, ...]:
    unchanged, image = tuple(range(len(spec.shape))), image_shape(spec)
    if layout is None:
        return unchanged
    if layout.lower() not in ("nhwc", "nchw"):
        return transposition(layout, len(spec.shape))
    differs = image and image.channel_axis and image.layout != layout.lower()
    return transposition(image.layout, len(spec.shape)) if image and differs else unchanged


def _encoded(spec: TensorSpec, dtype: str | None, scale: float | None, zero_point: int | None) -> TensorSpec:
    dtype = dtype or spec.dtype
    if np.dtype(dtype).kind not in "iu":
        if scale is not None or zero_point is not None:
            raise InputError(
                f"--scale and --zero-point need an integer type for {spec.name}. Add --dtype int8 or uint8."
            )
        return TensorSpec(spec.name, dtype, spec.shape)
    if scale is not None:
        return TensorSpec(spec.name, dtype, spec.shape, scale, zero_point or 0)
    if spec.scale is None:
        return TensorSpec(spec.name, dtype, spec.shape, None if zero_point is None else 1.0, zero_point or 0)
    # int8 and uint8 hold the same steps, 128 apart.
    shift = {("int8", "uint8"): 128, ("uint8", "int8"): -128}.get((spec.dtype, dtype), 0)
    return TensorSpec(
        spec.name, dtype, spec.shape, spec.scale, spec.zero_point + shift if zero_point is None else zero_point
    )


@contextmanager
def filling(folder: Path, replace: bool) -> Iterator[Path]:
    """A scratch folder whose contents move into `folder` once the block succeeds."""
    stale, is_new = _earlier_files(folder, replace), not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=".xcheck-", dir=folder))
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another place.") from None
    try:
        yield scratch
        for file in stale:
            (folder / file).unlink()
        for file in sorted(files_below(scratch), key=lambda file: file == MANIFEST_NAME):
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (scratch / file).rename(folder / file)
    finally:
        shutil.rmtree(scratch)
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


def _earlier_files(folder: Path, replace: bool) -> list[str]:
    if not folder.exists():
        return []
    if not folder.is_dir():
        raise InputError(f"{folder} is a file. Name a new or empty folder.")
    present = list(files_below(folder))
    links = [path.name for path in folder.rglob("*") if path.is_symlink()]
    own = set()
    if is_manifest(folder / MANIFEST_NAME):
        own = {*OWN_FILES, *(file for frame in Manifest.read(folder / MANIFEST_NAME).frames for file in frame.files)}
    if others := links or [file for file in present if file not in own]:
        raise InputError(
            f"{folder} is not empty, and inputs must not mix with other files or older results: {some(others, 3)}. "
            "Name a new or empty folder."
        )
    if present and not replace:
        raise InputError(f"{folder} already holds inputs. Add --replace, or name a new or empty folder.")
    return present


def _stem(position: int, frames: int) -> str:
    return f"{position:0{max(5, len(str(frames - 1)))}d}"


class TensorWriter:
    def __init__(
        self, recorded: RecordedInputs, conversions: dict[str, Conversion], kind: str, byte_order: str
    ) -> None:
        self.source, self._feeder, self._conversions = recorded.source, recorded.feeder, conversions
        self._kind, self._is_big_endian = kind, byte_order == "big"
        self._shapes: defaultdict[str, list[tuple[int, ...]]] = defaultdict(list)
        self._stems: list[str] = []

    def write(self, position: int, folder: Path) -> tuple[bytes, Written]:
        frame, stem = self.source.read(position), _stem(position, len(self.source.names))
        feeds = self._feeder.feed(frame)
        tensors = {
            name: np.asarray(convert(feeds[name], frame.name), order="C") for name, convert in self._conversions.items()
        }
        self._stems.append(stem)
        for name, values in tensors.items():
            self._shapes[name].append(values.shape)
        if self._kind != "c":
            return frame.digest, self._binary(stem, tensors, folder)
        (folder / f"{stem}.h").write_text(c_arrays.frame_header(stem, frame.name, list(tensors.values())))
        return frame.digest, [("", f"{stem}.h")]

    def finish(self, folder: Path) -> tuple[TensorSpec, ...]:
        specs = []
        for name, conversion in self._conversions.items():
            target = conversion.target
            shape = tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*self._shapes[name]))
            specs.append(TensorSpec(name, target.dtype, shape, target.scale, target.zero_point, ties=target.ties))
            if conversion.clipped:
                warn(
                    f"{conversion.clipped:,} of the {conversion.total:,} values of {name} lie outside what "
                    f"{target.dtype} holds, and were clipped. Check --dtype, --scale and --zero-point."
                )
            if shape.count(None) > 1 and self._kind == "raw":
                warn(f"The shape of {name} varies by frame, which raw files do not record. --as npy does.")
        if self._kind == "c":
            sizes = {name: [int(np.prod(shape)) for shape in shapes] for name, shapes in self._shapes.items()}
            (folder / c_arrays.INDEX_NAME).write_text(c_arrays.index_header(self._stems, specs, sizes))
        return tuple(specs)

    def _binary(self, stem: str, tensors: Tensors, folder: Path) -> Written:
        is_keyed = len(tensors) > 1 and not any(re.search(r'[\s"]|:=|^[#%]', name) for name in tensors)
        written = []
        for number, (name, values) in enumerate(tensors.items()):
            file = f"{stem}_{number}.{self._kind}" if len(tensors) > 1 else f"{stem}.{self._kind}"
            if self._kind == "npy":
                np.save(folder / file, values)
            else:
                stored = values.dtype.newbyteorder(">" if self._is_big_endian else "<")
                (folder / file).write_bytes(values.astype(stored).tobytes())
            written.append((name if is_keyed else "", file))
        return written


class OriginalWriter:
    """Copies keep their names if every one of them is a plain relative path."""

    def __init__(self, source: RecordedFrames) -> None:
        if not source.files(0):
            raise InputError(f"The frames are rows of {source.path}, with no files of their own. Use --as npy.")
        self.source, folded = source, {name.casefold() for name in source.names}
        self._keeps_names = (
            all(_PLAIN_PATH.fullmatch(name) and Path(name).suffix for name in source.names)
            and len(folded - set(OWN_FILES)) == len(source.names)
            and len(source.files(0)) == 1
        )

    def write(self, position: int, folder: Path) -> tuple[bytes, Written]:
        frame, written = self.source.read(position), []
        for number, part in enumerate(frame.parts.values()):
            assert isinstance(part, File)
            stem = _stem(position, len(self.source.names)) + (f"_{number}" if len(frame.parts) > 1 else "")
            file = frame.name if self._keeps_names else stem + re.sub(r"[^\w.]", "_", part.path.suffix[:20])
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_bytes(part.content)
            written.append(("", file))
        return frame.digest, written

    def finish(self, folder: Path) -> tuple[TensorSpec, ...]:
        return ()
