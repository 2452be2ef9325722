"""The kinds of file that `inputs` writes. Files are numbered, so that no frame's name can choose a path."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from xcheck.datasets.sources import File
from xcheck.formats import c_arrays
from xcheck.records.errors import InputError, warn
from xcheck.records.tensors import Tensors, TensorSpec
from xcheck.workflows.device_inputs.convert import Conversion
from xcheck.workflows.device_inputs.folder import OWN_FILES
from xcheck.workflows.execution.replay import RecordedFrames, RecordedInputs

_PLAIN_PATH = re.compile(r"(\w[\w.+-]{0,100}/){0,10}\w[\w.+-]{0,200}", re.ASCII)

# One frame's files, by the input that each feeds. An empty name is left out of the list.
Written = list[tuple[str, str]]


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
