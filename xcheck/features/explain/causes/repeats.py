"""A side that differs from itself: in the repeats that it stored, or in two new runs."""

import numpy as np

from xcheck.features.explain.case import FEW_FRAMES, Case, Party, representative, take
from xcheck.features.explain.cause import Cause, Observation
from xcheck.features.explain.result import Finding
from xcheck.features.explain.rules import LIMITS, is_noise
from xcheck.features.explain.theory import Theory
from xcheck.records.errors import counted


class _Unsteady(Cause):
    what: str
    fix: str

    def side(self, case: Case) -> Party:
        raise NotImplementedError

    def observe(self, case: Case, lead: Theory) -> Observation | None:
        side = self.side(case)
        rows = case.rows if side.repeats else representative(case, Theory(), case.rows, FEW_FRAMES // 2)
        error, distance = case.error(Theory(), rows), case.distance(Theory())
        passes = [take(outputs, rows) for outputs in (side.outputs, *side.repeats)]
        if not side.repeats and side.runner and error > LIMITS.exact:
            passes = [outputs for outputs in (side.runner.run(rows), side.runner.run(rows)) if outputs is not None]
        if len(passes) < 2 or not distance.fits:
            return None
        changes = np.max([distance.errors(passes[0], other) for other in passes[1:]], axis=0)
        if changes.max() <= LIMITS.exact or changes.mean() < LIMITS.least_share * error:
            return None
        evidence = (
            f"Over {len(passes)} runs on the same inputs, {np.sum(changes > LIMITS.exact):,} of "
            f"{counted(len(rows), 'frame')} changed. The mean error between runs is {changes.mean():.2g}, and between "
            f"the two sides {error:.2g}."
        )
        change = float(changes.mean())
        finding = Finding(
            self.id, True, self.what, evidence, self.fix, frames=len(rows), error=change, error_without=error
        )
        # Nothing can be tested on a reference that does not repeat.
        is_all = side is case.a or is_noise(error, change) or is_noise(error, change + case.noise().level)
        return Observation(finding, None if is_all else case)

    def obstacle(self, case: Case) -> str | None:
        side = self.side(case)
        name = "reference" if side is case.a else "port"
        return None if side.runner or side.repeats else f"the {name} cannot be run again"


class UnsteadyReference(_Unsteady):
    id = "reference"
    what = "is held against a reference that differs from itself from one run to the next"
    fix = "Mend the reference first. Export it in evaluation mode, without dropout, sampling or other random ops."

    def side(self, case: Case) -> Party:
        return case.a


class Nondeterminism(_Unsteady):
    id = "nondeterminism"
    what = "differs from itself from one run to the next"
    fix = (
        "Run the port on one thread (-o threads=1) to test for a race. Look for memory that is read before it is "
        "written, state kept between frames, and dropout or random ops left in the model."
    )

    def side(self, case: Case) -> Party:
        return case.b
