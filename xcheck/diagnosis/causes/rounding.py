from xcheck.diagnosis.case import Case, take
from xcheck.diagnosis.cause import Cause
from xcheck.diagnosis.noise import EXACT, QUANTIZATION, ROUGH_QUANTIZATION, ROUNDING, outliers
from xcheck.diagnosis.theory import Theory
from xcheck.diagnosis.values import looks_quantized, spaced
from xcheck.records.errors import counted
from xcheck.records.explanation import Finding
from xcheck.records.tensors import Array

_FRAMES = 16
_MOST_CONFIRMED = QUANTIZATION / 2  # sound 8-bit kernels are about 0.04 apart; beyond this, one of them may be wrong
_MARGIN = 2.0  # kernels of other makers round further apart than those of one runtime
_ROUGH_MARGIN = 1.25


class Rounding(Cause):
    """The same model on another valid kernel."""

    id = "rounding"
    order = 70

    def conclude(self, case: Case, errors: Array) -> Finding | None:
        error = float(errors.mean())
        measured = f"The mean error is {error:.2g} on {counted(len(errors), 'frame')}"
        if not case.looks_quantized and error <= ROUNDING and errors.max() <= 10 * ROUNDING:
            return self._finding(f"{measured}, which float16 arithmetic stays within.", errors)
        is_alike = not case.looks_quantized or any(map(looks_quantized, case.reference.values()))
        is_rough = error > ROUGH_QUANTIZATION  # a sound detector can be: boxes of nearly one score trade places
        if case.form.ranks or not is_alike or (is_rough and case.form.is_classifier) or outliers(errors, True).any():
            return None
        rows, yardstick = spaced(case.rows, _FRAMES), case.yardstick(Theory())
        others = case.rerun.equivalents(rows) if case.rerun else []
        own = max((yardstick.errors(take(case.reference, rows), other).mean() for other in others), default=0.0)
        if own > 10 * EXACT and case.error(Theory(), rows) <= (_ROUGH_MARGIN if is_rough else _MARGIN) * own:
            return self._finding(f"{measured}. The reference's own kernels are {own:.2g} apart.", errors)
        if case.port.is_same_model and case.looks_quantized and error <= QUANTIZATION:
            return self._finding(f"{measured}, and both sides ran the same quantized model.", errors)
        return None

    def _finding(self, evidence: str, errors: Array) -> Finding:
        return Finding(
            self.id,
            bool(errors.mean() <= _MOST_CONFIRMED),
            "differs from the reference only by rounding",
            evidence,
            "Nothing to fix in the port. To judge it by the reference's own noise, run `xcheck calibrate` on the "
            "reference and add --calibrated to `xcheck compare`.",
            frames=len(errors),
            error=float(errors.mean()),
        )
