from collections.abc import Iterator

import numpy as np

from xcheck.diagnosis.case import Case, take
from xcheck.diagnosis.cause import Cause, Observation, Sample
from xcheck.diagnosis.noise import noise_limit
from xcheck.diagnosis.outputs import differing, predicting
from xcheck.diagnosis.theory import Stage, Step, Theory
from xcheck.diagnosis.values import flat, spaced
from xcheck.records.errors import counted
from xcheck.records.explanation import Finding
from xcheck.records.tensors import Array

_FIX = (
    "Check the status that each inference returns, that the input buffer is filled anew for every frame, and that "
    "the output is copied out after the inference, not kept as a pointer into a buffer that is reused."
)
_FEWEST_LEFT = 4
_LONGEST_EDGE = 16
_CHANCE = 1e-4


class StuckOutput(Cause):
    """The port repeats itself while the reference changes.

    A port that is stuck from the start may only be fed badly, so that case waits until the search has failed.
    """

    id = "stuck-output"
    order = 30

    def observe(self, case: Case, lead: Theory) -> Observation | None:
        run = _stuck_rows(case)
        rest = np.setdiff1d(case.rows, run)
        if len(run) and len(rest) >= _FEWEST_LEFT:
            # A port that lags or leads repeats its first or last result. Only sound frames beside it rule that out.
            is_edge = len(run) <= _LONGEST_EDGE and (run[0] == case.rows[0] or run[-1] == case.rows[-1])
            is_doubtful = is_edge and case.error(Theory(), rest) > noise_limit(case.looks_quantized)
            return Observation(self._finding(case, run, is_doubtful), case.narrowed(rest))
        if len(run) and case.errors(Theory(), run[:1])[0] <= noise_limit(case.is_quantized(lead)) / 2:
            return Observation(self._finding(case, run))  # it repeats a right answer, which no bad input would give
        return None

    def conclude(self, case: Case, errors: Array) -> Finding | None:
        run = _stuck_rows(case)
        return self._finding(case, run) if len(run) > len(case.rows) / 2 else None

    def on_outputs(self, case: Case, sample: Sample) -> Iterator[Step]:
        constant = [(name, theirs) for name, ours, theirs in differing(sample) if _is_stuck(ours, theirs)]
        for name, theirs in constant if len(constant) < len(sample.predicted) else ():
            change = predicting(name, lambda x, value=theirs[0]: np.broadcast_to(value, x.shape))  # type: ignore[misc]
            what = f"gives the same {name} for every frame"
            yield self.step(Stage.OUTPUT_MEMORY, what, "with that output fixed", _FIX, target=name, predict=change)

    def _finding(self, case: Case, run: Array, is_doubtful: bool = False) -> Finding:
        first, is_zero = case.names[run[0]], not any(values[run[0]].any() for values in case.observed.values())
        output = "all zeros" if is_zero else "one and the same output"
        until = "on" if run[-1] == len(case.names) - 1 else f"to {case.names[run[-1]]}"
        return Finding(
            self.id,
            len(run) >= _FEWEST_LEFT and not is_doubtful,
            f"gives {output} {'for every frame' if len(run) == len(case.names) else f'from frame {first} {until}'}",
            f"The port is identical on {counted(len(run), 'frame')} in a row, while the reference changes.",
            _FIX,
            {"first_frame": first, "first_position": int(case.positions[run[0]])},
            len(run),
        )


def _is_stuck(ours: Array, theirs: Array) -> bool:
    return len(ours) > 2 and bool((theirs == theirs[0]).all() and (ours != ours[0]).any())


def _stuck_rows(case: Case) -> Array:
    """The longest run of identical outputs, unless the reference or chance accounts for it."""
    rows = case.rows
    repeats = np.all([(flat(v)[rows[1:]] == flat(v)[rows[:-1]]).all(axis=1) for v in case.observed.values()], axis=0)
    runs = np.split(rows, np.flatnonzero(~repeats) + 1)
    for run in sorted(runs, key=len, reverse=True)[:3]:
        if len(run) < 3:
            break
        rate = (repeats.sum() - len(run) + 1.2) / (len(rows) - len(run) + 2)  # of repeats elsewhere
        is_chance = len(rows) - len(run) >= _FEWEST_LEFT and len(rows) * rate ** (len(run) - 1) > _CHANCE
        some, yardstick = spaced(run, 64), case.yardstick(Theory())
        is_quantized = case.is_quantized(Theory())
        if not is_chance and yardstick.fits:
            change = yardstick.errors(take(case.reference, some), take(case.reference, np.roll(some, 1))).mean()
            limit = noise_limit(is_quantized) / 2
            if change > min(limit, 0.5 * yardstick.own_variety) and case.error(Theory(), some) > limit:
                return run
    return rows[:0]
