"""Finds each constant of a span of A among B's, and says whether rounding explains their difference."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from xcheck.features.layers.executor import Executor
from xcheck.features.layers.rounding import flushed
from xcheck.graphs import Graph, Op, Quantization
from xcheck.graphs.kinds import CONVERT, REARRANGING, WEIGHTED
from xcheck.numerics.errors import magnitude, relative_error
from xcheck.numerics.precision import FLOAT16, FLOAT32, float_epsilon
from xcheck.records.tensors import Array, Tensors

WEIGHTS, BIAS, CONSTANT = "weights", "bias", "constant"
_FOLDING_ERROR = 1e-5  # of float32 arithmetic in a converter
_SUBNORMAL_STEP = 2.0**-24  # of float16


@dataclass(frozen=True)
class Constant:
    op: Op
    name: str
    values: Array
    role: str
    grid: Quantization | None

    @property
    def is_quantized(self) -> bool:
        return self.grid is not None or self.values.dtype.kind != "f"

    def rounding(self) -> Array:
        """A whole step, since adaptive rounding may go either way."""
        if self.grid is None:
            epsilon = float_epsilon(self.values)
            return np.asarray(np.abs(self.values) * epsilon + _SUBNORMAL_STEP * (epsilon > FLOAT32))
        shape = self.values.shape
        is_per_slice = bool(shape) and shape[self.grid.axis % len(shape)] == self.grid.scale.size
        return np.broadcast_to(self.grid.steps(len(shape)) if is_per_slice else self.grid.scale.max(), shape)


@dataclass(frozen=True)
class Change:
    """A constant that differs by more than rounding. `values` are B's, arranged as A's."""

    a: Constant
    b: Constant
    values: Array
    gap: float


@dataclass
class Weights:
    rounded: Tensors = field(default_factory=dict)  # B's values for A's constants, where only rounding differs
    changes: list[Change] = field(default_factory=list)
    loose: list[Constant] = field(default_factory=list)  # A's, whose rounding in B is unknown
    spare: list[Constant] = field(default_factory=list)  # B's that match none of A's
    matches: list[tuple[Constant, Constant]] = field(default_factory=list)  # B's and A's, for those in `rounded`


def constants_of(executor: Executor, ops: Sequence[Op]) -> list[Constant]:
    found = []
    for op, name, values in executor.constants(ops):
        grid = _grid(executor.graph, name)
        is_raw_weight = op.kind in WEIGHTED and values.dtype.itemsize == 1 and values.ndim > 1
        is_scale = "Linear" in op.type or op.type == "QGemm"
        if is_raw_weight or (values.dtype.kind == "f" and values.size and (grid or not is_scale)):
            role = CONSTANT if op.kind not in WEIGHTED else WEIGHTS if values.ndim > 1 else BIAS
            found.append(Constant(op, name, values, role, grid))
    return found


def match_weights(own: Sequence[Constant], theirs: Sequence[Constant], leeway: Mapping[str, float]) -> Weights:
    """`leeway` is the relative difference, by role, that is usual throughout this pair of models."""
    weights, free = Weights(), [constant for constant in theirs if constant.values.dtype.kind == "f"]
    folds = not any(constant.op.kind == "batchnorm" for constant in theirs)
    for constant in own:
        gain = batchnorm_gain(constant, own) if folds else None
        is_folded = folds and (constant.op.kind == "batchnorm" or (constant.role == BIAS and gain is not None))
        values = constant.values if gain is None or is_folded else constant.values * gain
        options = [] if is_folded else [(other, axes) for other in free for axes in _arrangements(other, values)]
        if not options or constant.values.dtype.kind != "f":
            weights.loose.append(constant)
            continue
        other, axes = min(options, key=lambda o: _rough_gap(_arranged(o[0].values, o[1], values), values))
        free = [candidate for candidate in free if candidate is not other]
        twin = _arranged(other.values, axes, values)
        gap = relative_error(twin, values)
        unfolded = twin if gain is None else twin / gain
        if gap <= leeway.get(constant.role, 0) or _is_rounding(constant, other, axes, values, twin):
            weights.rounded[constant.name] = unfolded
            weights.matches.append((other, constant))
        else:
            weights.changes.append(Change(constant, other, unfolded, gap))
    weights.spare = [*free, *(constant for constant in theirs if constant.values.dtype.kind != "f")]
    return weights


def _is_rounding(a: Constant, b: Constant, axes: tuple[int, ...], values: Array, twin: Array) -> bool:
    allowed = _FOLDING_ERROR * (np.abs(values) + 0.1 * magnitude(values))
    if not (a.grid and b.grid and a.grid.same_as(b.grid)):
        allowed = allowed + np.maximum(a.rounding(), _arranged(b.rounding(), axes, values))
    exact = flushed(values) if b.grid is None and float_epsilon(twin) == FLOAT16 else values
    return bool(np.all((twin == exact) | (np.abs(twin - values) <= allowed)))


def _grid(graph: Graph, name: str) -> Quantization | None:
    while not graph.tensors[name].quantization and (op := graph.producers.get(name)):
        if op.kind not in (CONVERT, *REARRANGING):
            break
        name = op.inputs[0]
    return graph.tensors[name].quantization


def batchnorm_gain(constant: Constant, own: Sequence[Constant]) -> Array | None:
    """What a batch normalization right after the op multiplies this constant by, once it is folded in."""
    norm = [c for c in own if c.op.kind == "batchnorm" and c.op.inputs[0] == constant.op.outputs[0]]
    if len(norm) != 4 or constant.op.kind not in WEIGHTED or constant.values.shape[:1] != norm[0].values.shape:
        return None
    epsilon = float(str(norm[0].op.attributes.get("epsilon", 1e-5)))
    gain = norm[0].values / np.sqrt(norm[3].values + epsilon)
    return np.where(gain == 0, 1e-20, gain).astype(np.float32).reshape(-1, *[1] * (constant.values.ndim - 1))


def _arrangements(other: Constant, values: Array) -> Iterator[tuple[int, ...]]:
    """The orders of its axes that give it the same shape, such as OIHW for OHWI."""
    sizes, wanted = other.values.squeeze().shape, values.squeeze().shape
    if len(sizes) == len(wanted):
        for axes in itertools.permutations(range(len(sizes))):
            if tuple(sizes[axis] for axis in axes) == wanted:
                yield axes


def _arranged(values: Array, axes: tuple[int, ...], like: Array) -> Array:
    return np.squeeze(values).transpose(axes).reshape(like.shape)


def _rough_gap(twin: Array, values: Array) -> float:
    """On a sample. Negated weights are nearer than unrelated ones."""
    stride = values.size // 4096 | 1
    twin, values = np.ravel(twin)[::stride], np.ravel(values)[::stride]
    return min(relative_error(twin, values), relative_error(-twin, values) + 0.5)
