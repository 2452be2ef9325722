"""The reference may be the faulty side: an op of it is random, or its runtime is wrong."""

import dataclasses
import math
from typing import Literal

from xcheck.features.layers.culprit import Culprit
from xcheck.features.layers.judge import Fault, share
from xcheck.features.layers.limits import JUMP, SAME_RECORD
from xcheck.features.layers.pairs import Scope
from xcheck.features.layers.search import Probe, SearchResult, exceeds_drift, output_change, search
from xcheck.features.layers.sides import Side
from xcheck.features.layers.survey import LayerFinding, Survey
from xcheck.graphs import Op
from xcheck.numerics.errors import relative_error


def blame_unsteady_op(outcome: SearchResult, side: Side, twice: Side) -> SearchResult:
    """`twice` holds two runs of that side on one frame. An earlier bad layer stays the first."""
    survey = outcome.survey
    gaps = ((point, relative_error(*twice.values(point)[:2])) for point in twice.points if point.shape[0] > 1)
    point, gap = next(((point, gap) for point, gap in gaps if gap > SAME_RECORD), (None, 0.0))
    letter: Literal["a", "b"] = "a" if side is survey.pairs.a else "b"
    if point is None or point.op is None or (finding := _layer_holding(survey, point.op, letter)) is None:
        return outcome
    reason = f"on the same frame it gives other values from run to run ({share(gap)} apart)"
    fix = "Export the model in inference mode, without dropout or sampling, and reset any state between frames."
    survey.accuse(finding.pair, Fault(reason, fix=fix, side=letter))
    if (first := survey.bad()[0]).pair is not finding.pair:
        return outcome
    return outcome.blaming(first, Culprit(point.op, None) if letter == "a" else Culprit(None, point.op))


def check_reference(outcome: SearchResult, probe: Probe | None, *, is_foreign: bool) -> SearchResult:
    """B follows A's ops, as xcheck runs them. If the outputs still differ, A's own runtime may not follow them.

    `probe` runs A again, and `is_foreign` says that it does so on another runtime than the one that runs single ops.
    """
    survey, context = outcome.survey, outcome.survey.context
    if context is None or not outcome.is_clear:
        return outcome
    a = survey.pairs.a
    is_changed = probe is not None and exceeds_drift(output_change(a, probe([])), survey)
    if not (is_foreign or is_changed or _is_unaccounted(outcome)):
        return outcome
    scope = Scope({point.name: point.name for point in a.outputs()}, False, survey.pairs.scope.masks)
    twin = Side(a.captured, a.graph, ends=a.ends)
    mirror = search(a, twin, scope, context.executor, context.executor, probe if is_changed else None, None)
    wrong, culprit = mirror.first_bad, mirror.culprit
    finding = _layer_holding(survey, culprit.a, "a") if culprit and culprit.a else None
    added = wrong.residue.added if wrong and wrong.residue else math.inf
    # Where B has A's values, two runtimes agree, and the one that runs single ops is outvoted.
    if wrong and wrong.fault and culprit and finding and (mirror.is_fused or 2 * finding.error > added):
        departs = f"its runtime is {share(added)} off the op run alone, which the port agrees with"
        reason = departs if wrong.fault.cause == "layer" and wrong.residue else wrong.fault.reason
        survey.accuse(finding.pair, dataclasses.replace(wrong.fault, reason=reason, side="a"))
        blamed = outcome.blaming(survey.findings[finding.pair], dataclasses.replace(culprit, b=None))
        return dataclasses.replace(blamed, is_fused=mirror.is_fused, mirror=mirror)
    if is_changed:
        return outcome.doubted("Exposing the reference's tensors changed its outputs. Suspect a graph optimization.")
    if _is_unaccounted(outcome, mirror):
        return outcome.doubted(
            f"The outputs differ by {share(survey.output_error())}, which is more than the layers account for."
        )
    return outcome


def _is_unaccounted(outcome: SearchResult, *others: SearchResult) -> bool:
    accounted = sum(found.total_cost() for found in (outcome, *others))
    return outcome.survey.output_error() > JUMP * accounted + SAME_RECORD


def _layer_holding(survey: Survey, op: Op, letter: Literal["a", "b"]) -> LayerFinding | None:
    pairs = survey.pairs
    spans = ((f, pairs.span_a(f.pair.a) if letter == "a" else pairs.span_b(f.pair.b)) for f in survey.findings.values())
    return next((finding for finding, span in spans if op in span.ops), None)
