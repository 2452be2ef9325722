import numpy as np

from xcheck.diagnosis.case import Case
from xcheck.diagnosis.cause import Cause, Observation
from xcheck.diagnosis.noise import QUANTIZATION, ROUNDING
from xcheck.diagnosis.theory import Theory
from xcheck.records.errors import some
from xcheck.records.explanation import Finding
from xcheck.records.tensors import Array

_LONGEST_PERIOD = 128
_LEAST_T = 5.0


class BatchPosition(Cause):
    """The error follows the frame's index modulo n. Even batches choose n and the slots, and odd ones confirm them."""

    id = "batch-position"
    order = 40

    def observe(self, case: Case, lead: Theory) -> Observation | None:
        rows = case.covered([lead], case.rows)
        errors, positions = np.minimum(case.errors(lead, rows), 2), case.positions[rows]
        noise = QUANTIZATION if case.is_quantized(lead) else ROUNDING
        best: tuple[float, int, Array] | None = None
        for period in range(2, min(_LONGEST_PERIOD, len(rows) // 3) + 1) if errors.max() > noise else ():
            is_choosing = positions // period % 2 == 0
            slots = _bad_slots(errors[is_choosing], positions[is_choosing], period)
            is_bad = np.isin(positions % period, slots)
            bad, good = errors[is_bad & ~is_choosing], errors[~is_bad & ~is_choosing]
            if _stands_out(bad, good, noise):
                unexplained = np.var(errors - np.where(is_bad, errors[is_bad].mean(), errors[~is_bad].mean()))
                if best is None or unexplained < 0.9 * best[0]:  # a multiple of the period fits no better
                    best = float(unexplained), period, slots
        if best is None:
            return None
        is_bad = np.isin(positions % best[1], best[2])
        finding = self._finding(best[1], best[2].tolist(), errors[is_bad], errors[~is_bad])
        return Observation(finding, case.narrowed(rows[~is_bad]))

    def _finding(self, period: int, slots: list[int], bad: Array, good: Array) -> Finding:
        return Finding(
            self.id,
            True,
            f"is wrong only in {'slots' if len(slots) > 1 else 'slot'} {some(slots, 8)} of every {period} frames, "
            "counted from 0",
            f"The mean error is {bad.mean():.2g} on the {len(bad):,} frames in those slots, and {good.mean():.2g} on "
            f"the other {len(good):,}. The pattern was chosen on every second batch, and holds on the rest.",
            f"Run the port with a batch size of 1 to confirm. Then check, for a batch of {period}, the offset of each "
            "frame in the input and output buffers, and that the model was built for that batch size.",
            {"period": period, "slots": slots},
            len(bad) + len(good),
            error=float(good.mean()),
            error_without=float(bad.mean()),
        )


def _bad_slots(errors: Array, positions: Array, period: int) -> Array:
    counts = np.bincount(positions % period, minlength=period)
    means = np.bincount(positions % period, errors, period) / counts
    known = np.sort(means[counts > 0])
    if len(known) < 2:
        return np.array([], int)
    sizes = np.log(known + ROUNDING)
    splits = np.arange(1, len(known))
    below = np.cumsum(sizes)[:-1]
    apart = ((sizes.sum() - below) / splits[::-1] - below / splits) ** 2 * splits * splits[::-1]  # Otsu's rule
    return np.flatnonzero(means > known[apart.argmax()])


def _stands_out(bad: Array, good: Array, noise: float) -> bool:
    if min(len(bad), len(good)) < 3 or bad.mean() <= 1.5 * noise or good.mean() > 0.7 * bad.mean():
        return False
    if good.max() <= ROUNDING and np.mean(bad > 2 * ROUNDING) > 0.9 and len(bad) + len(good) >= 10:
        return True
    uncertainty = np.sqrt(bad.var(ddof=1) / len(bad) + np.concatenate([bad, good]).var() / min(len(bad), len(good)) / 2)
    return bool(bad.mean() - good.mean() >= _LEAST_T * uncertainty)
