from xcheck.diagnosis.case import Case
from xcheck.diagnosis.noise import QUANTIZATION, ROUNDING
from xcheck.diagnosis.remedy import Remedy, Wording, rerun_port
from xcheck.diagnosis.theory import Theory
from xcheck.diagnosis.values import spaced
from xcheck.records.explanation import Finding
from xcheck.records.tensors import Array

_FRAMES = 64


class Saturation(Remedy):
    """Sums of u8 x s8 products that are held in 16 bits."""

    id = "saturation"
    order = 11
    share = 0.85  # the precise mode changes nothing else, so a smaller gain is proof enough
    wording = Wording(
        "loses accuracy because its int8 products saturate, as they do on x86 CPUs without VNNI",
        "Or quantize the weights to 7 bits (reduce_range), or use a CPU with VNNI.",
    )

    def conclude(self, case: Case, errors: Array) -> Finding | None:
        """A gain that noise half hides still counts where the layers show a wrong op: that op is what saturates."""
        options, rows = case.port.remedies.get(self.id), spaced(case.rows, _FRAMES)
        if options is None or errors.mean() <= ROUNDING or not (case.port.bad_layer and case.port.bad_layer()):
            return None
        cured = rerun_port(case, options, rows)
        if cured is None:
            return None
        before, after = case.errors(Theory(), rows), cured.errors(Theory(), rows)
        if after.mean() > min(self.share * before.mean(), QUANTIZATION):
            return None
        return self._finding(options, before, after, is_quantized=True)
