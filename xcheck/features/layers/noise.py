"""How much rounding that cannot be observed would move a span's output."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from xcheck.features.layers.executor import Disturbance
from xcheck.features.layers.judge import Context
from xcheck.features.layers.pairs import TensorPair
from xcheck.features.layers.precision import Precision
from xcheck.features.layers.sides import Point, Span, origin
from xcheck.features.layers.weight_formats import output_axis
from xcheck.features.layers.weights import BIAS, WEIGHTS, Constant, Weights, constants_of
from xcheck.graphs import Op
from xcheck.graphs.kinds import REARRANGING, WEIGHTED
from xcheck.numerics.errors import by_channel, difference, magnitude
from xcheck.numerics.precision import FLOAT32, float_epsilon
from xcheck.records.tensors import Array, Tensors

_DRAWS = 8  # a weight's rounding is the same at every pixel, so one draw says little
_INT8_LEVELS = 127
UNIFORM = 12**-0.5  # the root mean square of rounding, in steps
# The distance between neighboring values of a tensor, for each element or for all.
Spacing = Callable[[Array], Array | float]
_MOST_GAIN = 10.0


def relative(epsilon: float) -> Spacing:
    return lambda values: np.abs(values) * epsilon


def fixed(step: Array | float) -> Spacing:
    return lambda _values: step


def eight_bits(values: Array) -> float:
    """Symmetric, which is the coarser way."""
    return float(np.abs(values[np.isfinite(values)]).max(initial=0)) / _INT8_LEVELS


def eight_bits_by_channel(axis: int) -> Spacing:
    def spacing(values: Array) -> Array:
        others = tuple(other for other in range(values.ndim) if other != axis % values.ndim)
        return np.asarray(np.abs(values).max(axis=others, keepdims=True) / _INT8_LEVELS)

    return spacing


def weight_spacings(constants: Collection[Constant], *, by_channels: bool) -> dict[str, Spacing]:
    """Those of 8-bit quantization. Biases get 32 bits, and dense layers often one scale."""
    spacings: dict[str, Spacing] = {}
    for constant in constants:
        if constant.role == WEIGHTS and constant.op.kind == "conv" and by_channels:
            spacings[constant.name] = eight_bits_by_channel(output_axis(constant))
        elif constant.role != BIAS and constant.op.kind in ("conv", "matmul", "add", "sub", "mul"):
            spacings[constant.name] = eight_bits
    return spacings


@dataclass(frozen=True)
class Shaker:
    """One span of A with its inputs, and `output` as it computes it from them undisturbed."""

    context: Context
    span: Span
    inputs: Tensors
    constants: Tensors
    target: Point
    output: Array
    channel_axis: int

    def response(self, spacings: Mapping[str, Spacing]) -> Array:
        """By channel, the root mean square change of the output when these tensors are rounded so."""
        if not spacings:
            return np.zeros(self.output.shape[self.channel_axis])
        order = np.arange(max(_DRAWS, len(self.output))) % len(self.output)
        inputs = {name: values[order] for name, values in self.inputs.items()}
        shaken = self.context.executor.run(self.span.ops, inputs, self.constants, _rounding(spacings))
        change = difference(self.context.pairs.counted(self.target, shaken[self.target.name]), self.output[order])
        return by_channel(np.where(np.isfinite(change), change, 0), self.channel_axis)


def _rounding(spacings: Mapping[str, Spacing]) -> Disturbance:
    random = np.random.default_rng(0)

    def disturb(_op: Op, name: str, values: Array) -> Array:
        if name not in spacings or values.dtype.kind != "f":
            return values
        with np.errstate(invalid="ignore"):
            shift = spacings[name](values) * (random.random(values.shape, np.float32) - 0.5)
        return np.asarray(values + np.where(np.isfinite(shift), shift, 0), np.float32)

    return disturb


class HiddenRounding:
    """`precision` is that of B's output, and `own` are the constants of A's span."""

    def __init__(
        self, context: Context, pair: TensorPair, precision: Precision, own: Sequence[Constant], weights: Weights
    ) -> None:
        self._context, self._pair, self._precision, self._own, self._weights = context, pair, precision, own, weights
        self._graph, pairs = context.executor.graph, context.pairs
        self._span, self._port_span = pairs.span_a(pair.a), pairs.span_b(pair.b)
        self._shown = {p.name: pairs.b.precision(pairs[p].b) for p in self._span.sources if p in pairs}

    def in_activations(self) -> dict[str, Spacing]:
        """For the tensors that B's ops may have read less exactly than we have them."""
        read = ((op, name) for op in self._span.ops for name in op.inputs if not self._graph.is_constant(name))
        return {name: self._activation_spacing(op, name) for op, name in read}

    def in_weights(self) -> dict[str, Spacing]:
        """For the constants of A that were not found in B, or were found changed in a way that explains nothing."""
        weights, precision = self._weights, self._precision
        loose = [*weights.loose, *(change.a for change in weights.changes)]
        spare = [*weights.spare, *(change.b for change in weights.changes)]
        epsilon = max((float_epsilon(c.values) for c in spare if c.values.size > 4), default=precision.epsilon)
        spacings = {c.name: relative(epsilon) for c in loose if c.values.size > 1 and c.op.kind != "resize"}
        if any(c.role == WEIGHTS and c.is_quantized for c in spare):
            spacings |= weight_spacings(loose, by_channels=False)
        # A's weights may be rounded too. That is no difference where B is the same quantized model.
        if not precision.shares_step(self._context.pairs.a.precision(self._pair.a)):
            rounded = self._own if self._runs_in_integers() else loose
            spacings |= {constant.name: fixed(constant.rounding()) for constant in rounded if constant.grid}
        return spacings

    def in_inner_tensors(self, size: float) -> float:
        """Each is taken to reach the output, whose magnitude is `size`, whole or by its share if that is more."""
        pairs = self._context.pairs
        inner = {name for op in self._port_span.ops if op.kind not in REARRANGING for name in op.outputs}
        steps = [pairs.a.precision(self._pair.a).step] if self._runs_in_integers() else []
        for point in pairs.b.points:
            if point.name in inner and point is not self._pair.b and (step := pairs.b.precision(point).step):
                steps.append(step * max(1.0, min(size / magnitude(pairs.b.values(point)), _MOST_GAIN)))
        return UNIFORM * math.hypot(*steps)

    def _activation_spacing(self, op: Op, name: str) -> Spacing:
        source, grid = origin(self._graph, name), self._graph.tensors[name].quantization
        shown = self._shown.get(source)
        if grid and self._runs_in_integers():
            return fixed(float(grid.scale.max()))
        if self._was_quantized_unseen(source) or (op.kind in WEIGHTED and self._quantizes_on_the_fly()):
            return eight_bits
        if shown and shown.step and not shown.is_quantized:  # printed as text
            return fixed(shown.step)
        return relative(max([self._precision.epsilon, 8 * FLOAT32, *(p.epsilon for p in self._shown.values())]))

    def _runs_in_integers(self) -> bool:
        """Whether A's own ops round here, as ONNX's QLinear ops do: they have no float form to run instead."""
        outputs = (self._graph.tensors[name] for op in self._span.ops for name in op.outputs)
        is_integer = not self._graph.isolates_in_float and any(tensor.quantization for tensor in outputs)
        return is_integer and not self._precision.shares_step(self._context.pairs.a.precision(self._pair.a))

    def _was_quantized_unseen(self, source: str) -> bool:
        if shown := self._shown.get(source):
            return self._context.is_quantized_dump and not shown.is_quantized  # dumped ahead of its quantization
        block = self._context.pairs.a.block_of.get(source)
        is_fused = block is not None and bool(block.points) and block.end.name != source
        return not is_fused and (self._precision.is_quantized or self._context.is_quantized_dump)

    def _quantizes_on_the_fly(self) -> bool:
        """Whether B multiplies 8-bit weights with float activations, which kernels do by quantizing those too."""
        port = self._context.port_executor
        constants = constants_of(port, self._port_span.ops) if port else self._own
        return not self._precision.is_quantized and any(constant.is_quantized for constant in constants)
