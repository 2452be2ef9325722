"""Runs A's ops on B's inputs, and measures what is left between the result and B's own."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from xcheck.diagnosis.layers import noise
from xcheck.diagnosis.layers.errors import by_channel, difference, magnitude, relative_error, rms
from xcheck.diagnosis.layers.executor import CannotRunError, Executor
from xcheck.diagnosis.layers.pairs import Pair, Pairs
from xcheck.diagnosis.layers.precision import FLOAT16, FLOAT32, Precision, float_epsilon, observed_grid
from xcheck.diagnosis.layers.sides import origin
from xcheck.diagnosis.layers.weights import WEIGHTS, Change, Weights, constants_of, match_weights
from xcheck.graphs import Op
from xcheck.graphs.kinds import REARRANGING, WEIGHTED
from xcheck.records.tensors import Array, Tensors

# What other orders of summation and fast approximations cost, as a share of a tensor's size.
_FLOAT32_KERNELS = 3e-5
_INTEGER_KERNELS = 1e-3  # 16-bit ops read from tables
_UNIFORM = 1 / math.sqrt(12)  # the root mean square of rounding, in steps


@dataclass(frozen=True)
class Context:
    pairs: Pairs
    executor: Executor
    port_executor: Executor | None
    leeway: Mapping[str, float] = field(default_factory=dict)
    is_quantized_dump: bool = False
    slack: float = 0.0  # a further share of each value, where scales were fitted


@dataclass(frozen=True)
class Changed:
    """A constant of B that is not A's, and accounts for B's output."""

    op_a: Op
    op_b: Op
    role: str
    gap: float


@dataclass(frozen=True)
class Residue:
    """Arrays hold a root mean square for each channel."""

    added: float
    inherited: float
    excess: Array  # of what is left once the rounding of the output is taken off
    floor: float  # an excess too small to mean anything
    unrounded: float = 0.0  # the residual's root mean square, less what rounding the output adds
    noise: Array | float = 0.0  # from rounding that B is known to do out of sight
    # What the output would move by, if B held the weights that we cannot see in these ways.
    float16: Array | None = None
    int8_by_channel: Array | None = None
    int8: Array | None = None
    changed: Changed | None = None
    clipped: float = 0.0  # the share of the signal that B's range cuts off
    coarseness: float = 0.0  # and that its step rounds away
    is_finite: bool = True


class Trial:
    """Raises CannotRunError where A's ops cannot be run alone."""

    def __init__(self, context: Context, pair: Pair, inputs: Tensors | None = None) -> None:
        self.context, self.pair = context, pair
        pairs = context.pairs
        self.span, self.port_span = pairs.span_a(pair.a), pairs.span_b(pair.b)
        self.inputs = inputs or pairs.forced(self.span)
        self.precision = self._port_precision()
        self.actual = pairs.port_values(pair)
        self.own = constants_of(context.executor, self.span.ops)
        self.weights = Weights(loose=self.own)
        if context.port_executor:
            theirs = constants_of(context.port_executor, self.port_span.ops)
            self.weights = match_weights(self.own, theirs, context.leeway)
        self.plain = self._output({})
        differs = any(not np.array_equal(c.values, self.weights.rounded.get(c.name, c.values)) for c in self.own)
        self.expected = self._output(self.weights.rounded) if differs else self.plain
        if context.is_quantized_dump:
            self._try_usual_roundings()

    @property
    def channel_axis(self) -> int:
        graph, rank = self.context.executor.graph, len(self.pair.a.shape) - 1
        has_channels = rank > 3 or (rank == 3 and any(op.kind == "conv" for op in self.span.ops))
        return 2 if has_channels and not graph.channels_last else -1

    def residue(self) -> Residue:
        size, step, axis = magnitude(self.expected), self.precision.step, self.channel_axis
        residual = self._residual(self.expected)
        is_coarser = step > 0 and not self._shares_step(self.precision)
        found = Residue(
            added=relative_error(self.actual, self.plain),
            inherited=relative_error(self.plain, self.context.pairs.a.values(self.pair.a)),
            excess=by_channel(self._excess(residual), axis),
            floor=max(0.02 * step, 0.1 * _FLOAT32_KERNELS * size),
            unrounded=math.sqrt(max(rms(residual) ** 2 - (_UNIFORM * step) ** 2, 0)),
            changed=self._changed(residual),
            clipped=relative_error(self.precision.clip(self.expected), self.expected),
            coarseness=relative_error(np.rint(self.expected / step) * step, self.expected) if is_coarser else 0.0,
            is_finite=bool(np.isfinite(residual).all()),
        )
        # Most layers end here: they are within the rounding of their output.
        return self._with_noise(found) if found.is_finite and found.excess.max() > found.floor else found

    def _output(self, constants: Tensors, inputs: Tensors | None = None) -> Array:
        outputs = self.context.executor.run(self.span.ops, inputs or self.inputs, constants)
        if self.pair.a.name not in outputs or outputs[self.pair.a.name].shape != self.pair.a.shape:
            raise CannotRunError("its shape depends on the values")
        return outputs[self.pair.a.name]

    def _try_usual_roundings(self) -> None:
        """A dump hides its weights, but most quantizers round them in one of two ways."""
        floats = {c.name: c for c in self.own if c.role == WEIGHTS and not c.grid}
        for by_channels in (True, False) if floats else ():
            spacings = noise.weight_spacings(floats.values(), by_channels=by_channels)
            rounded = {name: noise.snapped(floats[name].values, spacing) for name, spacing in spacings.items()}
            expected = self._output(rounded)
            if rms(self._residual(expected)) < rms(self._residual(self.expected)):
                self.expected, self.weights.rounded = expected, rounded

    def _port_precision(self) -> Precision:
        a, port = self.context.pairs.a, self.context.pairs.b
        precision = port.precision(self.pair.b)
        if not self.context.is_quantized_dump:
            return precision
        if not precision.is_quantized:
            values = port.values(self.pair.b)  # too few distinct values to show their grid for sure
            if np.unique(values).size < 5 and values.any():
                return observed_grid(values, 2) or Precision(noise.eight_bits(values))
        # The range that a dump's values happen to span must not excuse a ReLU that A lacks.
        if self._shares_step(precision):
            return a.precision(self.pair.a)
        is_end = a.block_of[self.pair.a.name].end is self.pair.a
        return dataclasses.replace(precision, low=-precision.high) if is_end and precision.low == 0 else precision

    def _shares_step(self, precision: Precision) -> bool:
        own = self.context.pairs.a.precision(self.pair.a).step
        return own > 0 and math.isclose(own, precision.step, rel_tol=1e-3)

    def _residual(self, expected: Array) -> Array:
        """Neither side's range counts against the other here, but a range that starts at zero is a ReLU."""
        own = self.context.pairs.a.precision(self.pair.a)
        if own.low == 0:
            own = dataclasses.replace(own, low=-math.inf)
        return difference(own.clip(self.actual), self.precision.clip(expected))

    def _excess(self, residual: Array) -> Array:
        precision = self.precision
        # Integer products round once or twice; other integer ops also approximate.
        steps = 1.0 if self.span.weighted and self.span.ops[0].kind in WEIGHTED else 1.5
        share = max(_INTEGER_KERNELS if precision.step else _FLOAT32_KERNELS, precision.epsilon) + self.context.slack
        sizes = np.nan_to_num(np.abs(self.expected), posinf=0) + np.float32(magnitude(self.expected))
        return np.asarray(np.maximum(np.abs(residual) - steps * precision.step - share * sizes, 0))

    def _changed(self, residual: Array) -> Changed | None:
        """A constant counts as changed only if B's values for it bring A's op visibly nearer to B."""
        changes = self.weights.changes
        if not changes:
            return None
        theirs = self._output(self.weights.rounded | {change.a.name: change.values for change in changes})
        effect = difference(self.precision.clip(theirs), self.precision.clip(self.expected))
        step, epsilon = self.precision.step, max(self.precision.epsilon, _FLOAT32_KERNELS)
        is_visible = by_channel(effect, self.channel_axis).max() > 0.2 * step + epsilon * magnitude(self.expected)
        if not (is_visible and rms(self._residual(theirs)) < rms(residual)):
            return None
        worst: Change = max(changes, key=lambda change: change.gap)
        return Changed(worst.a.op, worst.b.op, worst.b.role, worst.gap)

    def _with_noise(self, found: Residue) -> Residue:
        context, weights = self.context, self.weights
        shaker = noise.Shaker(
            context.executor,
            self.span,
            self.inputs,
            weights.rounded,
            self.pair.a.name,
            self.expected,
            self.channel_axis,
        )
        known = shaker.response(self._activation_spacings() | self._weight_spacings())
        known = np.sqrt(known**2 + self._own_excess() ** 2 + self._inner_rounding() ** 2)
        found = dataclasses.replace(found, noise=known)
        if not self.precision.is_quantized and (real := [c.name for c in self.own if c.op.kind != "resize"]):
            found = dataclasses.replace(found, float16=shaker.response(dict.fromkeys(real, noise.relative(FLOAT16))))
        if context.is_quantized_dump and (floats := [constant for constant in self.own if not constant.grid]):
            fine, coarse = (shaker.response(noise.weight_spacings(floats, by_channels=by)) for by in (True, False))
            found = dataclasses.replace(found, int8_by_channel=fine, int8=coarse)
        return found

    def _own_excess(self) -> Array:
        """What A's own runtime leaves over in the same test, as a kernel that quantizes on the fly does."""
        side = self.context.pairs.a
        own_inputs = {point.name: side.values(point) for point in self.span.sources}
        residual = np.abs(difference(side.values(self.pair.a), ideal := self._output({}, own_inputs)))
        excess = np.maximum(residual - side.precision(self.pair.a).step, 0)
        if rms(excess) > 0.2 * magnitude(ideal):
            raise CannotRunError("it gives other results alone than in its model")
        return by_channel(excess, self.channel_axis)

    def _inner_rounding(self) -> float:
        """That of B's tensors inside the span, as if they reached its output with a gain of one or by their share."""
        port, size, total = self.context.pairs.b, magnitude(self.expected), 0.0
        inner = {name for op in self.port_span.ops if op.kind not in REARRANGING for name in op.outputs}
        for point in port.points:
            if point.name in inner and point is not self.pair.b and (step := port.precision(point).step):
                total += (_UNIFORM * step * max(1.0, min(size / magnitude(port.values(point)), 10))) ** 2
        return math.sqrt(total)

    def _activation_spacings(self) -> dict[str, noise.Spacing]:
        """For the tensors that B's ops may have read less exactly than we have them."""
        pairs, graph = self.context.pairs, self.context.executor.graph
        shown = {point.name: pairs.b.precision(pairs[point].b) for point in self.span.sources if point in pairs}
        epsilon = max([self.precision.epsilon, 8 * FLOAT32, *(precision.epsilon for precision in shown.values())])
        spacings: dict[str, noise.Spacing] = {}
        for op in self.span.ops:
            for name in (name for name in op.inputs if not graph.is_constant(name)):
                source = origin(graph, name)
                is_inside_block = source in pairs.a.block_of and pairs.a.block_of[source].end.name != source
                is_unseen = source not in shown and not is_inside_block and self.precision.is_quantized
                is_regridded = graph.tensors[name].quantization is not None and not graph.isolates_in_float
                if is_unseen or (op.kind in WEIGHTED and self._quantizes_on_the_fly()):
                    spacings[name] = noise.eight_bits
                elif source in shown and not shown[source].is_quantized and (printed := shown[source].step):
                    spacings[name] = noise.fixed(printed)
                elif not is_regridded:
                    spacings[name] = noise.relative(epsilon)
        return spacings

    def _quantizes_on_the_fly(self) -> bool:
        """Whether B multiplies 8-bit weights with float activations, which kernels do by quantizing those too."""
        port = self.context.port_executor
        if port is None:
            return not self.precision.is_quantized and any(constant.grid for constant in self.own)
        has_integers = any(c.grid or c.values.dtype.kind != "f" for c in constants_of(port, self.port_span.ops))
        return has_integers and not self.precision.is_quantized

    def _weight_spacings(self) -> dict[str, noise.Spacing]:
        """For the constants of A that were not found in B, or were found changed in a way that explains nothing."""
        weights = self.weights
        loose = [*weights.loose, *(change.a for change in weights.changes)]
        spare = [*weights.spare, *(change.b for change in weights.changes)]
        epsilon = max((float_epsilon(c.values) for c in spare if c.values.size > 4), default=self.precision.epsilon)
        spacings = {c.name: noise.relative(epsilon) for c in loose if c.values.size > 1 and c.op.kind != "resize"}
        if any(c.role == WEIGHTS and (c.grid or c.values.dtype.kind != "f") for c in spare):
            spacings |= noise.weight_spacings(loose, by_channels=False)
        # A's weights are rounded too. That is no difference where B is the same quantized model.
        if not self._shares_step(self.precision):
            spacings |= {constant.name: noise.fixed(constant.rounding()) for constant in loose if constant.grid}
        return spacings
