"""Names the layers whose rounding ruins a model, where each adds no more than its precision explains."""

import math

from xcheck.features.layers.culprit import find_culprit
from xcheck.features.layers.judge import Fault, Residue, share
from xcheck.features.layers.limits import INT8_WEIGHTS, LEAST_RUIN, SAME_RUN, TENSOR_MARGIN
from xcheck.features.layers.pairs import TensorPair
from xcheck.features.layers.result import InputDifference, blamed_count
from xcheck.features.layers.search import SearchResult
from xcheck.features.layers.weight_formats import PER_TENSOR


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
    blamed = _blamed(outcome, ranked[: blamed_count([costs[pair] for pair in ranked])])
    return blamed.doubted(f"Rounding ruins the model: the port has {ruin}.")


def blame_shared_scales(outcome: SearchResult) -> SearchResult:
    """Short of ruin, one scale for unlike weights is a fault where it is most of the port's error, and that is large.

    Weights that differ in nearly every layer were trained for their scales.
    """
    survey, costs = outcome.survey, outcome.costs
    if survey.context is None or survey.context.leeway:
        return outcome
    residues = {pair: f.residue for pair, f in survey.findings.items() if f.residue and pair in costs}
    coarse = [p for p, r in residues.items() if _is_from_one_scale(r) and r.added > TENSOR_MARGIN * INT8_WEIGHTS]
    theirs = math.hypot(*(costs[pair] for pair in coarse))
    others = math.hypot(*(cost for pair, cost in costs.items() if pair not in coarse))
    return _blamed(outcome, coarse) if theirs > max(LEAST_RUIN, others) else outcome


def _blamed(outcome: SearchResult, pairs: list[TensorPair]) -> SearchResult:
    survey = outcome.survey
    for pair in pairs:
        if pair in survey.findings and (residue := survey.findings[pair].residue):
            survey.accuse(pair, _fault(residue, outcome.costs[pair]))
    first = survey.bad()[0]
    return outcome.blaming(first, find_culprit(survey.pairs, survey.context, first, is_fused=False))


def _is_from_one_scale(residue: Residue) -> bool:
    return residue.weight_format.endswith(PER_TENSOR) and residue.added > 2 * max(residue.coarseness, residue.clipped)


def _fault(residue: Residue, cost: float) -> Fault:
    effect = f"add {share(residue.added)}, which alone moves the outputs by {share(cost)}"
    if 2 * residue.clipped**2 > residue.added**2:
        fix = "Calibrate again, on frames like these and with their preprocessing."
        return Fault(f"the values that its range cuts off {effect}", "clipping", fix)
    if _is_from_one_scale(residue):
        fix = "Quantize the weights per channel, or keep the layers at fault in float."
        return Fault(f"its weights, which share one scale, {effect}", "coarse-quantization", fix)
    fix = "Keep the layers at fault in float, or give them more bits."
    return Fault(f"its rounded values {effect}", "coarse-quantization", fix)
