import dataclasses
from collections.abc import Iterator

import numpy as np

from xcheck.diagnosis.case import Case, take
from xcheck.diagnosis.cause import Cause, Sample
from xcheck.diagnosis.outputs import differing
from xcheck.diagnosis.theory import Stage, Step, Theory
from xcheck.diagnosis.values import flat
from xcheck.records.errors import counted
from xcheck.records.tensors import Array

_OUTPUT_LAGS = (-1, 1, -2, 2, -3, 3, -4, 4)
_NEAR = 16  # every lag up to this is tried; a longer one must show in the best matches


class FrameShift(Cause):
    """Results that lag or lead their inputs, from the start or from a dropped frame on."""

    id = "frame-shift"

    def on_frames(self, case: Case) -> Iterator[Step]:
        yardstick, rows = case.yardstick(Theory()), np.sort(case.rows)
        lags = [-1, 1]  # the usual ones, which a second fault may hide
        if yardstick.fits:
            ours, theirs = (_unit(yardstick.features(side)) for side in (case.reference, take(case.observed, rows)))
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
                if misses[lag] < 0.5 * np.abs(theirs - ours).mean():
                    yield self._output_shifted(case, name, lag)

    def _output_shifted(self, case: Case, name: str, lag: int) -> Step:
        whole = self._shifted(lag, 0, "")
        return dataclasses.replace(
            whole,
            stage=Stage.OUTPUT_MEMORY,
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
        return np.where(each == 0, later + 0.03 * np.abs(later).max(), later)  # from the start, if in doubt

    def _shifted(self, lag: int, start: int, name: str) -> Step:
        frames, since = counted(abs(lag), "frame"), f", from about frame {name} on" * bool(start)
        cure = (
            "Wait for each inference to finish before reading its output, and do not record warm-up runs"
            if lag < 0
            else "Look for a result that is dropped, or an input buffer that is refilled before the inference reads it"
        )
        return self.step(
            Stage.FRAMES,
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
    return np.asarray(centered / (np.linalg.norm(centered, axis=1, keepdims=True) + 1e-30))
