"""What is left when no fault is found."""

import numpy as np

from xcheck.features.explain.case import Case, take
from xcheck.features.explain.cause import Cause
from xcheck.features.explain.distance import (
    DECISIVE,
    EXACT,
    FEWEST_TO_CLEAR,
    QUANTIZATION,
    ROUGH_QUANTIZATION,
    ROUNDING,
    noise_limit,
    outliers,
)
from xcheck.features.explain.remedy import rerun_port
from xcheck.features.explain.result import Finding
from xcheck.features.explain.theory import Theory
from xcheck.numerics.values import flat, looks_quantized, spaced
from xcheck.records.errors import counted, some
from xcheck.records.tensors import Array

_FRAMES = 16
_MOST_CONFIRMED = QUANTIZATION / 2  # sound 8-bit kernels are about 0.04 apart; beyond this, one of them may be wrong
_MARGIN = 2.0  # kernels of other makers round further apart than those of one runtime
_ROUGH_MARGIN = 1.25
_ROUNDING_BIAS_SHARE = 0.4  # sound kernels stay near 0.2
_BIAS_SHARE = 0.15
# A frame with this error, at this many times the upper quartile, is garbage. Sound models' worst stay below 0.6.
_GARBAGE, _GARBAGE_RATIO = 0.8, 4
_MOST_GARBAGE = 0.02  # of the frames; fewer may be the tail of a large experiment
_TO_LOWER_NOISE = (
    "To lower the noise, quantize per channel, calibrate on more data, or keep the layers that `xcheck layers` ranks "
    "first in float."
)


class Agreement(Cause):
    """There is nothing to explain."""

    id = "none"
    order = 0

    def conclude(self, case: Case, errors: Array) -> Finding | None:
        if errors.max() > 10 * EXACT or errors.mean() > EXACT:
            return None
        pairs = [(flat(ours[case.rows]), flat(case.observed[name][case.rows])) for name, ours in case.reference.items()]
        is_identical = all(np.array_equal(ours, theirs, equal_nan=True) for ours, theirs in pairs)
        how = "identical" if is_identical else "the same, to the precision that they were stored with,"
        evidence = f"The outputs are {how} on {counted(len(errors), 'frame')}."
        return Finding(self.id, True, "agrees with the reference", evidence, "Nothing to fix.", frames=len(errors))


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
        is_noise = error <= ROUNDING or (
            bias <= error * (_ROUNDING_BIAS_SHARE + by_chance) and len(errors) >= FEWEST_TO_CLEAR
        )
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


class QuantizationNoise(Cause):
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
