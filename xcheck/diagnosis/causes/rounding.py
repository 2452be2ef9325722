from xcheck.diagnosis.case import Case, take
from xcheck.diagnosis.cause import Cause
from xcheck.diagnosis.noise import (
    DECISIVE,
    EXACT,
    FEWEST_TO_CLEAR,
    QUANTIZATION,
    ROUGH_QUANTIZATION,
    ROUNDING,
    outliers,
)
from xcheck.diagnosis.remedy import rerun_port
from xcheck.diagnosis.theory import Theory
from xcheck.diagnosis.values import looks_quantized, spaced
from xcheck.records.errors import counted
from xcheck.records.explanation import Finding
from xcheck.records.tensors import Array

_FRAMES = 16
_MOST_CONFIRMED = QUANTIZATION / 2  # sound 8-bit kernels are about 0.04 apart; beyond this, one of them may be wrong
_MARGIN = 2.0  # kernels of other makers round further apart than those of one runtime
_ROUGH_MARGIN = 1.25
_BIAS_SHARE = 0.4  # sound kernels stay near 0.2


class Rounding(Cause):
    """The same model on another valid kernel."""

    id = "rounding"
    order = 70

    def conclude(self, case: Case, errors: Array) -> Finding | None:
        error = float(errors.mean())
        measured = f"The mean error is {error:.2g} on {counted(len(errors), 'frame')}"
        if not case.looks_quantized and error <= ROUNDING and errors.max() <= 10 * ROUNDING:
            return self._finding(case, f"{measured}, which float16 arithmetic stays within.", errors)
        is_alike = not case.looks_quantized or any(map(looks_quantized, case.reference.values()))
        is_rough = error > ROUGH_QUANTIZATION  # a sound detector can be: boxes of nearly one score trade places
        if case.form.ranks or not is_alike or (is_rough and case.form.is_classifier) or outliers(errors, True).any():
            return None
        rows, yardstick = spaced(case.rows, _FRAMES), case.yardstick(Theory())
        others = case.rerun.equivalents(rows) if case.rerun else []
        own = max((yardstick.errors(take(case.reference, rows), other).mean() for other in others), default=0.0)
        if own > 10 * EXACT and case.error(Theory(), rows) <= (_ROUGH_MARGIN if is_rough else _MARGIN) * own:
            return self._finding(case, f"{measured}. The reference's own kernels are {own:.2g} apart.", errors)
        if case.port.is_same_model and case.looks_quantized and error <= QUANTIZATION:
            return self._finding(case, f"{measured}, and both sides ran the same quantized model.", errors)
        return None

    def _finding(self, case: Case, evidence: str, errors: Array) -> Finding:
        error, (bias, by_chance) = float(errors.mean()), case.bias()
        is_noise = error <= ROUNDING or (bias <= error * (_BIAS_SHARE + by_chance) and len(errors) >= FEWEST_TO_CLEAR)
        doubt = _from_optimizations(case) if error > ROUNDING else ""
        return Finding(
            self.id,
            error <= _MOST_CONFIRMED and is_noise and not doubt,
            "differs from the reference only by rounding",
            evidence + doubt,
            "No fault was found. To judge the port by the reference's own noise, run `xcheck calibrate` on the "
            "reference and add --calibrated to `xcheck compare`.",
            frames=len(errors),
            error=error,
        )


def _from_optimizations(case: Case) -> str:
    options, rows = case.port.remedies.get("fusion"), spaced(case.rows, _FRAMES)
    plain = rerun_port(case, options, rows) if options else None
    if plain is None or plain.error(Theory(), rows) > DECISIVE * case.error(Theory(), rows):
        return ""
    return " It goes away with the port's optimizations off: fused kernels round otherwise, but so would a small fault."
