"""The rounding in a span that B is known to do, but that no captured tensor shows."""

import math
from collections.abc import Sequence

from xcheck.diagnosis.layers import noise
from xcheck.diagnosis.layers.errors import magnitude
from xcheck.diagnosis.layers.pairs import Pair
from xcheck.diagnosis.layers.precision import FLOAT32, Precision, float_epsilon
from xcheck.diagnosis.layers.records import Context
from xcheck.diagnosis.layers.sides import origin
from xcheck.diagnosis.layers.weights import WEIGHTS, Constant, Weights, constants_of
from xcheck.graphs import Op
from xcheck.graphs.kinds import REARRANGING, WEIGHTED

_MOST_GAIN = 10.0


class HiddenRounding:
    """`precision` is that of B's output, and `own` are the constants of A's span."""

    def __init__(
        self, context: Context, pair: Pair, precision: Precision, own: Sequence[Constant], weights: Weights
    ) -> None:
        self._context, self._pair, self._precision, self._own, self._weights = context, pair, precision, own, weights
        self._graph, pairs = context.executor.graph, context.pairs
        self._span, self._port_span = pairs.span_a(pair.a), pairs.span_b(pair.b)
        self._shown = {p.name: pairs.b.precision(pairs[p].b) for p in self._span.sources if p in pairs}

    def in_activations(self) -> dict[str, noise.Spacing]:
        """For the tensors that B's ops may have read less exactly than we have them."""
        read = ((op, name) for op in self._span.ops for name in op.inputs if not self._graph.is_constant(name))
        return {name: self._activation_spacing(op, name) for op, name in read}

    def in_weights(self) -> dict[str, noise.Spacing]:
        """For the constants of A that were not found in B, or were found changed in a way that explains nothing."""
        weights, precision = self._weights, self._precision
        loose = [*weights.loose, *(change.a for change in weights.changes)]
        spare = [*weights.spare, *(change.b for change in weights.changes)]
        epsilon = max((float_epsilon(c.values) for c in spare if c.values.size > 4), default=precision.epsilon)
        spacings = {c.name: noise.relative(epsilon) for c in loose if c.values.size > 1 and c.op.kind != "resize"}
        if any(c.role == WEIGHTS and c.is_quantized for c in spare):
            spacings |= noise.weight_spacings(loose, by_channels=False)
        # A's weights may be rounded too. That is no difference where B is the same quantized model.
        if not precision.shares_step(self._context.pairs.a.precision(self._pair.a)):
            rounded = self._own if self._runs_in_integers() else loose
            spacings |= {constant.name: noise.fixed(constant.rounding()) for constant in rounded if constant.grid}
        return spacings

    def in_inner_tensors(self, size: float) -> float:
        """Each is taken to reach the output, whose magnitude is `size`, whole or by its share if that is more."""
        pairs = self._context.pairs
        inner = {name for op in self._port_span.ops if op.kind not in REARRANGING for name in op.outputs}
        steps = [pairs.a.precision(self._pair.a).step] if self._runs_in_integers() else []
        for point in pairs.b.points:
            if point.name in inner and point is not self._pair.b and (step := pairs.b.precision(point).step):
                steps.append(step * max(1.0, min(size / magnitude(pairs.b.values(point)), _MOST_GAIN)))
        return noise.UNIFORM * math.hypot(*steps)

    def _activation_spacing(self, op: Op, name: str) -> noise.Spacing:
        source, grid = origin(self._graph, name), self._graph.tensors[name].quantization
        shown = self._shown.get(source)
        if grid and self._runs_in_integers():
            return noise.fixed(float(grid.scale.max()))
        if self._was_quantized_unseen(source) or (op.kind in WEIGHTED and self._quantizes_on_the_fly()):
            return noise.eight_bits
        if shown and shown.step and not shown.is_quantized:  # printed as text
            return noise.fixed(shown.step)
        return noise.relative(max([self._precision.epsilon, 8 * FLOAT32, *(p.epsilon for p in self._shown.values())]))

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
