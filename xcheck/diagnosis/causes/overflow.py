import numpy as np

from xcheck.diagnosis.case import Case
from xcheck.diagnosis.cause import Observation
from xcheck.diagnosis.remedy import Remedy, Wording
from xcheck.diagnosis.theory import Theory
from xcheck.diagnosis.values import flat, spaced
from xcheck.records.errors import counted
from xcheck.records.explanation import Finding
from xcheck.records.tensors import Array, Tensors

_LARGEST_FLOAT16 = 65504
_PROBED_FRAMES = 6


class Overflow(Remedy):
    """NaN or infinity where the reference has none. Activations beyond float16's range confirm it."""

    id = "overflow"
    order = 20
    wording = Wording("overflows the range of float16", "Or keep only the layers with large values in float32.")

    def observe(self, case: Case, lead: Theory) -> Observation | None:
        rows = case.rows
        predicted, observed = case.pair(Theory(), rows)
        is_broken = ~_is_finite(observed) & _is_finite(predicted)
        if not is_broken.any() or self._is_misread(case, lead):
            return None
        if cured := super().observe(case, lead):
            return cured
        finding = self._observed(case, rows[is_broken], len(rows))
        if not finding.confirmed and case.port.bad_layer and case.port.bad_layer():
            return None  # an op makes them from sound values, which `layer` reports
        return Observation(finding, case.narrowed(rows[~is_broken]))

    def obstacle(self, case: Case) -> str | None:
        return None

    def _is_misread(self, case: Case, lead: Theory) -> bool:
        """Bytes in the wrong order give NaN too."""
        return "output-dtype" in lead.causes and case.error(lead, case.rows) < 0.6

    def _observed(self, case: Case, broken: Array, total: int) -> Finding:
        probed = spaced(broken, _PROBED_FRAMES)
        peaks = case.rerun.peaks(probed) if case.rerun else []
        peaks = peaks or [
            max(((name, float(np.abs(v[row]).max())) for name, v in case.reference.items()), key=lambda peak: peak[1])
            for row in probed
        ]
        tensor, peak = max(peaks, key=lambda peak: peak[1])
        over = sum(size > _LARGEST_FLOAT16 for _, size in peaks)
        evidence = f"The port gives NaN or infinity on {len(broken):,} of {counted(total, 'frame')} read. "
        if is_confirmed := over > len(peaks) / 2:
            evidence += f"On {over} of {len(peaks)} of them, the reference passes 65504: {tensor} reaches {peak:,.0f}."
            fix = f"Keep the layers around {tensor} in float32 or bfloat16, or scale their weights down."
        else:
            evidence += f"But no value above 65504 was seen in the reference there; the largest is {peak:.4g}."
            fix = "Run the port in float32 to confirm. A sum inside an op can overflow though no tensor does."
        return Finding(
            self.id,
            is_confirmed,
            self.wording.what if is_confirmed else "gives NaN or infinity, as an overflow of float16 would",
            evidence,
            fix,
            {"first_frame": case.names[broken[0]], "tensor": tensor, "peak": peak},
            len(broken),
        )


def _is_finite(outputs: Tensors) -> Array:
    return np.asarray(np.all([np.isfinite(flat(values)).all(axis=1) for values in outputs.values()], axis=0))
