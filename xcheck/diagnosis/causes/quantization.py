import numpy as np

from xcheck.diagnosis.case import Case
from xcheck.diagnosis.cause import Cause
from xcheck.diagnosis.noise import QUANTIZATION, ROUGH_QUANTIZATION, outliers
from xcheck.diagnosis.theory import Theory
from xcheck.diagnosis.values import spaced
from xcheck.records.errors import counted
from xcheck.records.explanation import Finding
from xcheck.records.tensors import Array

_BIAS_SHARE = 0.15


class Quantization(Cause):
    """What is left when a side is quantized, the error is small and unbiased, and no fault fits better."""

    id = "quantization"
    order = 80

    def conclude(self, case: Case, errors: Array) -> Finding | None:
        error, has_sound_layers = float(errors.mean()), case.port.has_layers()
        if error > ROUGH_QUANTIZATION or not (case.looks_quantized or case.port.has_quantized_weights()):
            return None
        if not case.form.ranks and outliers(errors, is_quantized=True).any():
            return None
        rows = spaced(case.rows, 256)
        bias = float(np.linalg.norm(case.residuals(Theory(), rows).mean(axis=0)))
        is_unbiased = bias <= error * (_BIAS_SHARE + 1 / np.sqrt(len(rows)))
        # Frames that hardly differ make any error look large, though it is a small part of the values.
        is_magnified = not case.form.is_classifier and case.yardstick(Theory()).own_variety < 0.7
        if error > QUANTIZATION and not (is_unbiased or is_magnified or has_sound_layers):
            return None
        is_confirmed = has_sound_layers or (case.rerun is not None and error <= QUANTIZATION and not case.form.ranks)
        if has_sound_layers:
            support = "No layer adds more than quantization accounts for"
        else:
            support = f"Sound 8-bit models stay below {QUANTIZATION}, and rough ones below {ROUGH_QUANTIZATION}"
        return Finding(
            self.id,
            is_confirmed,
            "differs from the reference by the noise of quantization",
            f"The mean error is {error:.2g} on {counted(len(errors), 'frame')}, of which {bias:.2g} is common to all. "
            f"{support}, and no fault that was tried fits better.",
            "Nothing was found broken. Judge the port by its accuracy, or with --baseline in `xcheck compare`. To "
            "lower the noise, quantize per channel, calibrate on more data, or keep the layers that `xcheck layers` "
            "ranks first in float.",
            {"bias": bias},
            len(errors),
            error=error,
        )
