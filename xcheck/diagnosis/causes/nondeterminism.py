import numpy as np

from xcheck.diagnosis.case import Case, take
from xcheck.diagnosis.cause import Cause, Observation
from xcheck.diagnosis.noise import EXACT, noise_limit
from xcheck.diagnosis.remedy import CANNOT_RUN_PORT
from xcheck.diagnosis.search import representative
from xcheck.diagnosis.theory import Theory
from xcheck.records.errors import counted
from xcheck.records.explanation import Finding
from xcheck.records.tensors import Array, Tensors

_FRAMES = 12
_LEAST_SHARE = 0.1  # of the port's error, below which its own variation explains nothing


class Nondeterminism(Cause):
    """The port differs from itself: in the repeats that it stored, or in two new runs."""

    id = "nondeterminism"
    order = 10

    def observe(self, case: Case, lead: Theory) -> Observation | None:
        rows = case.rows if case.port.repeats else representative(case, Theory(), case.rows, _FRAMES)
        error, yardstick = case.error(Theory(), rows), case.yardstick(Theory())
        passes = self._passes(case, rows) if error > EXACT or case.port.repeats else []
        if len(passes) < 2:
            return None
        changes = np.max([yardstick.errors(passes[0], other) for other in passes[1:]], axis=0)
        changed = changes > EXACT
        if not yardstick.fits or not changed.any() or changes.mean() < _LEAST_SHARE * error:
            return None
        finding = Finding(
            self.id,
            True,
            "differs from itself from one run to the next",
            f"Over {len(passes)} runs on the same inputs, {changed.sum():,} of {counted(len(rows), 'frame')} changed. "
            f"The mean error between runs is {changes.mean():.2g}, and against the reference {error:.2g}.",
            "Run the port on one thread (-o threads=1) to test for a race. Look for memory that is read before it is "
            "written, state kept between frames, and dropout or random ops left in the model.",
            frames=len(rows),
            error=float(changes.mean()),
            error_without=error,
        )
        is_all = error <= 2 * changes.mean() + noise_limit(case.is_quantized(lead))
        return Observation(finding, None if is_all else case)

    def obstacle(self, case: Case) -> str | None:
        return None if case.port.run or case.port.repeats else CANNOT_RUN_PORT

    def _passes(self, case: Case, rows: Array) -> list[Tensors]:
        if case.port.repeats:
            return [take(outputs, rows) for outputs in (case.observed, *case.port.repeats)]
        runs = [case.port.run({}, rows) for _ in range(2)] if case.port.run else []
        return [outputs for outputs in runs if outputs is not None]
