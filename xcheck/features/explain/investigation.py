"""The order of the work: facts, then the search and its test, then the layers, and symptoms last."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from xcheck.features.explain.case import FEW_FRAMES, Case
from xcheck.features.explain.causes import CAUSES
from xcheck.features.explain.evidence import Tested, put_to_the_test
from xcheck.features.explain.result import HEALTHY_CAUSES, Finding, Trial
from xcheck.features.explain.rules import LIMITS, is_noise, share_removed
from xcheck.features.explain.search import Search
from xcheck.features.explain.theory import Theory
from xcheck.numerics.values import spaced
from xcheck.records.tensors import Array


@dataclass(frozen=True)
class Diagnosis:
    findings: tuple[Finding, ...]
    explains_part: tuple[Finding, ...] = ()
    ruled_out: tuple[str, ...] = ()
    untested: dict[str, str] = field(default_factory=dict)
    trials: tuple[Trial, ...] = ()


@np.errstate(all="ignore")  # broken ports give NaN and infinity, and the distance expects them
def investigate(case: Case) -> Diagnosis:
    seen, search = _observe(case)
    if search is None:
        return Diagnosis(tuple(finding for finding, _ in seen))
    tested = put_to_the_test(search, search.recorded())
    if tested.standings != {"reproduces"}:
        tested = put_to_the_test(search, search.run())
    case = search.case
    findings = [finding for finding, rows in seen if not _accounts_for(case, tested, rows)]
    if _is_settled(case, tested):
        return _diagnosis(search, [*findings, *tested.findings], ())
    conclusion = _conclusion(case)
    if tested.suspect and conclusion.cause in HEALTHY_CAUSES:
        doubt = f"Yet it may be that the port {tested.suspect.what}: more frames or a baseline would tell."
        advice = conclusion.fix.removeprefix("No fault was found. ")
        parameters = {**conclusion.parameters, "suspect": tested.suspect.cause}
        conclusion = dataclasses.replace(conclusion, confirmed=False, fix=f"{doubt} {advice}", parameters=parameters)
    if conclusion.cause == "unknown" and tested.findings and _share(case, tested) >= LIMITS.major_share:
        rest = dataclasses.replace(conclusion, summary="also differs in a way that no known cause explains")
        return _diagnosis(search, [*findings, *tested.findings, rest], ())
    if findings and conclusion.cause == "unknown":
        findings.append(dataclasses.replace(conclusion, summary="also differs in a way that no known cause explains"))
    elif not findings or conclusion.cause not in HEALTHY_CAUSES:
        findings.append(conclusion)
    parts = [dataclasses.replace(f, confirmed=False) for f in tested.findings if f.cause != conclusion.cause]
    return _diagnosis(search, findings, parts)


def _observe(case: Case) -> tuple[list[tuple[Finding, Array]], Search | None]:
    """Findings with the rows that each sets aside, and a search of what they leave, if they leave anything."""
    seen, search = [], Search(case)
    for cause in CAUSES:
        if observation := cause.observe(search.case, search.leads[0]):
            rest = observation.rest
            is_subset = rest is not None and rest.observed is search.case.observed
            seen.append(
                (
                    observation.finding,
                    np.setdiff1d(search.case.rows, rest.rows) if rest and is_subset else case.rows[:0],
                )
            )
            if rest is None or not len(rest.rows):
                return seen, None
            search = Search(dataclasses.replace(rest, compare_layers=None))  # they would show this fault again
    return seen, search


def _is_settled(case: Case, tested: Tested) -> bool:
    """An inexact theory can mimic a wrong layer, so where the layers can be compared they have the last word."""
    if not tested.findings or "explains part" in tested.standings:
        return False
    is_evident = all(step.is_recorded for step in tested.theory.steps) or _share(case, tested) >= LIMITS.decisive_share
    is_inside = any(step.variant or step.decode for step in tested.theory.steps)
    if is_evident and not is_inside:
        return True
    report = case.layers()
    return (
        report is None
        or report.first_bad is None
        or bool(report.input_differences)
        or (not is_inside and not any(step.is_fitted for step in tested.theory.steps) and not tested.theory.on_inputs)
    )


def _share(case: Case, tested: Tested) -> float:
    before = max((evidence.error_unexplained for evidence in tested.evidence.values()), default=0)
    return share_removed(tested.findings[0].error or 0, before) if tested.evidence else 1.0


def _accounts_for(case: Case, tested: Tested, aside: Array) -> bool:
    """Whether a specific cause also reproduces the frames that a general one had set aside."""
    if not tested.reproduces or not len(aside):
        return False
    return is_noise(case.error(tested.theory, spaced(aside, FEW_FRAMES)), tested.findings[0].error or 0)


def _conclusion(case: Case) -> Finding:
    errors = case.errors(Theory(), case.rows)
    return next(found for cause in CAUSES if (found := cause.conclude(case, errors)))


def _trials(search: Search) -> list[Trial]:
    best: dict[frozenset[str], Trial] = {}
    for theory in (Theory(), *search.tried):
        if len(theory.steps) <= 1 and theory.causes not in best:
            cause, trial = (theory.steps[0].cause, theory.steps[0].trial) if theory.steps else ("none", "as it is")
            best[theory.causes] = Trial(cause, trial, search.case.error(theory, search.telling))
    return sorted(best.values(), key=lambda trial: trial.error)


def _diagnosis(search: Search, findings: Sequence[Finding], parts: Sequence[Finding]) -> Diagnosis:
    """A cause is ruled out only if the evidence is against it: it is no nearer, or another reproduces the port."""
    case, trials = search.case, _trials(search)
    named = {finding.cause for finding in (*findings, *parts)}
    others = [cause for cause in CAUSES if cause.id not in {*named, *HEALTHY_CAUSES, "unknown"}]
    untested = {cause.id: why for cause in others if (why := cause.obstacle(case))}
    if not all(finding.confirmed and finding.cause not in HEALTHY_CAUSES for finding in findings):
        plain = next(trial.error for trial in trials if trial.cause == "none")
        nearer = {trial.cause for trial in trials if share_removed(trial.error, plain) > LIMITS.least_share}
        for cause in others:
            if cause.id in nearer or len(case.rows) < LIMITS.fewest_to_clear:
                untested.setdefault(cause.id, "these frames do not settle it")
    ruled_out = sorted(cause.id for cause in others if cause.id not in untested)
    findings = [finding for finding in findings if finding.cause not in HEALTHY_CAUSES] or findings
    ordered = sorted(findings, key=lambda finding: (finding.cause == "unknown", not finding.confirmed))
    return Diagnosis(tuple(ordered), tuple(parts), tuple(ruled_out), untested, tuple(trials))
