from xcheck.diagnosis.case import Case
from xcheck.diagnosis.noise import QUANTIZATION, ROUNDING
from xcheck.diagnosis.remedy import Remedy, Wording
from xcheck.diagnosis.theory import Theory


class Fusion(Remedy):
    """A graph optimization that changes the result."""

    id = "fusion"
    order = 12
    wording = Wording(
        "is broken by one of its runtime's optimizations",
        "Then report it to the runtime's makers; `xcheck layers --extract FOLDER` cuts out the op.",
    )

    def harmless(self, case: Case, lead: Theory) -> float:
        # Fused int8 kernels round differently from plain ones, and are no less right.
        if not case.is_quantized(lead):
            return ROUNDING
        return QUANTIZATION if case.port.is_same_model else 1.5 * QUANTIZATION
