from collections.abc import Callable, Iterator

import numpy as np

from xcheck.diagnosis.case import Case
from xcheck.diagnosis.cause import Cause, Sample
from xcheck.diagnosis.outputs import called
from xcheck.diagnosis.theory import Stage, Step
from xcheck.diagnosis.values import affine_fits, flat, grid_step
from xcheck.records.tensors import Array, Tensors

_READ_AS = ("int8", "uint8", "int16", "uint16", "float16", "int32", "uint32", "float32")
_WRITTEN_AS = ("<f4", ">f4", "<f2", ">f2", "<f8", ">f8", "bfloat16", "int8", "uint8", "<i2", ">i2", "<i4", ">i4")
_LEAST_FLOAT_BITS = 2**10  # a normal float16, read as an integer
Reading = Callable[[Array], Array]  # the port's values at some rows, read anew


class OutputDtype(Cause):
    """An output's bytes, read as another type or in another byte order."""

    id = "output-dtype"

    def on_outputs(self, case: Case, sample: Sample) -> Iterator[Step]:
        for name, native in case.port.native.items():
            ours, theirs = flat(sample.predicted[name]), flat(case.observed[name][sample.rows])
            if ours.shape[1] != flat(case.reference[name]).shape[1]:
                continue  # another step has accounted for the width
            may_be_bits = np.median(np.abs(theirs)) > _LEAST_FLOAT_BITS and not np.any(theirs % 1)
            if ours.shape == theirs.shape and _likeness(ours, theirs, least_known=0.3) > 0.9 and not may_be_bits:
                continue  # misread bytes look nothing like the values, except that a float's bits rise with it
            readings = [
                *_reinterpreted(flat(native), sample.rows, ours),
                *_unwrapped(case.observed[name], sample, name),
            ]
            scored = [(_likeness(ours, read(sample.rows)), how, read, is_real) for how, read, is_real in readings]
            for likeness, how, read, is_real in sorted(scored, key=lambda entry: -entry[0])[:3]:
                values = read(sample.rows)
                # A float's bits, read as an integer, rise with the float: that is no evidence.
                is_whole = values.shape == ours.shape and (is_real or np.ptp(values) < 256)
                fits = [(1.0, 0.0)] if is_real else affine_fits(ours[:, : values.shape[1]], values)
                for fit in fits if likeness > (0.4 if is_whole else 0.9) else ():
                    yield self._read(case, name, called(name, sample), how, read, fit)

    def obstacle(self, case: Case) -> str | None:
        return None if case.port.native else "the port's full outputs were not kept"

    def _read(self, case: Case, name: str, output: str, how: str, read: Reading, fit: tuple[float, float]) -> Step:
        def repair(observed: Tensors, rows: Array) -> Tensors:
            values = flat(case.reference[name][rows]).copy()  # a buffer that was read short leaves the rest unknown
            known = (read(rows) - fit[1]) / fit[0]
            values[:, : known.shape[1]] = known
            return {**observed, name: values.reshape(len(rows), *case.reference[name].shape[1:])}

        return self.step(
            Stage.OUTPUT_MEMORY,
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
    if not step or ours.shape != theirs.shape or not 128 < np.ptp(theirs) / step < 255.5:
        return
    levels = np.rint((theirs - low) / step).astype(int).ravel() % 256
    counts, sums = np.bincount(levels, minlength=256), np.bincount(levels, (ours - ours.mean()).ravel(), 256)
    turned = (np.arange(256) - np.arange(256)[:, None]) % 256  # a row for each level that may be the lowest
    spreads = np.sqrt(turned**2 @ counts - (turned @ counts) ** 2 / counts.sum())
    cut = int(np.nanargmax(np.nan_to_num(turned @ sums / spreads)))
    if 0 < counts[:cut].sum() < counts.sum():
        how = "int8 and uint8 were taken for one another"
        yield how, lambda rows: (np.rint((flat(observed[rows]) - low) / step) - cut) % 256, False


def _likeness(ours: Array, values: Array, least_known: float = 0.9) -> float:
    ours = ours[:, : values.shape[1]]
    known = np.isfinite(values) & np.isfinite(ours) & (np.abs(values) < 1e12)
    if known.mean() < least_known or known.sum() < 2:
        return 0.0
    return float(np.nan_to_num(np.corrcoef(ours[known], values[known])[0, 1]) * values.shape[1] ** 0.01)  # longer wins
