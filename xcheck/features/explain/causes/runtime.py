"""Causes inside the runtime."""

import numpy as np

from xcheck.features.explain.case import Case
from xcheck.features.explain.cause import Cause, Observation
from xcheck.features.explain.distance import QUANTIZATION, ROUNDING
from xcheck.features.explain.remedy import Remedy, Wording, rerun_port
from xcheck.features.explain.result import Finding
from xcheck.features.explain.theory import Theory
from xcheck.numerics.values import flat, spaced
from xcheck.records.errors import counted
from xcheck.records.tensors import Array, Tensors

_FRAMES = 64
_LARGEST_FLOAT16 = 65504
_PROBED_FRAMES = 6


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


class WrongLayer(Cause):
    """One op, or its weights. Final outputs cannot show this, so it takes both sides' intermediate tensors."""

    id = "layer"
    order = 60

    def conclude(self, case: Case, errors: Array) -> Finding | None:
        is_kernel_noise = case.port.is_same_model and case.is_quantized(Theory()) and errors.mean() < QUANTIZATION
        found = case.port.bad_layer() if case.port.bad_layer and not is_kernel_noise else None
        if found is None:
            return None
        tensor, op_type = found.tensor, found.op_type
        return Finding(
            self.id,
            True,
            f"goes wrong at the {op_type} that gives {tensor}",
            "Layer by layer, that is the first op whose inputs agree with the reference's and whose output does not.",
            f"Check the weights, attributes and quantization of the {op_type} that gives {tensor}, or run that op on "
            "the CPU. `xcheck layers --extract FOLDER` writes it as a model of its own.",
            {"tensor": tensor, "op_type": op_type},
            error_without=float(errors.mean()),
        )

    def obstacle(self, case: Case) -> str | None:
        return None if case.port.has_layers() else "the layers were not compared"
