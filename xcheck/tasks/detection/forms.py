"""Recognizes how a detector's outputs hold its boxes, and reads them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from xcheck.numerics.boxes import overlaps
from xcheck.records.criteria import Criteria
from xcheck.records.errors import InputError, some
from xcheck.records.tensors import Array, Tensors, TensorSpec, fits
from xcheck.tasks.detection.matching import Boxes
from xcheck.tasks.judge import Frames, position_blocks
from xcheck.tasks.pairing import without_leading_ones

# By role: `rows`, or `boxes`, `classes` and `scores`; and with either, perhaps `count`.
Form = dict[str, TensorSpec]

_NAME_HINTS = {"scores": "score|conf|prob", "classes": "class|label", "count": "num|count|PostProcess:3"}
_TENSORRT_BOXES = "det_boxes"  # as the exporters that add EfficientNMS name them
_SWAPPED = [1, 0, 3, 2]
_SWAP_FRAMES, _SWAP_BOXES = 200, 5


class UnknownFormError(InputError):
    """The outputs hold no boxes that can be read without guessing."""


def recognize(side: Frames, specs: Sequence[TensorSpec]) -> Form:
    rows = [spec for spec in specs if _holds_rows(spec)]
    tables = sorted((spec for spec in specs if spec.shape[-1:] == (4,)), key=lambda spec: -len(spec.shape))
    if tables and len(specs) in (3, 4) and (form := _separate(side, tables[0], specs)):
        return form
    if len(rows) == 1:
        counts = [spec for spec in specs if _is_scalar(spec) and _is_named(spec, "count")]
        return {"rows": rows[0]} | ({"count": counts[0]} if len(counts) == 1 else {})
    raise UnknownFormError(
        f"{side.experiment.label} holds no boxes that xcheck can read: its outputs are "
        f"{some(f'{spec.name} ({spec})' for spec in specs)}. Detection takes N x 6 rows, or boxes, classes, scores and "
        "a count. Record a raw head with --postprocess yolo or file.py:function, or choose with --outputs."
    )


def has_a_form(specs: Sequence[TensorSpec]) -> bool:
    """By the shapes alone."""
    return any(_holds_rows(spec) or (spec.shape[-1:] == (4,) and len(specs) in (3, 4)) for spec in specs)


def forms_of(a: Frames, b: Frames, criteria: Criteria) -> tuple[Form, Form]:
    ours = recognize(a, [spec for spec in a.experiment.outputs if spec.name in (criteria.outputs or [spec.name])])
    theirs = b.experiment.outputs
    return ours, counterpart(ours, theirs, dict(criteria.pair)) or recognize(b, theirs)


def counterpart(form: Form, specs: Sequence[TensorSpec], renamed: Mapping[str, str]) -> Form | None:
    """The same form on the other side, if that has outputs of the same names and kinds of shape."""
    by_name = {spec.name: spec for spec in specs}
    found = {
        role: by_name[name] for role, spec in form.items() if (name := renamed.get(spec.name, spec.name)) in by_name
    }
    if len(found) < len(form) or any(_is_scalar(found[role]) != _is_scalar(form[role]) for role in form):
        return None
    fits = _holds_rows(found["rows"]) if "rows" in form else found["boxes"].shape[-1:] == (4,)
    return found if fits else None


def are_final_boxes(shapes: Sequence[Sequence[int]], raw: Sequence[Sequence[int | None]]) -> bool:
    """Whether outputs of these shapes are one of the forms, and unlike the `raw` ones from which boxes are made."""
    if any(fits(_squeezed(shape), _long_axes(other)) for shape in shapes for other in raw if _long_axes(other)):
        return False
    tables = [shape for shape in shapes if _squeezed(shape)]
    if len(tables) == 1 and tuple(tables[0][-1:]) in ((6,), (0,)) and len(_squeezed(tables[0])) <= 2:
        is_transposed_head = any(fits(_squeezed(tables[0])[::-1], _long_axes(other)) for other in raw)
        return not is_transposed_head
    return len(shapes) in (3, 4) and any(
        tuple(boxes[-1:]) == (4,) and sum(_squeezed(shape) == _squeezed(boxes[:-1]) for shape in shapes) >= 2
        for boxes in shapes
    )


def box_order(side: Frames, form: Form) -> str:
    """As declared; else y first for TensorFlow's form, which has a count, and x first for the others."""
    is_tensorflows = "boxes" in form and "count" in form and form["boxes"].name != _TENSORRT_BOXES
    return side.experiment.box_order or ("yxyx" if is_tensorflows else "xyxy")


@dataclass(frozen=True)
class BoxReader:
    side: Frames
    form: Form

    @property
    def scores(self) -> TensorSpec:
        return self.form.get("rows") or self.form["scores"]

    @property
    def name(self) -> str:
        return (self.form.get("rows") or self.form["boxes"]).name

    def read(self, positions: Array) -> Iterator[Boxes | None]:
        """None for a frame whose outputs, or whose count, do not fit one another."""
        for table in _tables(self.side, self.form, positions):
            yield None if table is None else self._boxes(table)

    @property
    def outputs(self) -> list[str]:
        return [spec.name for spec in self.form.values()]

    def rows(self, outputs: Tensors) -> Array:
        table = _x_first(self.side, self.form, outputs)
        boxes = self._boxes(np.full((1, 6), np.nan) if table is None else table)
        return np.column_stack([boxes.corners, boxes.scores, boxes.classes])

    @np.errstate(invalid="ignore")
    def _boxes(self, table: Array) -> Boxes:
        capacity = self.scores.shape[-2:-1] if "rows" in self.form else self.scores.shape[-1:]
        # A row is padding if it has no score and no area.
        rows = np.flatnonzero(~((table[:, 4] <= 0) & (table[:, 0] == table[:, 2]) & (table[:, 1] == table[:, 3])))
        rows = rows[np.argsort(-table[rows, 4], kind="stable")]
        table = table[rows]
        step = (self.form.get("rows") or self.form["classes"]).scale or 0
        whole = np.rint(table[:, 5])
        classes = np.where(np.abs(table[:, 5] - whole) <= max(step, 1e-3), whole, table[:, 5])
        is_full = capacity == (len(table),)
        return Boxes(table[:, :4], table[:, 4], classes - self.side.experiment.class_offset, is_full, rows)


class SwapCheck:
    """Whether the best boxes of the first frames would meet if one side's x and y changed places."""

    def __init__(self) -> None:
        self._frames = self._boxes = self._as_read = self._swapped = 0

    def add(self, a: Boxes, b: Boxes) -> None:
        if self._frames >= _SWAP_FRAMES or not len(a) or not len(b):
            return
        ours, theirs = a.corners[:_SWAP_BOXES], b.corners[: 4 * _SWAP_BOXES]
        self._frames += 1
        self._boxes += len(ours)
        self._as_read += int((overlaps(ours, theirs).max(axis=1) > 0.7).sum())
        self._swapped += int((overlaps(ours, theirs[:, _SWAPPED]).max(axis=1) > 0.7).sum())

    def notes(self, reference: BoxReader, port: BoxReader) -> Iterator[str]:
        if self._swapped <= max(1.5 * self._as_read, self._boxes / 2):
            return
        a, b = (reader.side.experiment.label for reader in (reference, port))
        for_a, for_b = (box_order(reader.side, reader.form)[::-1] for reader in (reference, port))
        yield (
            f"The boxes of {b} meet those of {a} once x and y are swapped. If that is only how they are listed, "
            f"record {b} with --box-order {for_b}, or {a} with --box-order {for_a}."
        )


def _tables(side: Frames, form: Form, positions: Array) -> Iterator[Array | None]:
    """Each frame as rows of x1, y1, x2, y2, score and class."""
    stacks = {role: side.output(spec.name, positions) for role, spec in form.items()}
    for row in range(len(positions)):
        yield _x_first(side, form, {spec.name: stacks[role][row] for role, spec in form.items()})


def _x_first(side: Frames, form: Form, outputs: Tensors) -> Array | None:
    table = _table({role: spec.dequantize(outputs[spec.name]).ravel() for role, spec in form.items()}, form)
    return table[:, [*_SWAPPED, 4, 5]] if table is not None and box_order(side, form) == "yxyx" else table


def _table(parts: dict[str, Array], form: Form) -> Array | None:
    if "rows" in parts:
        if len(parts["rows"]) % 6:
            return None
        table = parts["rows"].reshape(-1, 6)
    elif len(parts["boxes"]) == 4 * len(parts["scores"]) == 4 * len(parts["classes"]):
        table = np.column_stack([parts["boxes"].reshape(-1, 4), parts["scores"], parts["classes"]])
    else:
        return None
    if "count" not in parts:
        return table
    (count,) = parts["count"]
    if not np.isfinite(count):
        return np.full((1, 6), np.nan)
    is_possible = abs(count - round(count)) <= (form["count"].scale or 0) and 0 <= round(count) <= len(table)
    return table[: round(count)] if is_possible else None


def _separate(side: Frames, boxes: TensorSpec, specs: Sequence[TensorSpec]) -> Form | None:
    rest, form = [spec for spec in specs if spec is not boxes], {"boxes": boxes}
    if len(rest) == 3:
        scalars = [spec for spec in rest if _is_scalar(spec)]
        counts = scalars if len(scalars) == 1 else [spec for spec in scalars if _is_named(spec, "count")]
        if len(counts) != 1:
            return None
        form["count"] = counts[0]
        rest.remove(counts[0])
    if any(_long_axes(spec.shape) != _long_axes(boxes.shape[:-1]) for spec in rest):
        return None
    form |= {"scores": rest[0], "classes": rest[1]}
    return form if _first_holds_scores(side, form) else form | {"scores": rest[1], "classes": rest[0]}


def _first_holds_scores(side: Frames, form: Form) -> bool:
    """Scores have fractions, and classes go above 1. Names decide only where the values do not."""
    first, second = form["scores"], form["classes"]
    steps, are_equal = np.array([first.scale or 0, second.scale or 0]), True
    for positions in position_blocks(side):
        tables = [table[:, 4:] for table in _tables(side, form, positions) if table is not None]
        values = np.concatenate([np.zeros((0, 2)), *tables])
        values = values[np.isfinite(values).all(axis=1)]
        has_fractions = (np.abs(values - np.rint(values)) > steps + 1e-3).any(axis=0)
        for like_scores in (has_fractions, (values < 1.5).all(axis=0)):
            if like_scores[0] != like_scores[1]:
                return bool(like_scores[0])
        are_equal &= bool((values[:, 0] == values[:, 1]).all())
    votes = [_is_named(x, "scores") or _is_named(y, "classes") for x, y in ((first, second), (second, first))]
    if votes[0] == votes[1] and not are_equal:
        raise UnknownFormError(
            f"Neither values nor names tell which of {first.name} and {second.name} holds the scores of "
            f"{side.experiment.label}, and which the classes. Record it with a --postprocess that gives N x 6 rows."
        )
    return votes[0] or not votes[1]


def _holds_rows(spec: TensorSpec) -> bool:
    """An empty frame may have been stored without its axis of 6, which leaves that axis free or of length 0."""
    return spec.shape[-1:] in ((6,), (None,), (0,)) and len(_long_axes(spec.shape[:-1])) <= 1


def _long_axes(shape: Sequence[int | None]) -> list[int | None]:
    return [size for size in shape if size != 1]


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _is_scalar(spec: TensorSpec) -> bool:
    return not _long_axes(spec.shape)


def _is_named(spec: TensorSpec, role: str) -> bool:
    return bool(re.search(_NAME_HINTS[role], spec.name, re.IGNORECASE))


def may_hold_boxes(specs: Sequence[TensorSpec]) -> bool:
    """Rows of 6, or corners beside classes, scores and perhaps a count."""
    width = {1: 6, 3: 4, 4: 4}.get(len(specs), 0)
    return any(without_leading_ones(spec.shape)[1:] == (width,) for spec in specs)
