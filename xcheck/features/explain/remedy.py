"""Runs the port again with a setting changed, to see whether the difference goes away."""

from dataclasses import dataclass

import numpy as np

from xcheck.features.explain.case import Case, Options, representative
from xcheck.features.explain.cause import Cause, Observation
from xcheck.features.explain.distance import ROUNDING, beats, noise_limit, tolerance
from xcheck.features.explain.result import Finding
from xcheck.features.explain.theory import Theory
from xcheck.records.errors import counted
from xcheck.records.tensors import Array

_FIRST_LOOK, _FRAMES = 4, 40
CANNOT_RUN_PORT = "the port cannot be run again"


@dataclass(frozen=True)
class Wording:
    what: str
    advice: str  # follows the setting


class Remedy(Cause):
    """A cause that a runtime can switch off. Nothing is chosen here, so every frame may confirm it."""

    wording: Wording
    share = 0.7  # of the error, at most, that the setting may leave

    def harmless(self, case: Case, lead: Theory) -> float:
        """The error up to which the port is sound, even if the setting would lower it."""
        return ROUNDING

    def observe(self, case: Case, lead: Theory) -> Observation | None:
        # The lead may only be making up for this very fault, so the port is first taken as it is.
        plain = self._cure(case, Theory())
        if not lead.steps or (plain and plain.rest is None):
            return plain
        return self._cure(case, lead)

    def _cure(self, case: Case, lead: Theory) -> Observation | None:
        options = case.port.remedies.get(self.id)
        rows = representative(case, lead, case.rows, _FRAMES)
        before = case.errors(lead, rows)
        if options is None or before.mean() <= self.harmless(case, lead):
            return None
        first = rerun_port(case, options, rows[:_FIRST_LOOK])
        if first is None or first.errors(lead, rows[:_FIRST_LOOK]).mean() > 0.97 * before[:_FIRST_LOOK].mean():
            return None
        cured = rerun_port(case, options, rows)
        if cured is None or not beats(after := cured.errors(lead, rows), before, self.share):
            return None
        is_quantized = case.is_quantized(lead)
        is_cured = not lead.steps and after.mean() <= noise_limit(is_quantized)
        rest = None if is_cured else cured.narrowed(np.sort(rows))
        return Observation(self._finding(options, before, after, is_quantized), rest)

    def obstacle(self, case: Case) -> str | None:
        if case.port.run is None:
            return CANNOT_RUN_PORT
        if self.id not in case.port.remedies:
            return "the port's runtime has no switch for it"
        return "the port failed with the switch for it" if case.port.has_failed(case.port.remedies[self.id]) else None

    def _finding(self, options: Options, before: Array, after: Array, is_quantized: bool) -> Finding:
        flags = " ".join(f"-o {key}={value}" for key, value in options.items())
        limit = tolerance(after, is_quantized)
        hits, misses = int(np.sum(after <= limit)), int(np.sum(before <= limit))
        evidence = (
            f"Run again with {flags}, the port matches the reference on {hits} of {counted(len(after), 'frame')}; "
            f"as it is, {misses}. The mean error falls from {before.mean():.2g} to {after.mean():.2g}."
        )
        fix = f"Run the port with {flags}. {self.wording.advice}"
        counts = (len(after), hits, misses, float(after.mean()), float(before.mean()))
        return Finding(self.id, True, self.wording.what, evidence, fix, {"options": dict(options)}, *counts)


def rerun_port(case: Case, options: Options, rows: Array) -> Case | None:
    """The case, with the outputs of a new run of the port at these rows."""
    fresh = case.port.run(options, rows) if case.port.run else None
    if fresh is None:
        return None
    observed = {name: values.copy() for name, values in case.observed.items()}
    for name, values in observed.items():
        values[rows] = fresh[name]
    return case.narrowed(case.rows, observed)
