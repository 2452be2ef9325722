"""Causes that act after the model."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations, product
from types import EllipsisType
from typing import Any

import numpy as np

from xcheck.features.explain.case import Case
from xcheck.features.explain.cause import (
    Cause,
    Observation,
    Sample,
    called,
    differing,
    listed,
    predicting,
    repairing,
)
from xcheck.features.explain.causes import boxes
from xcheck.features.explain.outputs import TABLE
from xcheck.features.explain.result import Finding
from xcheck.features.explain.rules import LIMITS
from xcheck.features.explain.theory import Input, Site, Step, Theory
from xcheck.numerics.values import affine_fits, are_probabilities, flat, sigmoid, softmax
from xcheck.records.tensors import Array, Tensors

_MOST_LEFT_OVER = 2
_WIDEST_ROW = 7  # a box, its score, its class and its image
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
            if hits[offset] >= max(LIMITS.fewest_to_clear, total / 2, LIMITS.outlier_ratio * hits[0]) and offset:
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
        if case.form.content in ("boxes", "map"):
            yield from self._renumbered(case, sample)
            return
        for name, values, _ in differing(sample):
            for axis, offset in product((1, -1) if values.ndim == 4 else (), (1, -1, 2)):
                if 2 < values.shape[axis] == min(values.shape[1:]):
                    yield self._ids(name, offset, partial(np.roll, shift=offset, axis=axis))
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

    def _renumbered(self, case: Case, sample: Sample) -> Iterator[Step]:
        for (name, ours, theirs), offset in product(differing(sample), (1, -1, 2, -2)):
            if case.form.content == "boxes":
                yield self._ids(name, offset, boxes.on_columns([5], partial(np.add, offset)))
                continue
            yield self._ids(name, offset, partial(np.add, offset))
            if (count := 1 + max(float(ours.max()), float(theirs.max()))) > 2:  # the scores were rotated
                yield self._ids(name, offset, partial(_rotated, offset=offset, count=count), classes=count)

    def _ids(self, name: str, offset: int, change: Callable[[Array], Array], **more: float) -> Step:
        return self.step(
            Site.OUTPUT_MEMORY,
            _numbers(offset),
            f"with its classes moved by {offset:+d}",
            f"{_correction(offset).capitalize()} Label files differ in whether they count a background class.",
            parameters={"offset": offset, **more},
            target=name,
            predict=predicting(name, change),
        )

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


def _rotated(ids: Array, offset: int, count: float) -> Array:
    return np.asarray((ids + offset) % count)


def _numbers(offset: int) -> str:
    return f"numbers its classes {abs(offset)} {'higher' if offset > 0 else 'lower'} than the reference"


def _correction(offset: int) -> str:
    return f"{'subtract' if offset > 0 else 'add'} {abs(offset)} where the port's index becomes a label."


def _is_one_class(scores: Array) -> bool:
    return bool(np.bincount(scores.argmax(axis=1)).max() > len(scores) * LIMITS.dominant_share)


def _class_ids(case: Case) -> Iterator[tuple[str, tuple[EllipsisType | int, ...]]]:
    """Each output, or column of rows, in which both sides hold only whole numbers that could be classes."""
    for name, ours in case.reference.items() if case.form.content == "values" else ():
        theirs = case.observed[name]
        columns = range(ours.shape[-1]) if ours.ndim == 3 and ours.shape[-1] <= _WIDEST_ROW else ()
        for where in ((...,), *((..., column) for column in columns)) if ours.shape == theirs.shape else ():
            both = np.stack([ours[where], theirs[where]])
            if ours[where][0].size > 1 and both.min() >= -1 and np.array_equal(both, np.rint(both)):
                yield name, where


class OutputOrder(Cause):
    """Outputs, or inputs, that come in another order."""

    id = "output-order"

    def on_outputs(self, case: Case, sample: Sample) -> Iterator[Step]:
        if case.form.content == "boxes":
            yield self.step(
                Site.OUTPUT_MEMORY,
                "gives its scores and its classes in each other's place",
                "with the two swapped",
                _BY_NAME.format("outputs"),
                repair=repairing(TABLE, lambda rows: rows[..., [0, 1, 2, 3, 5, 4]]),
            )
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
    share = np.linalg.norm(flat(ours) - flat(theirs)) / (np.linalg.norm(ours) + np.linalg.norm(theirs))
    return float(np.nan_to_num(share, nan=1.0))


class OutputScale(Cause):
    """An output that is an affine function of the reference's: not dequantized, or with the wrong numbers."""

    id = "output-scale"

    def on_outputs(self, case: Case, sample: Sample) -> Iterator[Step]:
        for columns, gain in boxes.gains(sample) if case.form.content == "boxes" else ():
            part, step = "scores" if 4 in columns else "corners", self._scaled(TABLE, "", 1, 0)
            yield dataclasses.replace(
                step,
                what=f"gives the {part} of its boxes as {listed(gain)} times the reference's",
                fix=f"Divide the port's {part} by {listed(gain)}. Corners may be in pixels, or shares of the picture.",
                parameters={"gain": np.unique(gain).squeeze().tolist(), "offset": 0.0, "of": part},
                repair=repairing(TABLE, boxes.on_columns(columns, partial(np.multiply, 1 / gain))),
            )
        for name, ours, theirs in differing(sample) if case.form.holds_magnitudes else ():
            if case.form.port_is_list or case.form.reference_is_list:  # only the best score is surely on both lists
                ours, theirs = ours.max(axis=1, keepdims=True), theirs.max(axis=1, keepdims=True)
            for fit in affine_fits(ours, theirs):
                yield self._scaled(name, called(name, sample), *fit)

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
        if case.form.content == "boxes":
            what, fix = "applies sigmoid to its scores a second time", "Remove the second sigmoid."
            again = predicting(TABLE, boxes.on_columns([4], sigmoid))
            yield self._step(TABLE, what, "with sigmoid applied", fix, predict=again)
        for name, ours, theirs in differing(sample) if case.form.content == "values" else ():
            for axis in range(1, ours.ndim) if ours.ndim > 2 else ():
                if _sums_to_one(theirs, axis) and not _sums_to_one(ours, axis):
                    yield self._over_axis(name, called(name, sample), axis, ours)
        for name, ours in sample.predicted.items() if case.form.holds_magnitudes else ():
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
                    trial, repair = f"with {kind} applied to the port", repairing(name, undo)
                    yield self._step(name, what, trial, fix, parameters={"missing": kind}, repair=repair)
            if not has_own and not has_theirs and np.nanmax(sample.observed[name]) <= 0:
                what = f"gives log-probabilities in {called(name, sample)}, where the reference gives logits"
                change = predicting(name, lambda values: np.log(softmax(values)))
                yield self._step(name, what, "with log-softmax applied", "Remove the log-softmax.", predict=change)

    def obstacle(self, case: Case) -> str | None:
        return "a record holds no scores" if case.form.ranks else None

    def _over_axis(self, name: str, output: str, axis: int, ours: Array) -> Step:
        own = next((other for other in range(1, ours.ndim) if _sums_to_one(ours, other)), None)

        def predict(predicted: Tensors, observed: Tensors) -> Tensors:
            logits = predicted[name]
            if own is not None:  # what the reference's softmax took off each row is read from the port
                logits, theirs = (
                    np.log(np.maximum(x, np.finfo("f").tiny)) for x in (logits, observed[name].reshape(logits.shape))
                )
                logits = logits + np.median(theirs - logits, axis=own, keepdims=True)
            return predicted | {name: np.moveaxis(softmax(np.moveaxis(logits, axis, -1)), -1, axis)}

        theirs = "gives logits" if own is None else f"takes it over axis {own - 1}"
        what = f"takes a softmax over axis {axis - 1} of {output}, where the reference {theirs}"
        fix = "Check the axis of the port's softmax: a change of layout moves it, and ONNX changed its default."
        return self._step(
            name, what, "with softmax over that axis", fix, parameters={"axis": axis - 1}, predict=predict
        )

    def _step(self, name: str, what: str, trial: str, fix: str, **change: Any) -> Step:
        return self.step(Site.OUTPUT_VALUES, what, trial, fix, target=name, **change)


def _sums_to_one(values: Array, axis: int) -> bool:
    return are_probabilities(values) and abs(float(np.median(values.sum(axis=axis))) - 1) < LIMITS.least_share


def _softmax_of_list(logits: Array) -> Array:
    """The filling of a list is only a bound, so it stays out of the sum."""
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    last = powers.min(axis=-1, keepdims=True)
    return np.asarray(powers / (np.where(powers > last, powers, 0).sum(axis=-1, keepdims=True) + last))
