"""The whole search: pair the tensors, judge each layer, and name the op at fault."""

from dataclasses import dataclass

from xcheck.diagnosis.layers.bisection import Bisection, Probe, exceeds_drift, output_change
from xcheck.diagnosis.layers.cost import output_costs
from xcheck.diagnosis.layers.culprit import Culprit, find_culprit
from xcheck.diagnosis.layers.executor import Executor
from xcheck.diagnosis.layers.likeness import Likeness
from xcheck.diagnosis.layers.pair_dumps import pair_dump, recover_scales
from xcheck.diagnosis.layers.pair_graphs import pair_graphs
from xcheck.diagnosis.layers.pairs import Pair, Pairs
from xcheck.diagnosis.layers.records import Context
from xcheck.diagnosis.layers.sides import Side
from xcheck.diagnosis.layers.survey import Finding, Survey

_FITTED_SLACK = 0.01


@dataclass(frozen=True)
class Outcome:
    survey: Survey
    first_bad: Finding | None
    culprit: Culprit | None
    costs: dict[Pair, float]
    fitted_scales: int = 0
    exposure_change: float | None = None  # of B's outputs, when every tensor is exposed
    exposure_matters: bool | None = None  # that change is more than rounding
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
    slack = _FITTED_SLACK * bool(fitted)
    context = Context(pairs, executor, port_executor, {}, is_quantized_dump, slack) if executor else None
    survey = Survey(pairs, context)
    first_bad, is_fused = next(iter(survey.bad()), None), False
    change = output_change(b, probe([])) if probe else None
    is_changed = None if change is None else exceeds_drift(change, survey)
    if probe and change and is_changed and first_bad is None:
        first_bad = Bisection(survey, probe, min(change, 1.0)).find()
        is_fused = first_bad is not None
    culprit = find_culprit(pairs, survey.context, first_bad, is_fused=is_fused) if first_bad else None
    costs = {} if first_bad or survey.input_differences else output_costs(survey)
    return Outcome(survey, first_bad, culprit, costs, fitted, change, is_changed, is_fused)
