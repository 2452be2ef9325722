"""Causes that misread a buffer: its order, its rows or its type."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import permutations, product

import numpy as np

from xcheck.features.explain.case import Case
from xcheck.features.explain.cause import (
    Cause,
    InputCause,
    Sample,
    called,
    differing,
    predicting,
)
from xcheck.features.explain.theory import Input, Site, Step
from xcheck.numerics.values import affine_fits, flat, grid_step
from xcheck.records.tensors import Array, Tensors

_WRAPS: dict[str, Callable[[Array], Array]] = {
    "uint8 and int8 bytes for one another, which moves every value by 128": lambda x: np.where(x > 127.5, -128, 128),
    "uint8 bytes as int8, so that the upper half of the range wraps around": lambda x: np.where(x > 127.5, -256, 0),
    "int8 bytes as uint8, so that the lower half of the range wraps around": lambda x: np.where(x > 127.5, 0, 256),
}
# What an input's buffer is filled with, and what the model takes it for.
_WIDTHS = (
    *(("uint8", "float32"), ("float16", "float32"), ("float64", "float32")),
    *(("float32", "float16"), ("float32", "uint8"), ("float32", "int8")),
)
_READ_AS = ("int8", "uint8", "int16", "uint16", "float16", "int32", "uint32", "float32")
_WRITTEN_AS = ("<f4", ">f4", "<f2", ">f2", "<f8", ">f8", "bfloat16", "int8", "uint8", "<i2", ">i2", "<i4", ">i4")
_LEAST_FLOAT_BITS = 2**10  # a normal float16, read as an integer
Reading = Callable[[Array], Array]  # the port's values at some rows, read anew
_ALIKE = 0.9  # a correlation
_ALIGNMENTS = (4, 8, 16, 32, 64, 128, 256)


class WrongLayout(InputCause):
    """The right values in the wrong order in memory, on the way in or on the way out."""

    id = "layout"

    def on_input(self, case: Case, tensor: Input) -> Iterator[Step]:
        own, other = ("NCHW", "NHWC") if tensor.channel_axis == -3 else ("NHWC", "NCHW")
        for order, is_inverse in _reorderings(tensor.shape[1:]):
            is_usual = tensor.channels > 1 and order == ((1, 2, 0) if own == "NCHW" else (2, 0, 1)) and not is_inverse
            if tensor.is_image and len(order) == 2 and len({tensor.shape[axis] for axis in tensor.plane}) == 1:
                continue  # a square gray image transposed, which is `orientation`
            found = f"{other} data as if it were {own}" if is_usual else _described(order, is_inverse)
            yield self.step(
                Site.MEMORY,
                f"reads {found}",
                "with the input's bytes in that order",
                f"Transpose the port's input to the layout that its model declares ({own} in the reference), and make "
                "it contiguous. A reshape is not enough: np.ascontiguousarray(x.transpose(...)).",
                parameters={"axes": order, "inverse": is_inverse},
                target=tensor.name,
                feed=tensor.edit(partial(_reordered, order=order, is_inverse=is_inverse)),
            )

    def on_outputs(self, case: Case, sample: Sample) -> Iterator[Step]:
        for name, ours, _ in differing(sample) if case.form.content != "boxes" else ():
            for order, is_inverse in _reorderings(ours.shape[1:]):
                yield self.step(
                    Site.OUTPUT_MEMORY,
                    f"gives {called(name, sample)} as {_described(order, is_inverse)}",
                    "with the output transposed",
                    f"Transpose the port's output {name} back to the reference's order of axes (NCHW against NHWC, "
                    "most often) before using it.",
                    parameters={"axes": order, "inverse": is_inverse},
                    target=name,
                    predict=predicting(name, partial(_reordered, order=order, is_inverse=is_inverse)),
                )


def _reorderings(shape: tuple[int, ...]) -> list[tuple[tuple[int, ...], bool]]:
    """Orders of the axes that are longer than 1: the first moved last, the last moved first, and all reversed."""
    axes = tuple(range(sum(size > 1 for size in shape)))
    if len(axes) < 2:
        return []
    orders = dict.fromkeys((axes[1:] + axes[:1], axes[-1:] + axes[:-1], axes[::-1]))
    return [(order, is_inverse) for is_inverse in (False, True) for order in orders]


def _reordered(values: Array, order: tuple[int, ...], is_inverse: bool) -> Array:
    """Written in that order and read in the usual one; or the inverse, read as if written in that order."""
    sizes = [size for size in values.shape[1:] if size > 1]
    if len(sizes) != len(order):
        return values
    stored, axes = ([sizes[axis] for axis in order], np.argsort(order)) if is_inverse else (sizes, np.array(order))
    return values.reshape(len(values), *stored).transpose(0, *(axes + 1)).reshape(values.shape)


def _described(order: tuple[int, ...], is_inverse: bool) -> str:
    return f"data whose axes are {'taken to be' if is_inverse else 'stored'} in the order {order}"


class Stride(InputCause):
    """Rows that are padded to an alignment and read as dense, or the reverse. Either shears the picture."""

    id = "stride"

    def on_input(self, case: Case, tensor: Input) -> Iterator[Step]:
        if not tensor.is_image:
            return
        width = tensor.shape[tensor.plane[1]]
        # Some allocators go on to the next multiple even where the width is one already.
        extras = {-width % size for size in _ALIGNMENTS} | {size - width % size for size in _ALIGNMENTS[:4]}
        for extra, is_written_padded in product(sorted(extras - {0}), (True, False)):
            yield self._sheared(tensor, extra, is_written_padded, is_planar=False)
            if tensor.channel_axis == -3 and tensor.channels > 1:
                yield self._sheared(tensor, extra, is_written_padded, is_planar=True)

    def _sheared(self, tensor: Input, extra: int, is_written_padded: bool, is_planar: bool) -> Step:
        width = tensor.shape[tensor.plane[1]]
        is_moved = tensor.channel_axis == -3 and not is_planar

        def shear(values: Array) -> Array:
            levels = np.moveaxis(tensor.to_bytes(values), -3, -1) if is_moved else tensor.to_bytes(values)
            axis = levels.ndim + (-2 if is_moved else tensor.plane[1])
            padded = np.pad(levels, [(0, extra * (other == axis)) for other in range(levels.ndim)])
            if is_written_padded:
                levels = _resized(padded.ravel(), levels.size).reshape(levels.shape)
            else:
                levels = np.take(_resized(levels.ravel(), padded.size).reshape(padded.shape), range(width), axis)
            return tensor.from_bytes(np.moveaxis(levels, -1, -3) if is_moved else levels)

        written, read = (width + extra, width) if is_written_padded else (width, width + extra)
        return self.step(
            Site.MEMORY,
            f"reads rows of {read} pixels from a buffer whose rows have {written}, which shears the picture",
            "with the rows read that way",
            f"Copy the image row by row, with the stride that the port's input buffer declares: {read} pixels.",
            parameters={"written": written, "read": read, "planar": is_planar},
            target=tensor.name,
            feed=tensor.edit(shear),
        )


def _resized(buffer: Array, size: int) -> Array:
    return np.pad(buffer[:size], (0, max(size - len(buffer), 0)))


class InputDtype(InputCause):
    """Bytes that are read with the wrong sign, or as a type of another width."""

    id = "input-dtype"

    def on_input(self, case: Case, tensor: Input) -> Iterator[Step]:
        if not tensor.is_numeric:
            return
        for how, wrap in _WRAPS.items():
            yield self._wrapped(tensor, how, wrap, is_clipped=False)
        if case.precision != "float32":
            how, wrap = list(_WRAPS.items())[1]
            yield self._wrapped(tensor, how, wrap, is_clipped=True)
        for written, read in _WIDTHS:
            yield self._misread([tensor], written, read)

    def on_model(self, case: Case) -> Iterator[Step]:
        """Token ids and their masks are all written alike."""
        if whole := [tensor for tensor in case.inputs if not tensor.is_numeric]:
            yield from (self._misread(whole, *types) for types in permutations(("int64", "int32")))

    def _misread(self, tensors: list[Input], written: str, read: str) -> Step:
        def change(tensor: Input, values: Array) -> Array:
            source = np.rint(tensor.to_bytes(values)) if written == "uint8" else values
            seen = _resized(source.astype(written).view(np.uint8).ravel(), values.size * np.dtype(read).itemsize)
            seen = seen.view(read).reshape(values.shape)
            if seen.itemsize == 1:
                return tensor.from_bytes(seen.astype(np.float32) - np.iinfo(read).min)
            return seen.astype(values.dtype)

        return self.step(
            Site.BYTES,
            f"reads its input as {read} from a buffer that holds {written}",
            "with the input's bytes read that way",
            f"Convert the values to the type that the port's input declares, {read}, before they are copied.",
            parameters={"written": written, "read": read},
            target=",".join(tensor.name for tensor in tensors),
            feed=lambda feeds: feeds | {tensor.name: change(tensor, feeds[tensor.name]) for tensor in tensors},
        )

    def _wrapped(self, tensor: Input, how: str, wrap: Callable[[Array], Array], is_clipped: bool) -> Step:
        def change(values: Array) -> Array:
            levels = tensor.to_bytes(values)
            wrapped = tensor.from_bytes(levels + wrap(levels).astype(np.float32))
            return tensor.as_quantized(wrapped) if is_clipped else wrapped

        return self.step(
            Site.BYTES,
            f"takes {how}",
            "with that wrap-around",
            "Convert the port's input rather than casting it: q = round(value / scale) + zero_point, in the input's "
            "own type. From uint8 pixels to int8 that is pixel - 128. In C and Java, read pixels as unsigned (& 0xFF).",
            parameters={"wrap": how.split(",")[0], "requantized": is_clipped},
            target=tensor.name,
            feed=tensor.edit(change),
        )


class OutputDtype(Cause):
    """An output's bytes, read as another type or in another byte order."""

    id = "output-dtype"

    def on_outputs(self, case: Case, sample: Sample) -> Iterator[Step]:
        for name, native in case.b.native.items() if case.form.holds_magnitudes else ():
            ours, theirs = flat(sample.predicted[name]), flat(case.observed[name][sample.rows])
            if ours.shape[1] != flat(case.reference[name]).shape[1]:
                continue  # another step has accounted for the width
            may_be_bits = np.median(np.abs(theirs)) > _LEAST_FLOAT_BITS and not np.any(theirs % 1)
            if ours.shape == theirs.shape and _likeness(ours, theirs) > _ALIKE and not may_be_bits:
                continue  # misread bytes look nothing like the values, except that a float's bits rise with it
            readings = [
                *_reinterpreted(flat(native), sample.rows, ours),
                *_unwrapped(case.observed[name], sample, name),
            ]
            scored = [(_likeness(ours, read(sample.rows)), how, read, is_real) for how, read, is_real in readings]
            for likeness, how, read, is_real in sorted(scored, key=lambda entry: -entry[0])[:4]:
                values = read(sample.rows)
                # A float's bits, read as an integer, rise with the float: that is no evidence.
                is_whole = values.shape == ours.shape and (is_real or np.ptp(values) < 256)
                fits = [(1.0, 0.0)] if is_real else affine_fits(ours[:, : values.shape[1]], values)
                for fit in fits if likeness > (_ALIKE / 2 if is_whole else _ALIKE) else ():
                    yield self._read(case, name, called(name, sample), how, read, fit)

    def obstacle(self, case: Case) -> str | None:
        return None if case.b.native else "the port's full outputs were not kept"

    def _read(self, case: Case, name: str, output: str, how: str, read: Reading, fit: tuple[float, float]) -> Step:
        def repair(observed: Tensors, rows: Array) -> Tensors:
            values = flat(case.reference[name][rows]).copy()  # a buffer that was read short leaves the rest unknown
            known = (read(rows) - fit[1]) / fit[0]
            values[:, : known.shape[1]] = known
            return {**observed, name: values.reshape(len(rows), *case.reference[name].shape[1:])}

        return self.step(
            Site.OUTPUT_MEMORY,
            f"has {output} misread: {how}",
            "with the bytes read that way",
            f"Read the buffer of {name} in the type and byte order that the port's model declares: {how}.",
            parameters={"reading": how, "gain": fit[0], "offset": fit[1]},
            target=name,
            repair=repair,
        )


def _reinterpreted(native: Array, rows: Array, ours: Array) -> Iterator[tuple[str, Reading, bool]]:
    """The values may have been converted after they were misread, so any type that holds them may be the one."""
    some = native[rows]
    exact = [kind for kind in _READ_AS if np.array_equal(some.astype(kind), some, equal_nan=True)]
    for read_as in dict.fromkeys((native.dtype.name, *exact)):
        size = native.shape[1] * np.dtype(read_as).itemsize
        for written_as in _WRITTEN_AS:
            dtype = np.dtype("<u2" if written_as == "bfloat16" else written_as)
            count = min(size // dtype.itemsize, ours.shape[1])
            is_same = dtype == np.dtype(read_as) and written_as != "bfloat16"
            if not is_same and count >= max(ours.shape[1] // 2, 1):
                name = (
                    written_as
                    if written_as == "bfloat16"
                    else f"{'big-endian ' * (dtype.byteorder == '>')}{dtype.name}"
                )
                read = _viewer(native, read_as, dtype, count, written_as == "bfloat16")
                yield f"it holds {name}, and was read as {read_as}", read, dtype.kind == "f" or name == "bfloat16"


def _viewer(native: Array, read_as: str, dtype: np.dtype[np.generic], count: int, is_bfloat: bool) -> Reading:
    def read(rows: Array) -> Array:
        raw = np.ascontiguousarray(native[rows].astype(read_as)).view(np.uint8)[:, : count * dtype.itemsize]
        values = np.ascontiguousarray(raw).view(dtype)
        return (values.astype(np.uint32) << 16).view(np.float32) if is_bfloat else values.astype(np.float32)

    return read


def _unwrapped(observed: Array, sample: Sample, name: str) -> Iterator[tuple[str, Reading, bool]]:
    """int8 and uint8 mistaken for one another and then dequantized: the 256 levels are rotated."""
    ours, theirs = flat(sample.predicted[name]), flat(observed[sample.rows])
    step, low = grid_step(theirs), float(observed.min())
    if not step or ours.shape != theirs.shape or not 128 < np.rint(np.ptp(theirs) / step) < 256:
        return
    levels = np.rint((theirs - low) / step).astype(int).ravel() % 256
    counts, sums = np.bincount(levels, minlength=256), np.bincount(levels, (ours - ours.mean()).ravel(), 256)
    turned = (np.arange(256) - np.arange(256)[:, None]) % 256  # a row for each level that may be the lowest
    spreads = np.sqrt(turned**2 @ counts - (turned @ counts) ** 2 / counts.sum())
    cut = int(np.nanargmax(np.nan_to_num(turned @ sums / spreads)))
    if 0 < counts[:cut].sum() < counts.sum():
        how = "int8 and uint8 were taken for one another"
        yield how, lambda rows: (np.rint((flat(observed[rows]) - low) / step) - cut) % 256, False


def _likeness(ours: Array, values: Array) -> float:
    ours = ours[:, : values.shape[1]]
    known = np.isfinite(values) & np.isfinite(ours) & (np.abs(values) < 2**32)
    if known.mean() < _ALIKE or known.sum() < 2:
        return 0.0
    return float(np.nan_to_num(np.corrcoef(ours[known], values[known])[0, 1]))
