"""The whole search: pair the tensors, judge each layer, and name the op at fault."""

import math
from dataclasses import dataclass

from xcheck.diagnosis.layers.bisection import Bisection, Probe, is_changed, output_change
from xcheck.diagnosis.layers.culprit import Culprit, find_culprit
from xcheck.diagnosis.layers.executor import Executor
from xcheck.diagnosis.layers.likeness import Likeness
from xcheck.diagnosis.layers.pair_dumps import pair_dump, recover_scales
from xcheck.diagnosis.layers.pair_graphs import pair_graphs
from xcheck.diagnosis.layers.pairs import Pairs
from xcheck.diagnosis.layers.sides import Side
from xcheck.diagnosis.layers.survey import Finding, Survey
from xcheck.diagnosis.layers.trial import Context

_FITTED_SLACK = 0.01


@dataclass(frozen=True)
class Outcome:
    survey: Survey
    first_bad: Finding | None
    culprit: Culprit | None
    fitted_scales: int = 0
    exposure_change: float | None = None  # of B's outputs, when every tensor is exposed
    is_fused: bool = False


def search(
    a: Side, b: Side, executor: Executor | None, port_executor: Executor | None = None, probe: Probe | None = None
) -> Outcome:
    """Each side with a graph has an executor; if only one has, it is A. `probe` runs B again."""
    pairs, fitted = Pairs(a, b, Likeness(a, b)), 0
    if b.graph:
        pair_graphs(pairs)
    else:
        pair_dump(pairs, executor)
        fitted = recover_scales(pairs, executor)
    is_quantized_dump = b.graph is None and 2 * sum(b.precision(p).is_quantized for p in b.points) > len(b.points)
    context = executor and Context(pairs, executor, port_executor, {}, is_quantized_dump, _FITTED_SLACK * bool(fitted))
    survey = Survey(pairs, context)
    first_bad, is_fused = next(iter(survey.bad()), None), False
    change = output_change(b, probe([])) if probe else None
    if probe and change and is_changed(change) and first_bad is None:
        first_bad = Bisection(survey, probe, min(change, 1.0) if math.isfinite(change) else 1.0).find()
        is_fused = first_bad is not None
    culprit = first_bad and find_culprit(pairs, survey.context, first_bad, is_fused=is_fused)
    return Outcome(survey, first_bad, culprit, fitted, change, is_fused)
