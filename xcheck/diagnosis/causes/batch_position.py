import numpy as np

from xcheck.diagnosis.case import Case
from xcheck.diagnosis.cause import Cause, Observation
from xcheck.diagnosis.noise import DECISIVE, QUANTIZATION, ROUNDING
from xcheck.diagnosis.theory import Theory
from xcheck.diagnosis.values import flat
from xcheck.records.errors import some
from xcheck.records.explanation import Finding
from xcheck.records.tensors import Array, Tensors

_LONGEST_PERIOD = 128
_LEAST_T = 5.0
_MOST_SHARE = 0.7  # of the error in the bad slots that the others may have


class BatchPosition(Cause):
    """The error follows the frame's index modulo n. Even batches choose n and the slots, and odd ones confirm them."""

    id = "batch-position"
    order = 40

    def observe(self, case: Case, lead: Theory) -> Observation | None:
        # A slot that repeats another looks like a shift, so the frames are first taken as they come.
        theories = {theory.key: theory for theory in (Theory(), Theory(lead.on_outputs), lead)}
        blank = _is_blank(case.observed, case.rows) & ~_is_blank(case.reference, case.rows)
        signals = [(case.rows, blank.astype(float), ROUNDING)]
        for theory in theories.values():
            rows, noise = case.covered([theory], case.rows), QUANTIZATION if case.is_quantized(theory) else ROUNDING
            signals.append((rows, np.minimum(case.errors(theory, rows), 2), noise))
        for rows, errors, noise in signals:
            if pattern := _pattern(errors, case.positions[rows], noise):
                is_bad = np.isin(case.positions[rows] % pattern[0], pattern[1])
                if errors[~is_bad].mean() > _most_share(*pattern) * errors[is_bad].mean():
                    continue  # it stood out on half of the batches only, as one of many periods may by chance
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


def _most_share(period: int, slots: list[int]) -> float:
    """A real fault spoils neighboring slots. Scattered ones have so many forms that chance finds a faint one."""
    runs = sum((slot - 1) % period not in slots for slot in slots)
    return _MOST_SHARE if runs <= 1 else DECISIVE


def _is_blank(outputs: Tensors, rows: Array) -> Array:
    return np.asarray(~np.any([flat(values)[rows].any(axis=1) for values in outputs.values()], axis=0))


def _pattern(errors: Array, positions: Array, noise: float) -> tuple[int, list[int]] | None:
    """The period and the bad slots that account best for the errors, if any do."""
    best: tuple[float, int, Array] | None = None
    for period in range(2, min(_LONGEST_PERIOD, len(errors) // 3) + 1) if errors.max() > 2 * noise else ():
        is_choosing = positions // period % 2 == 0
        slots = _bad_slots(errors[is_choosing], positions[is_choosing], period)
        is_bad = np.isin(positions % period, slots)
        if _stands_out(errors[is_bad & ~is_choosing], errors[~is_bad & ~is_choosing], noise):
            unexplained = np.var(errors - np.where(is_bad, errors[is_bad].mean(), errors[~is_bad].mean()))
            if best is None or unexplained < 0.8 * best[0]:  # a multiple of the period fits no better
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
    sizes = np.log(known + ROUNDING)
    splits = np.arange(1, len(known))
    below = np.cumsum(sizes)[:-1]
    apart = ((sizes.sum() - below) / splits[::-1] - below / splits) ** 2 * splits * splits[::-1]  # Otsu's rule
    return np.flatnonzero(means > known[apart.argmax()])


def _stands_out(bad: Array, good: Array, noise: float) -> bool:
    if min(len(bad), len(good)) < 3 or bad.mean() <= 2 * noise or good.mean() > _MOST_SHARE * bad.mean():
        return False
    if good.max() <= ROUNDING and np.mean(bad > 2 * ROUNDING) > 0.9 and len(bad) + len(good) >= 10:
        return True
    uncertainty = np.sqrt(bad.var(ddof=1) / len(bad) + np.concatenate([bad, good]).var() / min(len(bad), len(good)) / 2)
    return bool(bad.mean() - good.mean() >= _LEAST_T * uncertainty)
