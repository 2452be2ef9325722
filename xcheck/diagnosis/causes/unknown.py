import numpy as np

from xcheck.diagnosis.case import Case
from xcheck.diagnosis.cause import Cause
from xcheck.diagnosis.noise import noise_limit
from xcheck.diagnosis.theory import Theory
from xcheck.diagnosis.values import flat
from xcheck.records.errors import counted
from xcheck.records.explanation import Finding
from xcheck.records.tensors import Array


class Unknown(Cause):
    """Nothing else is supported by the evidence."""

    id = "unknown"
    order = 100

    def conclude(self, case: Case, errors: Array) -> Finding:
        limit, worst = noise_limit(case.is_quantized(Theory())), case.names[case.rows[errors.argmax()]]
        evidence = (
            f"The error is above noise ({limit}) on {np.sum(errors > limit):,} of {counted(len(errors), 'frame')}, "
            f"with a mean of {errors.mean():.2g}; the worst is {worst}. No cause that was tried reproduces the port."
        )
        for name, values in case.reference.items():
            if (own := flat(values).shape[1]) != (theirs := flat(case.observed[name]).shape[1]):
                evidence = (
                    f"The output {name} has {own:,} values per frame in the reference, and {theirs:,} in the port."
                )
        return Finding(
            self.id,
            False,
            "differs from the reference for a reason that is unknown",
            evidence,
            "Feed the port the reference's exact tensors (`xcheck inputs`): if it then agrees, the fault is "
            "in its preprocessing. If not, dump its layers on the device, import them, and run `xcheck layers`.",
            {"worst_frame": worst},
            len(errors),
            error_without=float(errors.mean()),
        )
