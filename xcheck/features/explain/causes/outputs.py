"""Causes that act after the model."""

from collections.abc import Callable, Iterator
from itertools import combinations
from types import EllipsisType
from typing import Any

import numpy as np

from xcheck.features.explain.case import Case
from xcheck.features.explain.cause import Cause, Observation, Sample, called, differing, predicting, repairing
from xcheck.features.explain.result import Finding
from xcheck.features.explain.theory import Input, Site, Step, Theory
from xcheck.numerics.values import affine_fits, are_probabilities, flat, grid_step, sigmoid, softmax
from xcheck.records.tensors import Array, Tensors

_ONE_CLASS_SHARE = 0.8
_MOST_LEFT_OVER = 2
_FEWEST_IDS = 12
_WIDEST_ROW = 7  # a box, its score, its class and its image
_READ_AS = ("int8", "uint8", "int16", "uint16", "float16", "int32", "uint32", "float32")
_WRITTEN_AS = ("<f4", ">f4", "<f2", ">f2", "<f8", ">f8", "bfloat16", "int8", "uint8", "<i2", ">i2", "<i4", ">i4")
_LEAST_FLOAT_BITS = 2**10  # a normal float16, read as an integer
Reading = Callable[[Array], Array]  # the port's values at some rows, read anew
_BY_NAME = "Bind the port's {} by name, not by position: converters reorder them."


class ClassOffset(Cause):
    """Class indices that are off by a constant, as between 1000 and 1001 classes."""

    id = "class-offset"

    def observe(self, case: Case, lead: Theory) -> Observation | None:
        """Class ids among other outputs, as a detector gives. As magnitudes, they would hardly show an offset."""
        for name, where in _class_ids(case):
            ours, theirs = case.reference[name][case.rows][where], case.observed[name][case.rows][where]
            moves = np.where((ours == 0) & (theirs == 0), np.nan, theirs - ours)  # zeros on both sides are padding
            hits = {move: int(np.sum(moves == move)) for move in (0, 1, -1, 2, -2)}
            offset, total = max(hits, key=hits.__getitem__), int(np.sum(~np.isnan(moves)))
            if hits[offset] >= max(_FEWEST_IDS, total / 2, 5 * hits[0]) and offset:
                mended = case.observed[name].copy()
                mended[where] -= offset * ((case.reference[name][where] != 0) | (mended[where] != 0))
                finding = Finding(
                    self.id,
                    True,
                    f"{_numbers(offset)} in {name}",
                    f"{hits[offset]:,} of its {total:,} class ids are the reference's {offset:+d}; {hits[0]:,} agree.",
                    f"{_correction(offset).capitalize()} Label files differ in whether they count a background class.",
                    {"tensor": name, "offset": offset},
                    len(case.rows),
                )
                return Observation(finding, case.narrowed(case.rows, {**case.observed, name: mended}))
        return None

    def on_outputs(self, case: Case, sample: Sample) -> Iterator[Step]:
        for name, values in sample.predicted.items():
            ours, theirs = flat(values), flat(sample.observed[name])
            extra = theirs.shape[1] - ours.shape[1]
            if values.ndim != 2 or ours.shape[1] < 2 or abs(extra) > max(1, ours.shape[1] // 3):
                continue
            if not extra and _is_one_class(theirs) and not _is_one_class(flat(case.reference[name])[sample.rows]):
                continue  # a port that has collapsed to one answer is some offset away from any other that has
            moves, counts = np.unique(theirs.argmax(axis=1) - ours.argmax(axis=1), return_counts=True)
            for offset in dict.fromkeys((int(moves[counts.argmax()]), extra, 1, -1, 0)):
                if (offset or extra) and abs(offset) <= max(ours.shape[1] // 2, extra) and ours.shape[1] + extra > 2:
                    yield self._moved(name, offset, ours.shape[1], theirs.shape[1], bool(case.form.ranks))

    def _moved(self, name: str, offset: int, own_width: int, width: int, is_ranks: bool) -> Step:
        def predict(predicted: Tensors, observed: Tensors) -> Tensors:
            ours, moved = flat(predicted[name]), flat(observed[name]).copy()  # nothing predicts the classes left over
            if (ours.shape[1], moved.shape[1]) != (own_width, width):
                return predicted
            if is_ranks:
                padded = np.pad(ours, ((0, 0), (0, max(width - own_width, 0))), "minimum")
                return {**predicted, name: np.roll(padded, offset, axis=1)[:, :width]}
            if width == own_width and abs(offset) > _MOST_LEFT_OVER:  # copying so many would bring any port closer
                return {**predicted, name: np.roll(ours, offset, axis=1)}
            first, last = max(offset, 0), min(width, own_width + offset)
            moved[:, first:last] = ours[:, first - offset : last - offset]
            return {**predicted, name: moved}

        widths = f" ({width:,} classes against {own_width:,})" * (width != own_width)
        side = "port" if offset > 0 else "reference"
        fix = (
            f"If the {side}'s first output is a background class, record it with --class-offset {abs(offset)}. "
            f"Otherwise {_correction(offset)}"
        )
        return self.step(
            Site.OUTPUT_MEMORY,
            f"{_numbers(offset)}{widths}" if offset else f"has another number of classes at the end{widths}",
            f"with its classes moved by {offset:+d}",
            fix if offset else "Drop the last classes of the longer output, with --postprocess.",
            parameters={"offset": offset},
            target=name,
            predict=predict,
        )


def _numbers(offset: int) -> str:
    return f"numbers its classes {abs(offset)} {'higher' if offset > 0 else 'lower'} than the reference"


def _correction(offset: int) -> str:
    return f"{'subtract' if offset > 0 else 'add'} {abs(offset)} where the port's index becomes a label."


def _is_one_class(scores: Array) -> bool:
    return bool(np.bincount(scores.argmax(axis=1)).max() > _ONE_CLASS_SHARE * len(scores))


def _class_ids(case: Case) -> Iterator[tuple[str, tuple[EllipsisType | int, ...]]]:
    """Each output, or column of rows, in which both sides hold only whole numbers that could be classes."""
    for name, ours in case.reference.items() if not case.form.is_classifier else ():
        theirs = case.observed[name]
        columns = range(ours.shape[-1]) if ours.ndim == 3 and ours.shape[-1] <= _WIDEST_ROW else ()
        for where in ((...,), *((..., column) for column in columns)) if ours.shape == theirs.shape else ():
            both = np.stack([ours[where], theirs[where]])
            if ours[where][0].size > 1 and both.min() >= -1 and np.array_equal(both, np.rint(both)):
                yield name, where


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


class OutputOrder(Cause):
    """Outputs, or inputs, that come in another order."""

    id = "output-order"

    def on_outputs(self, case: Case, sample: Sample) -> Iterator[Step]:
        distances = sorted(
            (_distance(ours, theirs), own != other, own, other)
            for own, ours in sample.predicted.items()
            for other, theirs in sample.observed.items()
            if ours.size == theirs.size
        )
        found: dict[str, str] = {}
        for *_, own, other in distances:
            if own not in found and other not in found.values():
                found[own] = other
        moved = {own: other for own, other in found.items() if own != other}
        if moved and len(found) == len(sample.predicted):
            places = ", ".join(f"{own} in the place of {other}" for own, other in moved.items())
            yield self.step(
                Site.OUTPUT_MEMORY,
                f"gives its outputs in another order: {places}",
                "with the outputs matched crosswise",
                _BY_NAME.format("outputs"),
                parameters={"outputs": moved},
                repair=lambda observed, rows: {own: observed[found[own]] for own in observed},
            )

    def on_input(self, case: Case, tensor: Input) -> Iterator[Step]:
        for first, second in combinations(case.inputs, 2):
            if first is tensor and np.prod(first.shape) == np.prod(second.shape):
                yield self._swapped(first, second)

    def obstacle(self, case: Case) -> str | None:
        return None if max(len(case.reference), len(case.inputs)) > 1 else "it does not apply to these inputs"

    def _swapped(self, first: Input, second: Input) -> Step:
        one, other = first.name, second.name
        return self.step(
            Site.MEMORY,
            f"is fed its inputs {one} and {other} in each other's place",
            "with those inputs swapped",
            _BY_NAME.format("inputs"),
            parameters={"inputs": [one, other]},
            target=f"{one},{other}",
            feed=lambda x: {**x, one: x[other].reshape(x[one].shape), other: x[one].reshape(x[other].shape)},
        )


def _distance(ours: Array, theirs: Array) -> float:
    share = np.linalg.norm(flat(ours) - flat(theirs)) / (np.linalg.norm(ours) + np.linalg.norm(theirs) + 1e-30)
    return float(np.nan_to_num(share, nan=1.0))


class OutputScale(Cause):
    """An output that is an affine function of the reference's: not dequantized, or with the wrong numbers."""

    id = "output-scale"

    def on_outputs(self, case: Case, sample: Sample) -> Iterator[Step]:
        for name, ours, theirs in differing(sample) if not case.form.ranks else ():
            if case.form.port_is_list or case.form.reference_is_list:  # only the best score is surely on both lists
                ours, theirs = ours.max(axis=1, keepdims=True), theirs.max(axis=1, keepdims=True)
            for gain, offset in affine_fits(ours, theirs):
                yield self._scaled(name, called(name, sample), gain, offset)

    def obstacle(self, case: Case) -> str | None:
        return "a record holds no scores" if case.form.ranks else None

    def _scaled(self, name: str, output: str, gain: float, offset: float) -> Step:
        shown = round(offset / gain, 4) * gain + 0.0
        return self.step(
            Site.OUTPUT_RANGE,
            f"gives {output} as {gain:.4g} times the reference's{f', plus {shown:.4g}' * bool(shown)}",
            "with that scale undone",
            f"Dequantize {name} with its own scale and zero point: real = (value - zero_point) * scale. Here that "
            f"takes a scale of about {1 / gain:.6g} and a zero point of about {shown:.4g}; for integer outputs, "
            "`xcheck import` takes them as -o scale=S -o zero-point=Z.",
            parameters={"gain": gain, "offset": offset},
            target=name,
            is_fitted=True,
            repair=repairing(name, lambda values: (values - offset) / gain),
        )


class Softmax(Cause):
    """A softmax, or a sigmoid, applied twice or not at all."""

    id = "softmax"

    def on_outputs(self, case: Case, sample: Sample) -> Iterator[Step]:
        for name, ours in sample.predicted.items() if not case.form.ranks else ():
            has_own, has_theirs = are_probabilities(ours), are_probabilities(sample.observed[name])
            for kind, function in (("softmax", softmax), ("sigmoid", sigmoid)):
                if has_theirs:
                    what = f"applies {kind} to {called(name, sample)}" + (
                        " a second time" if has_own else ", where the reference gives logits"
                    )
                    fix = f"Remove the {'second' if has_own else 'final'} {kind} from the port's model or its code."
                    yield self._step(name, what, f"with {kind} applied", fix, predict=predicting(name, function))
                elif has_own:
                    undo = _softmax_of_list if case.form.port_is_list and kind == "softmax" else function
                    what = f"gives logits in {called(name, sample)}, without the reference's {kind}"
                    fix = f"Apply {kind} to the port's output, or record it with --scores logits."
                    yield self._step(name, what, f"with {kind} applied to the port", fix, repair=repairing(name, undo))
            if not has_own and not has_theirs and np.nanmax(sample.observed[name]) <= 0:
                what = f"gives log-probabilities in {called(name, sample)}, where the reference gives logits"
                change = predicting(name, lambda values: np.log(softmax(values)))
                yield self._step(name, what, "with log-softmax applied", "Remove the log-softmax.", predict=change)

    def obstacle(self, case: Case) -> str | None:
        return "a record holds no scores" if case.form.ranks else None

    def _step(self, name: str, what: str, trial: str, fix: str, **change: Any) -> Step:
        return self.step(Site.OUTPUT_VALUES, what, trial, fix, target=name, **change)


def _softmax_of_list(logits: Array) -> Array:
    """The filling of a list is only a bound, so it stays out of the sum."""
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    last = powers.min(axis=-1, keepdims=True)
    return np.asarray(powers / (np.where(powers > last, powers, 0).sum(axis=-1, keepdims=True) + last))
