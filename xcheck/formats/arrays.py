"""Arrays in .npy, .npz and ONNX .pb files. Sizes are checked before memory is taken, and pickles are refused."""

import io
import lzma
import math
import tempfile
import threading
import tokenize
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from xcheck.formats.files import open_binary
from xcheck.records.errors import InputError
from xcheck.records.limits import MAX_ARCHIVE_BYTES, MAX_FRAME_BYTES
from xcheck.records.tensors import Array, Tensors, format_shape

NPY_MAGIC = b"\x93NUMPY"
_MOST_AXES = 32  # of numpy 1, which a worker may have
_MOST_VALUES = 2**56  # past this, numpy cannot count the bytes
_BAD_ARCHIVE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError, ValueError)


class ArrayFile:
    """A .npy, read a few rows at a time so that memory stays flat. Owns `file`; safe to share between threads."""

    def __init__(self, file: IO[bytes], label: str) -> None:
        self._file, self.label, self._lock = file, label, threading.Lock()
        weakref.finalize(self, file.close)
        self.shape, self._fortran_order, self.dtype = _read_header(file, label)
        self._offset = file.tell()
        self.row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        expected, found = len(self) * self.row_bytes, file.seek(0, io.SEEK_END) - self._offset
        if found < expected:
            raise InputError(
                f"{label} is cut short: {self.dtype} {format_shape(self.shape)} needs {expected:,} bytes, "
                f"and it holds {found:,}. Copy or save it again."
            )
        check_frame_size(self.row_bytes, label)

    @classmethod
    def open(cls, path: Path) -> "ArrayFile":
        return cls(open_binary(path), str(path))

    def __len__(self) -> int:
        return self.shape[0] if self.shape else 1

    def rows(self, start: int, stop: int) -> Array:
        """Rows of the first axis, in native byte order."""
        count = min(stop, len(self)) - start
        if self._fortran_order and len(self.shape) > 1 and self.row_bytes:
            with self._lock:
                found = np.array(self._transposed()[start:stop], order="C")
        else:
            found = np.empty((count, *self.shape[1:]), self.dtype)
            with self._lock:
                self._file.seek(self._offset + start * self.row_bytes)
                self._file.readinto(found.reshape(-1).view(np.uint8))  # type: ignore[attr-defined]
        return found.astype(self.dtype.newbyteorder("="), copy=False)

    def whole(self) -> Array:
        """The file as one frame's tensor."""
        check_frame_size(len(self) * self.row_bytes, self.label)
        return self.rows(0, len(self)).reshape(self.shape)

    def _transposed(self) -> Array:
        if isinstance(self._file, io.BytesIO):
            return np.ndarray(self.shape, self.dtype, self._file.getvalue(), self._offset, order="F")
        return np.memmap(self._file, self.dtype, "r", self._offset, self.shape, order="F")


def check_frame_size(size: int, label: str) -> None:
    if size > MAX_FRAME_BYTES:
        raise InputError(
            f"{label} holds {size:,} bytes for one frame, above the limit of {MAX_FRAME_BYTES:,}. "
            "Split it into smaller frames."
        )


def _read_header(file: IO[bytes], label: str) -> tuple[tuple[int, ...], bool, np.dtype[np.generic]]:
    if file.read(1) == b"\x80":
        raise InputError(f"{label} is a pickle, which could run code, so xcheck never reads it. Use numpy.save.")
    file.seek(0)
    try:
        major, _ = np.lib.format.read_magic(file)
        read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        shape, fortran_order, dtype = read(file)
        sizes = [size for size in shape if type(size) is int]
        if len(sizes) != len(shape) or len(shape) > _MOST_AXES or math.prod(filter(None, sizes)) > _MOST_VALUES:
            raise ValueError("its shape is impossible")
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError, tokenize.TokenError) as error:
        raise InputError(f"{label} is not a valid .npy file ({str(error)[:100]}). Save it with numpy.save.") from None
    if dtype.hasobject:
        raise InputError(f"{label} holds pickled objects, which could run code. Save plain numeric arrays instead.")
    if dtype.kind not in "biuf" or min(shape, default=0) < 0:
        raise InputError(f"{label} holds {dtype} values of shape {shape}; only arrays of real numbers are supported.")
    return shape, fortran_order, dtype


def parse_npy(content: bytes, label: str) -> Array:
    return ArrayFile(io.BytesIO(content), label).whole()


@contextmanager
def _members(file: IO[bytes], label: str, limit: int) -> Iterator[Iterator[tuple[str, IO[bytes]]]]:
    try:
        with zipfile.ZipFile(file) as archive:
            members = [member for member in archive.infolist() if not member.is_dir()]
            if any(member.filename.endswith(".pkl") for member in members):
                raise InputError(f"{label} holds a pickle, which could run code. Save the arrays with numpy.savez.")
            if not members:
                raise InputError(f"{label} holds no arrays. Save them with numpy.savez.")
            if sum(member.file_size for member in members) > limit:
                raise InputError(f"{label} unpacks to more than the limit of {limit:,} bytes. Split it.")
            yield ((member.filename.removesuffix(".npy"), archive.open(member)) for member in members)
    except _BAD_ARCHIVE as error:
        raise InputError(f"{label} is not a valid .npz file ({error}). Save it again with numpy.savez.") from None


def parse_npz(content: bytes, label: str) -> Tensors:
    """One frame's tensors."""
    with _members(io.BytesIO(content), label, MAX_FRAME_BYTES) as members:
        return {name: parse_npy(member.read(), f"{name} in {label}") for name, member in members}


def open_npz(path: Path) -> dict[str, ArrayFile]:
    """Each array of a .npz, unpacked to a temporary file so that any row can be read."""
    arrays = {}
    with open_binary(path) as file, _members(file, str(path), MAX_ARCHIVE_BYTES) as members:
        for name, member in members:
            _read_header(member, f"{name} in {path}")  # refuse junk before unpacking it
            member.seek(0)
            unpacked = tempfile.TemporaryFile()  # noqa: SIM115  (the ArrayFile closes it)
            while block := member.read(2**20):
                unpacked.write(block)
            unpacked.seek(0)
            arrays[name] = ArrayFile(unpacked, f"{name} in {path}")
    return arrays


def parse_tensor_proto(content: bytes, label: str) -> Array:
    """An `input_N.pb` or `output_N.pb` of an ONNX test data set."""
    import onnx

    try:
        proto = onnx.load_tensor_from_string(content)
        if proto.data_location == onnx.TensorProto.EXTERNAL:
            raise ValueError("its data is in another file")
        array: Array = onnx.numpy_helper.to_array(proto)
    except Exception as error:  # protobuf's, onnx's or numpy's
        raise InputError(f"{label} is not a plain ONNX tensor ({error}). Sequences are not supported.") from error
    if array.dtype.kind in "OSUc":
        raise InputError(f"{label} holds {array.dtype} values; only real numbers are supported.")
    # bfloat16 and the 8-bit floats are not numpy's own types; float32 holds them exactly.
    return array if array.dtype.isbuiltin == 1 else array.astype(np.float32)


def save_npz(path: Path, tensors: dict[str, Array]) -> None:
    """np.savez cannot take every name, such as `file`."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, values in tensors.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, values, allow_pickle=False)
