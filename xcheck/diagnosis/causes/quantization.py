import numpy as np

from xcheck.diagnosis.case import Case
from xcheck.diagnosis.cause import Cause
from xcheck.diagnosis.noise import QUANTIZATION, ROUGH_QUANTIZATION, outliers
from xcheck.diagnosis.theory import Theory
from xcheck.diagnosis.values import spaced
from xcheck.records.errors import counted
from xcheck.records.explanation import Finding
from xcheck.records.tensors import Array


class Quantization(Cause):
    """What is left when a side is quantized, the error is small and unbiased, and no fault fits better."""

    id = "quantization"
    order = 80

    def conclude(self, case: Case, errors: Array) -> Finding | None:
        error = float(errors.mean())
        if not case.is_quantized(Theory()) or error > ROUGH_QUANTIZATION or outliers(errors, True).any():
            return None
        bias = float(np.linalg.norm(case.residuals(Theory(), spaced(case.rows, 256)).mean(axis=0)))
        if bias > QUANTIZATION:
            return None
        is_confirmed = case.rerun is not None and error <= QUANTIZATION and not case.form.ranks
        return Finding(
            self.id,
            is_confirmed,
            "differs from the reference by the noise of quantization",
            f"The mean error is {error:.2g} on {counted(len(errors), 'frame')}, of which {bias:.2g} is common to all; "
            f"sound 8-bit models reach {QUANTIZATION}. No fault that was tried fits better.",
            "Nothing is broken. Judge the port by its accuracy, or with --baseline in `xcheck compare`. To lower the "
            "noise, quantize per channel, calibrate on more data, or keep the layers that `xcheck layers` ranks first "
            "in float.",
            {"bias": bias},
            len(errors),
            error=error,
        )
