import numpy as np

from xcheck.diagnosis.case import Case
from xcheck.diagnosis.cause import Cause
from xcheck.diagnosis.noise import FEWEST_TO_CLEAR, QUANTIZATION, ROUGH_QUANTIZATION, outliers
from xcheck.diagnosis.theory import Theory
from xcheck.records.errors import counted, some
from xcheck.records.explanation import Finding
from xcheck.records.tensors import Array

_BIAS_SHARE = 0.15
# A frame with this error, at this many times the upper quartile, is garbage. Sound models' worst stay below 0.6.
_GARBAGE, _GARBAGE_RATIO = 0.8, 4
_MOST_GARBAGE = 0.02  # of the frames; fewer may be the tail of a large experiment
_TO_LOWER_NOISE = (
    "To lower the noise, quantize per channel, calibrate on more data, or keep the layers that `xcheck layers` ranks "
    "first in float."
)


class Quantization(Cause):
    """What is left when a side is quantized, the error is small and unbiased, and no fault fits better."""

    id = "quantization"
    order = 80

    def conclude(self, case: Case, errors: Array) -> Finding | None:
        error, has_sound_layers = float(errors.mean()), case.port.has_layers()
        if error > ROUGH_QUANTIZATION or not (case.looks_quantized or case.port.has_quantized_weights()):
            return None
        is_garbage = (errors > max(_GARBAGE, _GARBAGE_RATIO * np.quantile(errors, 0.75))) & (not case.form.ranks)
        if is_garbage.mean() > _MOST_GARBAGE or (is_garbage & outliers(errors, is_quantized=True)).any():
            return None
        bias, by_chance = case.bias()
        is_unbiased = bias <= error * (_BIAS_SHARE + by_chance)
        # Frames that hardly differ make any error look large, though it is a small part of the values.
        is_magnified = not case.form.is_classifier and case.yardstick(Theory()).own_variety < 0.7
        if error > QUANTIZATION and not (is_unbiased or is_magnified or has_sound_layers):
            return None
        is_confirmed = has_sound_layers or (case.rerun is not None and error <= QUANTIZATION and not case.form.ranks)
        is_confirmed = is_confirmed and not is_garbage.any() and len(errors) >= FEWEST_TO_CLEAR
        if has_sound_layers:
            support = "No layer adds more than quantization accounts for"
        else:
            support = f"Sound 8-bit models stay below {QUANTIZATION}, and rough ones below {ROUGH_QUANTIZATION}"
        garbage = [case.names[row] for row in case.rows[is_garbage]]
        caveat = f" But it does not account for {some(garbage)}." if garbage else ""
        clearance = "Nothing was found broken." if is_confirmed else "A small fault could hide in this much noise."
        return Finding(
            self.id,
            is_confirmed,
            "differs from the reference by the noise of quantization",
            f"The mean error is {error:.2g} on {counted(len(errors), 'frame')}, of which {bias:.2g} is common to all. "
            f"{support}, and no fault that was tried fits better.{caveat}",
            f"{clearance} Judge the port by its accuracy, or with --baseline in `xcheck compare`. {_TO_LOWER_NOISE}",
            {"bias": bias},
            len(errors),
            error=error,
        )
