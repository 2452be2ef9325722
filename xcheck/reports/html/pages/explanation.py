"""The cause, and how much better it fits than the others that were tried."""

import math

from xcheck.records.explanation import Explanation
from xcheck.reports.html.blocks import Bar, BarRow, Bars, Page, Part
from xcheck.reports.views.explanation import document
from xcheck.reports.words import number

_BLOCKS_PER_FINDING = 3
_CAPTION = "With each cause applied to the reference: 0 is a match, and 1 is the distance between unrelated frames."


def page(result: Explanation) -> Page:
    parts: list[Part] = list(document(result))
    parts.insert(_BLOCKS_PER_FINDING * len(result.findings), _trials(result))
    return Page("explain", f"{result.b} against {result.a}", parts)


def _trials(result: Explanation) -> Bars:
    trials = [trial for trial in result.trials if math.isfinite(trial.error)]
    longest, found = max([1.0, *(trial.error for trial in trials)]), {finding.cause for finding in result.findings}
    rows = [
        BarRow(
            trial.trial if trial.cause == "none" else trial.cause,
            [Bar(trial.error / longest, number(trial.error), "b" if trial.cause in found else "other")],
            is_marked=trial.cause in found,
        )
        for trial in trials
    ]
    return Bars(("cause", "error left"), rows, "What was tried", _CAPTION)
