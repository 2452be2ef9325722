"""What each layer costs: how far the reference's outputs move when that layer's error alone is added to it."""

from collections import Counter

import numpy as np

from xcheck.diagnosis.layers.errors import difference, relative_error
from xcheck.diagnosis.layers.executor import CannotRunError
from xcheck.diagnosis.layers.pairs import Pair
from xcheck.diagnosis.layers.records import Context
from xcheck.diagnosis.layers.sides import Point
from xcheck.diagnosis.layers.survey import Survey
from xcheck.records.tensors import Array

_WORTH_TRACING = 1e-4  # added error; float32 kernels stay below it
_MOST_TRACED = 100
_MOST_ELEMENTS = 60_000_000  # of all the disturbed copies of one tensor

# A tensor as each traced layer's error leaves it. None stands for no error at all.
Variants = dict[Pair | None, Array]


def output_costs(survey: Survey) -> dict[Pair, float]:
    """Empty where there is nothing to rank, or A's ops cannot all be run."""
    added = {pair: f.residue.added for pair, f in survey.findings.items() if f.residue}
    if survey.context is None or len(added) < len(survey.findings) or max(added.values(), default=0) < _WORTH_TRACING:
        return {}
    traced = set(sorted(added, key=lambda pair: -added[pair])[:_MOST_TRACED])
    layers = list(added)
    # A layer's tensor has a copy for each layer before it.
    load = max(min(place + 2, _MOST_TRACED) * pair.a.size // pair.a.shape[0] for place, pair in enumerate(layers))
    try:
        ends = _propagate(survey.context, layers, traced, max(1, _MOST_ELEMENTS // load))
    except CannotRunError:
        return {}
    return {pair: max(relative_error(end.get(pair, end[None]), end[None]) for end in ends) for pair in traced}


def _propagate(context: Context, layers: list[Pair], traced: set[Pair], runs: int) -> list[Variants]:
    """One sweep through A that carries every error at once. Returns the tensors that nothing reads."""
    pairs, executor = context.pairs, context.executor
    spans = {pair: pairs.span_a(pair.a) for pair in layers}
    readers = Counter(point for span in spans.values() for point in span.sources)
    live: dict[Point, Variants] = {}
    for pair, span in spans.items():
        sources = {point.name: live.get(point) or {None: pairs.a.values(point)[:runs]} for point in span.sources}
        live[pair.a] = outputs = {}
        for cause in dict.fromkeys(cause for variants in sources.values() for cause in variants):
            inputs = {name: variants.get(cause, variants[None]) for name, variants in sources.items()}
            outputs[cause] = executor.run(span.ops, inputs)[pair.a.name]
        if pair in traced:
            forced = {name: values[:runs] for name, values in pairs.forced(span).items()}
            error = difference(pairs.port_values(pair)[:runs], executor.run(span.ops, forced)[pair.a.name])
            outputs[pair] = outputs[None] + np.where(np.isfinite(error), error, 0)
        for point in span.sources:
            readers[point] -= 1
            if not readers[point]:
                live.pop(point, None)
    return list(live.values())
