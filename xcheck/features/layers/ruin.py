"""Names the layers whose rounding ruins a model, where each adds no more than its precision explains."""

from xcheck.features.layers.culprit import find_culprit
from xcheck.features.layers.judge import Fault, Residue, share
from xcheck.features.layers.limits import SAME_RUN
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
    for pair in ranked[: blamed_count([costs[pair] for pair in ranked])]:
        if pair in survey.findings and (residue := survey.findings[pair].residue):
            survey.accuse(pair, _fault(residue, costs[pair]))
    first = survey.bad()[0]
    blamed = outcome.blaming(first, find_culprit(survey.pairs, survey.context, first, is_fused=False))
    return blamed.doubted(f"Rounding ruins the model: the port has {ruin}.")


def _fault(residue: Residue, cost: float) -> Fault:
    effect = f"add {share(residue.added)}, which alone moves the outputs by {share(cost)}"
    if 2 * residue.clipped**2 > residue.added**2:
        fix = "Calibrate again, on frames like these and with their preprocessing."
        return Fault(f"the values that its range cuts off {effect}", "clipping", fix)
    if residue.weight_format.endswith(PER_TENSOR) and residue.added > 2 * residue.coarseness:
        fix = "Quantize the weights per channel, or keep the layers at fault in float."
        return Fault(f"its weights, which share one scale, {effect}", "coarse-quantization", fix)
    fix = "Keep the layers at fault in float, or give them more bits."
    return Fault(f"its rounded values {effect}", "coarse-quantization", fix)
