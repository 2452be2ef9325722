"""Causes that show in which frames are wrong."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from xcheck.features.explain.case import FEW_FRAMES, Case, take
from xcheck.features.explain.cause import Cause, Observation, Sample, differing
from xcheck.features.explain.result import Finding
from xcheck.features.explain.rules import LIMITS, is_noise, is_significant, stands_out
from xcheck.features.explain.theory import Site, Step, Theory
from xcheck.numerics.statistics import paired_t
from xcheck.numerics.values import flat, spaced
from xcheck.records.errors import counted, some
from xcheck.records.tensors import Array, Tensors

_OUTPUT_LAGS = (-1, 1, -2, 2, -3, 3, -4, 4)
_NEAR = 16  # every lag up to this is tried; a longer one must show in the best matches
_LONGEST_PERIOD = 128
_FIX = (
    "Check the status that each inference returns, that the input buffer is filled anew for every frame, and that "
    "the output is copied out after the inference, not kept as a pointer into a buffer that is reused."
)


class FrameShift(Cause):
    """Results that lag or lead their inputs, from the start or from a dropped frame on."""

    id = "frame-shift"

    def on_frames(self, case: Case) -> Iterator[Step]:
        distance, rows = case.distance(Theory()), np.sort(case.rows)
        lags = [-1, 1]  # the usual ones, which a second fault may hide
        if distance.fits:
            ours, theirs = (_unit(distance.features(side)) for side in (case.reference, take(case.observed, rows)))
            likeness = theirs @ ours.T
            best, counts = np.unique(case.positions[likeness.argmax(axis=1)] - case.positions[rows], return_counts=True)
            tried = {*range(-_NEAR, _NEAR + 1), *best[np.argsort(-counts)[:4]].tolist()} - {0}
            gains = {lag: self._gains(case, rows, likeness, lag) for lag in sorted(tried, key=abs)}
            lag = max(gains, key=lambda lag: gains[lag].max())
            lags.append(lag)
            if start := int(gains[lag].argmax()):
                yield self._shifted(lag, int(case.positions[rows[start]]), case.names[rows[start]])
        yield from (self._shifted(lag, 0, "") for lag in dict.fromkeys(lags))

    def on_outputs(self, case: Case, sample: Sample) -> Iterator[Step]:
        """One of several outputs that is read too early, or too late."""
        for name, ours, theirs in differing(sample) if len(sample.predicted) > 1 else ():
            if case.observed[name].size == case.reference[name].size:
                misses = {lag: np.abs(_moved(case, name, lag, sample.rows) - ours).mean() for lag in _OUTPUT_LAGS}
                lag = min(misses, key=misses.__getitem__)
                if misses[lag] < LIMITS.major_share * np.abs(theirs - ours).mean():
                    yield self._output_shifted(case, name, lag)

    def _output_shifted(self, case: Case, name: str, lag: int) -> Step:
        whole = self._shifted(lag, 0, "")
        return dataclasses.replace(
            whole,
            site=Site.OUTPUT_MEMORY,
            what=whole.what.replace("the result", f"the {name}"),
            trial=f"with its {name} shifted by {abs(lag)}",
            target=name,
            source=None,
            repair=lambda observed, rows: {**observed, name: _moved(case, name, lag, rows)},
        )

    def _gains(self, case: Case, rows: Array, likeness: Array, lag: int) -> Array:
        """How much more alike the frames become if the lag holds from each row on."""
        sources, each = case.sources(Theory((self._shifted(lag, 0, ""),)), rows), np.arange(len(rows))
        gains = np.where(sources >= 0, likeness[each, sources] - likeness[each, rows], 0)
        later = np.cumsum(gains[::-1])[::-1]
        return np.where(
            each == 0, later + LIMITS.least_share * np.abs(later).max(), later
        )  # from the start, if in doubt

    def _shifted(self, lag: int, start: int, name: str) -> Step:
        frames, since = counted(abs(lag), "frame"), f", from about frame {name} on" * bool(start)
        cure = (
            "Wait for each inference to finish before reading its output, and do not record warm-up runs"
            if lag < 0
            else "Look for a result that is dropped, or an input buffer that is refilled before the inference reads it"
        )
        return self.step(
            Site.FRAMES,
            f"gives each frame the result of the one {frames} {'earlier' if lag < 0 else 'later'}{since}",
            f"with its frames shifted by {abs(lag)}",
            f"The port's results {'lag' if lag < 0 else 'lead'} their inputs by {frames}. {cure}.",
            parameters={"shift": lag, "start": start},
            source=lambda positions: np.where(positions >= start, positions + lag, positions),
        )


def _moved(case: Case, name: str, lag: int, rows: Array) -> Array:
    """The port's answers to these rows' inputs. One that is not in the sample counts as right."""
    wanted = case.positions[rows] - lag
    found = np.searchsorted(case.positions, wanted).clip(0, len(case.positions) - 1)
    answers = case.reference[name][rows]
    is_known = (case.positions[found] == wanted)[:, None]
    return np.where(is_known, flat(case.observed[name][found]), flat(answers)).reshape(answers.shape)


def _unit(features: Array) -> Array:
    """Rows whose product is their correlation, which no gain or offset on one side changes."""
    centered = features - features.mean(axis=0)
    return np.asarray(centered / np.linalg.norm(centered, axis=1, keepdims=True).clip(LIMITS.exact))


class BatchPosition(Cause):
    """The error follows the frame's index modulo n. Even batches choose n and the slots, and odd ones confirm them."""

    id = "batch-position"

    def observe(self, case: Case, lead: Theory) -> Observation | None:
        # A slot that repeats another looks like a shift, so the frames are first taken as they come.
        theories = {theory.key: theory for theory in (Theory(), Theory(lead.on_outputs), lead)}
        blank = _is_blank(case.observed, case.rows) & ~_is_blank(case.reference, case.rows)
        signals = [(case.rows, blank.astype(float))]
        for theory in theories.values():
            rows = case.covered([theory], case.rows)
            signals.append((rows, case.errors(theory, rows)))
        for rows, errors in signals:
            if pattern := _pattern(errors, case.positions[rows]):
                is_bad = np.isin(case.positions[rows] % pattern[0], pattern[1])
                finding = self._finding(*pattern, errors[is_bad], errors[~is_bad], is_blank=errors is signals[0][1])
                return Observation(finding, case.narrowed(rows[~is_bad]))
        return None

    def _finding(self, period: int, slots: list[int], bad: Array, good: Array, is_blank: bool) -> Finding:
        measure = "share of outputs that are all zeros" if is_blank else "mean error"
        return Finding(
            self.id,
            True,
            f"is wrong in {'slots' if len(slots) > 1 else 'slot'} {some(slots, 8)} of every {period} frames, "
            "counted from 0",
            f"The {measure} is {bad.mean():.2g} on the {len(bad):,} frames in those slots, and {good.mean():.2g} on "
            f"the other {len(good):,}. The pattern was chosen on every second batch, and holds on the rest.",
            f"Run the port with a batch size of 1 to confirm. Then check, for a batch of {period}, the offset of each "
            "frame in the input and output buffers, and that the model was built for that batch size.",
            {"period": period, "slots": slots},
            len(bad) + len(good),
            error=float(good.mean()),
            error_without=float(bad.mean()),
        )


def _is_blank(outputs: Tensors, rows: Array) -> Array:
    return np.asarray(~np.any([flat(values)[rows].any(axis=1) for values in outputs.values()], axis=0))


def _pattern(errors: Array, positions: Array) -> tuple[int, list[int]] | None:
    """The period and the bad slots that account best for the errors, if any do."""
    best: tuple[float, int, Array] | None = None
    periods = range(2, min(_LONGEST_PERIOD, len(errors) // 3) + 1)
    for period in periods if errors.max(initial=0) > LIMITS.usual_float16 else ():
        is_choosing = positions // period % 2 == 0
        slots = _bad_slots(errors[is_choosing], positions[is_choosing], period)
        is_bad = np.isin(positions % period, slots)
        # Short periods are the usual ones, so they get the larger share of the chance.
        if stands_out(errors[is_bad & ~is_choosing], errors[~is_bad & ~is_choosing], period):
            unexplained = np.var(errors - np.where(is_bad, errors[is_bad].mean(), errors[~is_bad].mean()))
            if best is None or unexplained < LIMITS.major_share * best[0]:  # a multiple of the period fits no better
                best = float(unexplained), period, slots
    if best is None:
        return None
    _, period, slots = best
    period = next(n for n in range(2, period + 1) if period % n == 0 and set((slots + n) % period) == set(slots))
    return period, np.unique(slots % period).tolist()


def _bad_slots(errors: Array, positions: Array, period: int) -> Array:
    counts = np.bincount(positions % period, minlength=period)
    means = np.bincount(positions % period, errors, period) / counts
    known = np.sort(means[counts > 0])
    if len(known) < 2:
        return np.array([], int)
    sizes = np.log(known + LIMITS.usual_float16)
    splits = np.arange(1, len(known))
    below = np.cumsum(sizes)[:-1]
    apart = ((sizes.sum() - below) / splits[::-1] - below / splits) ** 2 * splits * splits[::-1]  # Otsu's rule
    return np.flatnonzero(means > known[apart.argmax()])


class StuckOutput(Cause):
    """The port repeats itself while the reference changes.

    A port that is stuck from the start may only be fed badly, so that case waits until the search has failed.
    """

    id = "stuck-output"

    def observe(self, case: Case, lead: Theory) -> Observation | None:
        run = _stuck_rows(case)
        rest = np.setdiff1d(case.rows, run)
        if len(run) and len(rest) >= LIMITS.fewest_frames:
            # A port that lags or leads repeats its first or last result. Only sound frames beside it rule that out.
            is_edge = len(run) <= _NEAR and (run[0] == case.rows[0] or run[-1] == case.rows[-1])
            is_doubtful = is_edge and not is_noise(case.error(Theory(), rest), case.noise().level)
            return Observation(self._finding(case, run, is_doubtful), case.narrowed(rest))
        if len(run) and case.error(Theory(), run[:1]) <= case.noise().level:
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
            Site.OUTPUT_MEMORY,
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
            len(run) >= LIMITS.fewest_frames and not is_doubtful,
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
    is_tail = len(run) >= min(len(case.rows), LIMITS.fewest_frames) > 2 and run[0] == case.rows[-len(run)]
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
        rate = (repeats.sum() - len(run) + 2) / (len(rows) - len(run) + 2)  # of repeats elsewhere
        is_chance = len(rows) * rate ** (len(run) - 1) > LIMITS.significance
        some, distance = spaced(run, 4 * FEW_FRAMES), case.distance(Theory())
        if distance.fits and not (is_chance and len(rows) - len(run) >= LIMITS.fewest_frames):
            change = distance.errors(take(case.reference, some), take(case.reference, np.roll(some, 1))).mean()
            if min(change, case.error(Theory(), some)) > case.noise().level:
                return run
    return rows[:0]


class State(Cause):
    """What the port computed for one frame lingers in the next."""

    id = "state"

    def observe(self, case: Case, lead: Theory) -> Observation | None:
        rows, distance = case.rows, case.distance(Theory())
        errors, leftover = case.errors(Theory(), rows), case.error(lead, rows)
        if len(rows) < LIMITS.fewest_to_clear or not distance.fits or leftover <= LIMITS.usual_float16:
            return None
        ours, theirs = distance.features(case.reference), distance.features(case.observed)
        is_first_exact = case.positions[rows[0]] == 0 and errors[0] <= LIMITS.exact
        is_alone = is_first_exact and np.mean(errors[1:] > LIMITS.exact) > 1 - LIMITS.least_share
        # A coarse output, such as two saturated scores, is exact now and then by chance.
        is_alone &= not is_first_exact or np.sum((theirs[rows] == theirs[rows[0]]).all(axis=1)) == 1
        # An exact frame proves something only where the others miss by far more than rounding ever does.
        is_alone &= not is_noise(float(np.median(errors)), LIMITS.usual_float16)
        if "frame-shift" in lead.causes and is_noise(leftover, case.noise().level):
            return None
        before, after = (case.rows_at(case.positions[rows] + step) for step in (-1, 1))
        inner = (before >= 0) & (after >= 0)
        # The next frame is the control: in a video, or in sorted data, it is as alike as the one before.
        residuals = (theirs - ours)[rows[inner]]
        t = (
            paired_t(np.sum(_unit(residuals) * (ours[before[inner]] - ours[after[inner]]), axis=1))
            if inner.any()
            else 0
        )
        own = np.sum(_unit(theirs)[rows[inner]] * (ours[rows[inner]] - ours[after[inner]]), axis=1)
        is_carried = is_significant(t, len(own), len(rows)) and is_significant(paired_t(own), len(own))
        if not is_carried and not (is_alone and "frame-shift" not in lead.causes):
            return None
        evidence = ["Only the first frame is exact."] * bool(is_alone)
        evidence += [
            f"A frame's error points to the frame before it, and not to the one after (t = {t:.2g})."
        ] * is_carried
        finding = Finding(
            self.id,
            is_carried or len(rows) * LIMITS.least_share >= 2,
            "carries state from one frame to the next",
            f"{' '.join(evidence)} The mean error is {errors.mean():.2g} on {counted(len(rows), 'frame')}.",
            "Reset the port's state before each frame: recurrent layers, variable tensors, and any smoothing or "
            "buffer that is added to. In LiteRT that is reset_all_variables().",
            frames=len(rows),
            error_without=float(errors.mean()),
        )
        return Observation(finding)
