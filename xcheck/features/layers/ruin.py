"""Names the layers whose rounding ruins a model, where each adds no more than its precision explains."""

import math

from xcheck.features.layers.culprit import find_culprit
from xcheck.features.layers.judge import Fault, Residue, share
from xcheck.features.layers.limits import INT8_WEIGHTS, LEAST_RUIN, SAME_RUN, TENSOR_MARGIN
from xcheck.features.layers.pairs import TensorPair
from xcheck.features.layers.result import InputDifference, blamed_count
from xcheck.features.layers.search import SearchResult
from xcheck.features.layers.weight_formats import PER_TENSOR

_DOMINANT = 2.0  # as errors add up in squares, four fifths of the whole


def blame_costliest(outcome: SearchResult, ruin: str) -> SearchResult:
    """`ruin` says how far off the outputs are."""
    survey, costs = outcome.survey, outcome.costs
    ranked = sorted(costs, key=lambda pair: -costs[pair])
    if not any(costs.values()) or max(survey.added(pair) for pair in ranked) < SAME_RUN:
        return outcome.doubted(f"The port hardly follows the reference, and no layer could be named for it: {ruin}.")
    if ranked[0] not in survey.findings:
        pair = ranked[0]
        how = "values that its quantization rounds too coarsely"
        survey.inferred.append(InputDifference(pair.a.name, pair.b.name, survey.pairs.error(pair), how))
        return outcome
    named = ranked[: blamed_count([costs[pair] for pair in ranked])]
    coarse = [pair for pair in named if _is_from_one_scale(outcome, pair)]
    others = [pair for pair in named if pair not in coarse]
    # Or the headline would go to whichever small cost comes first in the graph.
    is_one_cause = _cost(outcome, coarse) > _DOMINANT * _cost(outcome, others)
    return _blamed(outcome, coarse if is_one_cause else named).doubted(
        f"Rounding ruins the model: the port has {ruin}."
    )


def blame_shared_scales(outcome: SearchResult) -> SearchResult:
    """Short of ruin, one scale for unlike weights is a fault where it is most of the port's error, and that is large.

    Weights that differ in nearly every layer were trained for their scales.
    """
    survey, costs = outcome.survey, outcome.costs
    if survey.context is None or survey.context.leeway:
        return outcome
    residues = {pair: f.residue for pair, f in survey.findings.items() if f.residue and pair in costs}
    large = (pair for pair, residue in residues.items() if residue.added > TENSOR_MARGIN * INT8_WEIGHTS)
    coarse = [pair for pair in large if _is_from_one_scale(outcome, pair)]
    others = _cost(outcome, [pair for pair in costs if pair not in coarse])
    return _blamed(outcome, coarse) if _cost(outcome, coarse) > max(LEAST_RUIN, others) else outcome


def _cost(outcome: SearchResult, pairs: list[TensorPair]) -> float:
    return math.hypot(*(outcome.costs[pair] for pair in pairs))


def _blamed(outcome: SearchResult, pairs: list[TensorPair]) -> SearchResult:
    survey = outcome.survey
    for pair in pairs:
        if pair in survey.findings and (residue := survey.findings[pair].residue):
            survey.accuse(pair, _fault(residue, outcome.costs[pair], _is_from_one_scale(outcome, pair)))
    first = survey.bad()[0]
    return outcome.blaming(first, find_culprit(survey.pairs, survey.context, first, is_fused=False))


def _is_from_one_scale(outcome: SearchResult, pair: TensorPair) -> bool:
    """A quantizer may trim a layer's outliers first, which no trial reproduces. The other layers then tell."""
    survey = outcome.survey
    residues = {other: found.residue for other, found in survey.findings.items() if found.residue}
    residue = residues.get(pair)
    if residue is None or residue.added <= 2 * max(residue.coarseness, residue.clipped):
        return False
    if residue.weight_format or not survey.pairs.span_a(pair.a).weighted:
        return residue.weight_format.endswith(PER_TENSOR)
    formats = [each.weight_format for other, each in residues.items() if survey.pairs.span_a(other.a).weighted]
    known = [name for name in formats if name]
    return 2 * len(known) > len(formats) and all(name.endswith(PER_TENSOR) for name in known)


def _fault(residue: Residue, cost: float, is_from_one_scale: bool) -> Fault:
    effect = f"add {share(residue.added)}, which alone moves the outputs by {share(cost)}"
    if 2 * residue.clipped**2 > residue.added**2:
        fix = "Calibrate again, on frames like these and with their preprocessing."
        return Fault(f"the values that its range cuts off {effect}", "clipping", fix)
    if is_from_one_scale:
        fix = "Quantize the weights per channel, or keep the layers at fault in float."
        return Fault(f"its weights, which share one scale, {effect}", "coarse-quantization", fix)
    fix = "Keep the layers at fault in float, or give them more bits."
    return Fault(f"its rounded values {effect}", "coarse-quantization", fix)
