"""What `layers` finds. An error is a root mean square, as a share of the reference tensor's own."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal

from xcheck.features.layers.limits import BLAMED_COST
from xcheck.records.plain import to_plain
from xcheck.records.result import Result

LayerCause = Literal["layer", "rounding-mode", "coarse-quantization", "clipping"]


def blamed_count(costs: Sequence[float]) -> int:
    """How many of these, which descend, are nearly all. Independent errors add up as squares."""
    squares = list(itertools.accumulate(min(cost, 1.0) ** 2 for cost in costs))
    return bisect.bisect_left(squares, BLAMED_COST * squares[-1]) + 1 if squares else 0


@dataclass(frozen=True)
class Layer:
    """A tensor of A, its partner in B, and the ops that lead to them from earlier pairs."""

    a: str
    b: str
    op_type: str | None
    status: str  # ok, bad, or unchecked where its inputs are not finite
    error: float  # between the two tensors
    inherited: float  # what B's inputs alone do to the reference's op
    added: float | None  # between B's tensor and the reference's op on B's inputs; None if that could not be run
    excess: float  # the error as a multiple of the most that precision explains; above 1 is bad
    cost: float | None = None  # what the added error alone does to the outputs; None unless the port is sound
    rank: int | None = None  # 1 for the highest cost, or without costs for the most added
    reason: str = ""
    precision: str = ""
    shape: tuple[int, ...] = ()
    paired_by: str = ""  # structure, name, value or position
    layout: str = "same"
    ops_a: tuple[str, ...] = ()
    ops_b: tuple[str, ...] = ()
    node: str = ""  # its main op, as `build --exclude` takes it
    weights: str = ""  # how B holds them, where that is known: "float16", "int8 per tensor" and so on
    signed_error: float | None = None  # the mean of the added error, in steps; None for float32


@dataclass(frozen=True)
class BadLayer:
    """`a` and `b` are the outputs of the op at fault, and `op_type` is B's word for it where B has a graph."""

    a: str
    b: str
    op_type: str | None
    reason: str
    op_name: str | None = None
    op_type_a: str | None = None
    op_type_b: str | None = None
    layer: int = 0  # its place in `layers`
    exact: bool = True  # False where the fault may be in another op of that layer
    fused: bool = False  # it shows only while the tensors inside it are not exposed
    cause: LayerCause = "layer"
    fix: str = ""
    nodes: tuple[str, ...] = ()  # all that are at fault, as `build --exclude` takes them
    attributes: dict[str, list[Any]] = field(default_factory=dict)  # those that differ: A's value, then B's
    side: Literal["a", "b"] = "b"  # a where the reference's runtime is the one that is wrong


@dataclass(frozen=True)
class Unpaired:
    side: str  # a or b
    tensor: str
    op_type: str | None
    checked: bool  # its op lies between pairs, so a later layer covers it


@dataclass(frozen=True)
class InputDifference:
    a: str
    b: str | None  # None where B's dump lacks its input, and the difference was inferred
    error: float | None  # None where their sizes differ
    how: str | None  # such as "its channels reversed"


@dataclass(frozen=True)
class LayerReport(Result):
    """`verdict` is bad-layer, inputs-differ, sound or unknown."""

    view: ClassVar[str] = "xcheck.features.layers.view"

    verdict: str
    first_bad: BadLayer | None
    layers: tuple[Layer, ...]
    unpaired: tuple[Unpaired, ...] = ()
    input_differences: tuple[InputDifference, ...] = ()
    exposure_change: float | None = None  # of B's outputs when its tensors are exposed; None for a dump
    exposure_changed_outputs: bool | None = None  # by more than rounding
    notes: tuple[str, ...] = ()
    a: str = ""
    b: str = ""
    frames: tuple[str, ...] = ()
    extracted: str | None = None

    def noting(self, note: str) -> "LayerReport":
        return replace(self, notes=(*self.notes, note))

    def costliest(self) -> list[Layer]:
        """The layers that cost the most first."""
        return sorted((layer for layer in self.layers if layer.rank), key=lambda layer: layer.rank or 0)

    def dominant(self) -> list[Layer]:
        """The fewest layers that cost nearly all, the costliest first."""
        layers = [layer for layer in self.costliest() if layer.cost]
        return layers[: blamed_count([layer.cost or 0.0 for layer in layers])]

    def to_rows(self) -> list[dict[str, Any]]:
        rows = map(to_plain, self.layers)
        return [{key: " ".join(map(str, v)) if isinstance(v, list) else v for key, v in row.items()} for row in rows]
