"""The order of the work: what can be observed, then the search, then the general causes."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from xcheck.features.explain.case import Case
from xcheck.features.explain.cause import Observation
from xcheck.features.explain.causes import all_causes
from xcheck.features.explain.confirmation import Confirmation, confirm
from xcheck.features.explain.distance import ROUNDING
from xcheck.features.explain.result import HEALTHY_CAUSES, Finding, Trial
from xcheck.features.explain.search import Search
from xcheck.features.explain.theory import Theory
from xcheck.numerics.values import spaced
from xcheck.records.errors import some
from xcheck.records.tensors import Array


@dataclass(frozen=True)
class Diagnosis:
    findings: tuple[Finding, ...]
    ruled_out: tuple[str, ...]
    untested: dict[str, str]
    trials: tuple[Trial, ...]
    notes: tuple[str, ...]


def investigate(case: Case) -> Diagnosis:
    with np.errstate(all="ignore"):  # broken ports give NaN and infinity, and the yardstick expects them
        seen, search = _observe(case)
        if search is None:
            return _diagnosis(case, [finding for finding, _ in seen], (), ())
        outcome = confirm(search, search.run())
        findings = [finding for finding, rows in seen if not _accounts_for(search.case, outcome, rows)]
        findings += outcome.findings or _conclusion(search.case, {finding.cause for finding in findings})
        return _diagnosis(case, findings, _trials(search), [outcome.remark] if outcome.remark else [])


def _observe(case: Case) -> tuple[list[tuple[Finding, Array]], Search | None]:
    """Findings with the rows that each sets aside, and a search of what they leave, if they leave anything."""
    seen, search = [], Search(case)
    for cause in all_causes():
        observation: Observation | None = cause.observe(search.case, search.leads[0])
        if observation:
            rest = observation.rest
            is_subset = rest is not None and rest.observed is search.case.observed
            aside = np.setdiff1d(search.case.rows, rest.rows) if rest and is_subset else case.rows[:0]
            seen.append((observation.finding, aside))
            if rest is None or not len(rest.rows):
                return seen, None
            search = Search(rest)
    return seen, search


def _accounts_for(case: Case, outcome: Confirmation, aside: Array) -> bool:
    """Whether a specific cause also reproduces the frames that a general one had set aside."""
    if not outcome.findings or not len(aside):
        return False
    return case.error(outcome.theory, spaced(aside, 16)) <= max(2 * (outcome.findings[0].error or 0), ROUNDING)


def _conclusion(case: Case, found_so_far: set[str]) -> list[Finding]:
    errors = case.errors(Theory(), case.rows)
    finding = next(found for cause in all_causes() if (found := cause.conclude(case, errors)))
    if "nondeterminism" in found_so_far and finding.cause == "layer":
        return []  # the op that varies is a wrong op in any one run
    if found_so_far and finding.cause == "unknown":
        return [dataclasses.replace(finding, summary="also differs in a way that no known cause explains")]
    return [] if found_so_far and finding.cause in HEALTHY_CAUSES else [finding]


def _lack(case: Case) -> Finding:
    evidence = "No output of the port has that name or that size, so only the others were compared."
    fix = "Export the port with all of the reference's outputs, and record them all."
    return Finding("unknown", False, f"lacks the output {some(case.port.lacking)}", evidence, fix)


def _trials(search: Search) -> list[Trial]:
    best: dict[frozenset[str], Trial] = {}
    rows = search.telling
    for theory in (Theory(), *search.tried, *search.leads):
        if len(theory.steps) <= 1 and theory.causes not in best:
            cause, trial = (theory.steps[0].cause, theory.steps[0].trial) if theory.steps else ("none", "as it is")
            best[theory.causes] = Trial(cause, trial, search.case.error(theory, rows))
    return sorted(best.values(), key=lambda trial: trial.error)


def _diagnosis(case: Case, findings: Sequence[Finding], trials: Sequence[Trial], notes: Sequence[str]) -> Diagnosis:
    if case.port.lacking:
        findings = [*(finding for finding in findings if finding.cause not in HEALTHY_CAUSES), _lack(case)]
    named = {finding.cause for finding in findings}
    others = [cause for cause in all_causes() if cause.id not in {*named, *HEALTHY_CAUSES, "unknown"}]
    untested = {cause.id: why for cause in others if (why := cause.obstacle(case))}
    ruled_out = sorted(cause.id for cause in others if cause.id not in untested)
    if "none" in named or not trials:  # nothing was left to explain, so nothing else was tried
        ruled_out, untested = [], {}
    ordered = sorted(findings, key=lambda finding: (finding.cause == "unknown", not finding.confirmed))
    return Diagnosis(tuple(ordered), tuple(ruled_out), untested, tuple(trials), tuple(notes))
