from collections.abc import Iterator

import numpy as np

from xcheck.diagnosis.case import Case, take
from xcheck.diagnosis.cause import Cause, Observation, Sample
from xcheck.diagnosis.noise import noise_limit
from xcheck.diagnosis.outputs import differing
from xcheck.diagnosis.theory import Stage, Step, Theory
from xcheck.diagnosis.values import flat, spaced
from xcheck.records.errors import counted
from xcheck.records.explanation import Finding
from xcheck.records.tensors import Array, Tensors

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
        """Some of several outputs. Where all are stuck, `observe` and `conclude` say so."""
        starts = {name: _stuck_from(case, name) for name, _, _ in differing(sample) if len(sample.predicted) > 1}
        stuck = {name: start for name, start in starts.items() if start is not None}
        for name, start in stuck.items() if len(stuck) < len(sample.predicted) else ():
            yield self._frozen(case, name, start)

    def _frozen(self, case: Case, name: str, start: int) -> Step:
        last = flat(case.observed[name])[case.rows[-1]]

        def predict(predicted: Tensors, observed: Tensors) -> Tensors:
            ours, theirs = flat(predicted[name]), flat(observed[name])
            if ours.shape != theirs.shape:
                return predicted
            is_stuck = (theirs == last).all(axis=1, keepdims=True)
            return {**predicted, name: np.where(is_stuck, last, ours).reshape(predicted[name].shape)}

        when = "for every frame" if start == case.rows[0] else f"from frame {case.names[start]} on"
        return self.step(
            Stage.OUTPUT_MEMORY,
            f"gives the same {name} {when}",
            "with that output fixed",
            _FIX,
            parameters={"first_frame": case.names[start], "first_position": int(case.positions[start])},
            target=name,
            predict=predict,
        )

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


def _stuck_from(case: Case, name: str) -> int | None:
    """The row from which this output keeps a value that it never had before, while the reference's changes."""
    theirs = flat(case.observed[name])
    run = case.rows[[np.array_equal(theirs[row], theirs[case.rows[-1]]) for row in case.rows]]
    is_tail = len(run) >= min(len(case.rows), _FEWEST_LEFT) > 2 and run[0] == case.rows[-len(run)]
    ours = case.reference[name]
    return int(run[0]) if is_tail and any((ours[row] != ours[run[0]]).any() for row in run) else None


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
