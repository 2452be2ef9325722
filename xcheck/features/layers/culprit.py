"""Narrows a bad layer, which may be several ops on either side, down to the op at fault."""

import itertools
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from xcheck.features.layers.judge import Context
from xcheck.features.layers.likeness import layouts
from xcheck.features.layers.pairs import Pairs
from xcheck.features.layers.sides import Point, Side, Span, conversions
from xcheck.features.layers.survey import LayerFinding
from xcheck.features.layers.trial import LayerTrial
from xcheck.graphs import Op
from xcheck.graphs.kinds import CONVERT, REARRANGING
from xcheck.numerics.errors import relative_error
from xcheck.records.errors import some

_ACTIVATION_RANGES = {"RELU": (0.0, np.inf), "RELU6": (0.0, 6.0), "RELU_N1_TO_1": (-1.0, 1.0)}


@dataclass(frozen=True)
class Culprit:
    a: Op | None
    b: Op | None
    detail: str = ""
    exact: bool = True
    attributes: dict[str, list[Any]] = field(default_factory=dict)  # those that differ: A's value, then B's


def find_culprit(pairs: Pairs, context: Context | None, finding: LayerFinding, *, is_fused: bool) -> Culprit:
    pair = finding.pair
    own, theirs = pairs.span_a(pair.a), pairs.span_b(pair.b)
    if finding.residue and (changed := finding.residue.changed):
        return Culprit(changed.op_a, changed.op_b)
    main = Culprit(main_op(pairs.a, own, pair.a), main_op(pairs.b, theirs, pair.b))
    if context is None or context.port_executor is None:
        pools = [op.type for op in own.ops if op.kind == "pool" and op is not main.a]
        detail = f"the fault may also lie in the {some(pools)} that was checked with it" if pools else ""
        return Culprit(main.a, None, detail, exact=len(own.weighted) <= 1 and not pools and context is not None)
    if finding.fault and finding.fault.cause != "layer":
        return main
    if is_fused:  # the tensors inside it were captured in another run, where they were right
        a, b = next(iter(own.weighted), main.a), next(iter(theirs.weighted), main.b)
        return Culprit(a, b, exact=len(theirs.ops) <= 1)
    found = _wrong_conversion(context, pair.b, main.a) or _wrong_setting(context, own, theirs)
    if found is None and finding.residue:
        trial = LayerTrial(context, pair)
        tolerance = 0.2 * min(finding.residue.added, 1.0)
        found = _lost_relu(trial, main, tolerance) or _after_sound_part(trial, main, tolerance)
    return found or Culprit(main.a, main.b, exact=len(theirs.weighted) <= 1)


def main_op(side: Side, span: Span, end: Point) -> Op | None:
    """The last op with weights, or else the one that starts the last block that computes anything."""
    if span.weighted or not span.ops:
        return span.weighted[-1] if span.weighted else end.op
    anchors = [op for op in span.ops if op.kind not in REARRANGING and side.block_of[op.outputs[0]].anchor is op]
    return anchors[-1] if anchors else span.ops[0]


def _wrong_conversion(context: Context, end: Point, own: Op | None) -> Culprit | None:
    """A DequantizeLinear that reads its tensor with another scale than it was written with."""
    port = context.port_executor
    assert port is not None
    ops = [port.graph.producers[name] for name in conversions(port.graph, end.name)[1:]]
    for writer, reader in itertools.pairwise(ops):
        if (writer.type, reader.type) == ("QuantizeLinear", "DequantizeLinear"):
            written, read = ([values for _, _, values in port.constants([op])] for op in (writer, reader))
            if not all(np.array_equal(*both) for both in zip(written, read)):
                return Culprit(own, reader, "it does not undo the QuantizeLinear before it")
    return None


def _wrong_setting(context: Context, own: Span, theirs: Span) -> Culprit | None:
    """Where both sides are written alike, the first op that is not."""
    port = context.port_executor
    assert port is not None
    same_ops = [op.kind for op in own.ops] == [op.kind for op in theirs.ops] or len(own.ops) == len(theirs.ops) == 1
    if port.graph.format != context.executor.graph.format or not same_ops:
        return None
    for a, b in zip(own.ops, theirs.ops):
        if a.type != b.type and "Q" not in (a.type[0], b.type[0]):
            return Culprit(a, b, f"the reference has {a.type} there")
        settings = [{**op.attributes, "activation": op.activation} for op in (a, b)]
        for setting, executor, op in zip(settings, (context.executor, port), (a, b)):
            integers = (values for _, _, values in executor.constants([op]) if values.dtype.kind == "i")
            setting["constant input"] = [values.tolist() for values in integers if values.size <= 16]
        values = {key: [_plain(side.get(key)) for side in settings] for key in sorted({*settings[0], *settings[1]})}
        if a.type == b.type and (differing := {key: both for key, both in values.items() if both[0] != both[1]}):
            told = (f"{key} is {_shown(v[1])}, and {_shown(v[0])} in the reference" for key, v in differing.items())
            return Culprit(a, b, "; ".join(told), attributes=differing)
    return None


def _plain(value: object) -> object:
    """Attributes are float32, so their further digits are noise."""
    return float(f"{value:.7g}") if isinstance(value, float) else value


def _shown(value: object) -> str:
    return "unset" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def _lost_relu(trial: LayerTrial, main: Culprit, tolerance: float) -> Culprit | None:
    """B's tensor is A's but for the values that A's activation cuts off. An Identity may stand in its place."""
    last, graph = trial.span.ops[-1], trial.context.pairs.b.graph
    assert graph is not None
    activation = last.type if last.kind == "activation" else last.activation
    if not activation or any(op.kind == "activation" or op.activation for op in trial.port_span.ops):
        return None
    if relative_error(np.clip(trial.actual, trial.expected.min(), trial.expected.max()), trial.expected) >= tolerance:
        return None
    after = (graph.producers[name] for name in conversions(graph, trial.pair.b.name)[1:])
    if identity := next((op for op in after if op.type == "Identity"), None):
        return Culprit(last, identity, f"the reference has {activation} there")
    return Culprit(main.a, main.b, f"it lacks the reference's {activation}")


def _after_sound_part(trial: LayerTrial, main: Culprit, tolerance: float) -> Culprit | None:
    """If a tensor inside B's span is still right, the op after it is the one at fault."""
    context, port = trial.context, trial.context.pairs.b
    ops, own_ops = trial.port_span.ops, trial.span.ops
    computed = context.executor.run(own_ops, trial.inputs, trial.weights.rounded)
    by_op = {point.op.index: point for point in port.points if point.op}
    for place in reversed(range(len(ops) - 1)):
        point, rest = by_op.get(ops[place].index), ops[place + 1 :]
        for own_place, own in reversed(list(enumerate(own_ops))):
            own_rest = own_ops[own_place + 1 :]
            values = computed.get(own.outputs[0])
            if point is None or values is None or values.size != point.size or own.kind == CONVERT:
                continue
            # If A has more to do than an activation and B does not, then B's op has left that work out.
            if all(op.kind == "activation" for op in rest) and any(op.kind != "activation" for op in own_rest):
                continue
            theirs = np.clip(port.values(point), *_ACTIVATION_RANGES.get(own.activation or "", (-np.inf, np.inf)))
            options = layouts(values.shape, point.shape)
            if min(relative_error(layout.to_a(theirs, values.shape), values) for layout in options) < tolerance:
                suspect = next((op for op in rest if op.kind not in REARRANGING), rest[0])
                return Culprit(next((op for op in own_rest if op.kind == suspect.kind), main.a), suspect)
    return None
