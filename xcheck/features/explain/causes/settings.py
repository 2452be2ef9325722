"""Causes that go away when the port is run again with another setting."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from xcheck.features.explain.case import FEW_FRAMES, Case, representative, take
from xcheck.features.explain.cause import Cause, Observation
from xcheck.features.explain.result import Finding
from xcheck.features.explain.rules import LIMITS, is_cured, is_noise
from xcheck.features.explain.theory import Site, Step, Theory, Variant
from xcheck.numerics.values import flat, spaced
from xcheck.records.errors import counted
from xcheck.records.tensors import Array, Tensors

_LARGEST_FLOAT16 = float(np.finfo(np.float16).max)
_BATCH_SIZES = (2, 4, 8, 16, 32)


class _Remedy(Cause):
    """Nothing is chosen here, so every frame may confirm it."""

    what: str
    advice: str  # follows the setting
    least_share = LIMITS.major_share

    def variant(self, case: Case) -> Variant | None:
        engine = case.b.runner.pipeline.engine if case.b.runner else None
        options = engine.adapter.remedies(engine.options).get(self.id) if engine else None
        return Variant(options) if options else None

    def is_harmless(self, case: Case, error: float) -> bool:
        """Whether the port is sound, even if the setting would bring it nearer."""
        return error <= LIMITS.usual_float16

    def observe(self, case: Case, lead: Theory) -> Observation | None:
        # The lead may only be making up for this very fault, so the port is first taken as it is.
        plain = self._cure(case, Theory())
        return plain if not lead.steps or (plain and plain.rest is None) else self._cure(case, lead)

    def obstacle(self, case: Case) -> str | None:
        if case.b.runner is None:
            return "the port cannot be run again"
        if not (variant := self.variant(case)):
            return "the port's runtime has no switch for it"
        return "the port failed with the switch for it" if repr(variant.options) in case.b.runner.failures else None

    def _cure(self, case: Case, lead: Theory) -> Observation | None:
        variant, rows = self.variant(case), representative(case, lead, case.rows, 3 * FEW_FRAMES)
        before, first = case.errors(lead, rows), rows[: LIMITS.fewest_frames]
        if variant is None or not len(rows) or self.is_harmless(case, float(before.mean())):
            return None
        glance = case.rerun(first, variant.options, variant.batch_size)
        if glance is None or glance.error(lead, first) >= case.error(lead, first) - LIMITS.exact:
            return None
        cured = case.rerun(rows, variant.options, variant.batch_size)
        if cured is None:
            return None
        after = cured.errors(lead, rows)
        if not is_cured(before, after, self.least_share, lambda: bool((report := case.layers()) and report.first_bad)):
            return None
        is_all = not lead.steps and is_noise(float(after.mean()), cured.noise().level)
        return Observation(self._finding(variant, before, after), None if is_all else cured.narrowed(np.sort(rows)))

    def _finding(self, variant: Variant, before: Array, after: Array) -> Finding:
        flags = " ".join(f"-o {key}={value}" for key, value in variant.options.items()) or "--batch-size 1"
        limit = max(LIMITS.noise_margin * float(np.median(after)), LIMITS.exact)
        evidence = (
            f"Run again with {flags}, the port is nearer to the reference on {np.sum(after < before)} of "
            f"{counted(len(after), 'frame')}. The mean error falls from {before.mean():.2g} to {after.mean():.2g}."
        )
        setting: Mapping[str, Any] = {"options": dict(variant.options)} if variant.options else {"batch_size": 1}
        counts = len(after), int(np.sum(after <= limit)), int(np.sum(before <= limit))
        errors = float(after.mean()), float(before.mean())
        fix = f"Run the port with {flags}. {self.advice}"
        return Finding(self.id, True, self.what, evidence, fix, dict(setting), *counts, *errors)


class Fusion(_Remedy):
    """A graph optimization that changes the result."""

    id = "fusion"
    what = "is broken by one of its runtime's optimizations"
    advice = "Then report it to the runtime's makers; `xcheck layers --extract FOLDER` cuts out the op."

    def is_harmless(self, case: Case, error: float) -> bool:
        """Fused int8 kernels round differently from plain ones, and are no less right."""
        if case.is_one_quantized_model:  # its other kernels are no yardstick here, as they may have this very fault
            return error <= LIMITS.usual_int8
        return is_noise(error, case.noise().level) if case.is_quantized else super().is_harmless(case, error)


class Saturation(_Remedy):
    """Sums of u8 x s8 products that are held in 16 bits."""

    id = "saturation"
    what = "loses accuracy because its int8 products saturate, as they do on x86 CPUs without VNNI"
    advice = "Or quantize the weights to 7 bits (reduce_range), or use a CPU with VNNI."
    least_share = LIMITS.major_share / 2  # the precise mode changes nothing else

    def is_harmless(self, case: Case, error: float) -> bool:
        return not case.is_quantized or super().is_harmless(case, error)


class BatchDependence(_Remedy):
    """A frame's result depends on the others in its batch."""

    id = "batch-dependence"
    what = "gives a frame a result that depends on the other frames in its batch"
    advice = "Dynamic quantization, batch normalization in training mode and a reduction over the first axis do this."
    least_share = LIMITS.least_share

    def variant(self, case: Case) -> Variant | None:
        return Variant(batch_size=1) if case.b.runner and case.b.runner.pipeline.batch_size > 1 else None

    def on_model(self, case: Case) -> Iterator[Step]:
        runner, rows = case.a.runner, case.rows[:2]
        if runner is None or runner.session.fixed_batch_size or self.variant(case):
            return
        own = runner.pipeline.batch_size
        other = runner.run(rows, batch_size=1 if own > 1 else _BATCH_SIZES[1])
        if other and case.distance(Theory()).errors(take(case.reference, rows), other).max() > LIMITS.usual_float16:
            for size in {1, *_BATCH_SIZES} - {own}:
                yield self.step(
                    Site.MODEL,
                    f"runs in batches of {size} and the reference in batches of {own}, and a frame's result depends "
                    "on the others in its batch",
                    f"in batches of {size}",
                    f"Run both sides with a batch size of 1. {self.advice}",
                    parameters={"batch_size": size},
                    variant=Variant(batch_size=size),
                )

    def obstacle(self, case: Case) -> str | None:
        return None if case.a.runner or case.b.runner else "the port cannot be run again"


class Overflow(_Remedy):
    """NaN or infinity where the reference has none. Activations beyond float16's range confirm it."""

    id = "overflow"
    what = "overflows the range of float16"
    advice = "Or keep only the layers with large values in float32."

    def observe(self, case: Case, lead: Theory) -> Observation | None:
        if not len(broken := not_finite(case)):
            return None
        if cured := super().observe(case, lead):
            return cured
        finding = self._measured(case, broken)
        is_shown = finding is not None and finding.confirmed
        return Observation(finding, case.narrowed(np.setdiff1d(case.rows, broken))) if finding and is_shown else None

    def conclude(self, case: Case, errors: Array) -> Finding | None:
        return self._measured(case, broken) if len(broken := not_finite(case)) else None

    def obstacle(self, case: Case) -> str | None:
        return None

    def _measured(self, case: Case, broken: Array) -> Finding | None:
        if case.b.experiment.precision not in (None, "float16"):
            return None
        probed = spaced(broken, LIMITS.fewest_to_clear)
        peaks = _peaks(case, probed)
        tensor, peak = max(peaks, key=lambda peak: peak[1])
        over = sum(size > _LARGEST_FLOAT16 for _, size in peaks)
        evidence = f"The port gives NaN or infinity on {len(broken):,} of {counted(len(case.rows), 'frame')} read. "
        if is_confirmed := over > len(peaks) / 2:
            evidence += f"On {over} of {len(peaks)} of them, the reference passes 65504: {tensor} reaches {peak:,.0f}."
            fix = f"Keep the layers around {tensor} in float32 or bfloat16, or scale their weights down."
        else:
            evidence += f"But no value above 65504 was seen in the reference there; the largest is {peak:.4g}."
            fix = "Run the port in float32 to confirm. A sum inside an op can overflow though no tensor does."
        what = self.what if is_confirmed else "gives NaN or infinity, as an overflow of float16 would"
        parameters = {"first_frame": case.names[broken[0]], "tensor": tensor, "peak": peak}
        return Finding(self.id, is_confirmed, what, evidence, fix, parameters, len(broken))


def _peaks(case: Case, rows: Array) -> list[tuple[str, float]]:
    """Each row's largest activation. A size that is the same for other frames is a constant, such as a mask's."""
    runner = case.a.runner
    if runner is None or runner.graph is None:
        return [
            max(((name, float(np.abs(v[row]).max())) for name, v in case.reference.items()), key=_size) for row in rows
        ]
    others = spaced(np.arange(len(case.names)), LIMITS.fewest_frames)
    ranges = runner.ranges(runner.graph.activations(), np.concatenate([rows, others]))
    sizes = {name: np.array([max(-one[name][0], one[name][1]) for one in ranges]) for name in ranges[0]}
    large = {name: values[values > _LARGEST_FLOAT16] for name, values in sizes.items()}
    is_constant = {name: len(values) > 2 and np.allclose(values, values[0]) for name, values in large.items()}
    varying = {name: values for name, values in sizes.items() if not is_constant[name]} or {"": np.zeros(len(rows))}
    return [max(((name, float(v[place])) for name, v in varying.items()), key=_size) for place in range(len(rows))]


def _size(peak: tuple[str, float]) -> float:
    return peak[1]


def not_finite(case: Case) -> Array:
    """The rows at which only the port has NaN or infinity."""
    return np.asarray(case.rows[(_is_finite(case.reference) & ~_is_finite(case.observed))[case.rows]])


def _is_finite(outputs: Tensors) -> Array:
    return np.asarray(np.all([np.isfinite(flat(values)).all(axis=1) for values in outputs.values()], axis=0))
