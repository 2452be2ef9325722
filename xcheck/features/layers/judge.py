"""Decides whether what a layer adds is more than precision explains."""

import math
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from xcheck.features.layers.executor import Executor
from xcheck.features.layers.limits import (
    CHANNEL_MARGIN,
    FLOAT16_WEIGHTS,
    FLOAT32_KERNELS,
    INT8_WEIGHTS,
    JUMP,
    MOST_CLIPPED,
    MOST_FLOAT_NOISE,
    MOST_ROUNDED,
    REPRODUCED,
    TENSOR_MARGIN,
)
from xcheck.features.layers.pairs import Pairs, TensorPair
from xcheck.features.layers.result import LayerCause
from xcheck.features.layers.rounding import SignedError
from xcheck.features.layers.weight_formats import HALF_FLUSHED, PER_TENSOR
from xcheck.features.layers.weights import BIAS, CONSTANT, WEIGHTS
from xcheck.graphs import Op
from xcheck.numerics.errors import TINY, difference, magnitude, rms
from xcheck.records.tensors import Array


@dataclass(frozen=True)
class Context:
    pairs: Pairs
    executor: Executor
    port_executor: Executor | None
    leeway: Mapping[str, float] = field(default_factory=dict)
    is_quantized_dump: bool = False
    slack: float = 0.0  # a further share of each value, where scales were fitted
    trusts_reference: bool = True  # so B may depart from an op as far as A's own runtime does


@dataclass(frozen=True)
class Changed:
    """A constant of B that is not A's, and accounts for B's output."""

    op_a: Op
    op_b: Op
    role: str
    gap: float


@dataclass(frozen=True)
class Residue:
    """Arrays hold a root mean square for each channel."""

    added: float
    inherited: float
    excess: Array  # of what is left once the rounding of the output is taken off
    floor: float  # an excess too small to mean anything
    unrounded: float = 0.0  # the residual's root mean square, less what rounding the output adds
    noise: Array | float = 0.0  # from rounding that B is known to do out of sight
    # What the output would move by, if B held the weights that we cannot see in these ways.
    float16: Array | None = None
    int8_by_channel: Array | None = None
    int8: Array | None = None
    changed: Changed | None = None
    clipped: float = 0.0  # the share of the signal that B's range cuts off
    coarseness: float = 0.0  # and that its step rounds away
    grid: str | None = None  # where both sides are quantized, B's is the same as A's, better, or other
    starved: tuple[str, float] | None = None  # the part of a joined output that its step rounds away most, and how much
    is_finite: bool = True
    signed: SignedError | None = None
    weight_format: str = ""  # how B holds the weights, where that is known and is not as A does
    is_flushed: bool = False  # its error is that of subnormal outputs becoming zero


@dataclass(frozen=True)
class Fault:
    reason: str
    cause: LayerCause = "layer"
    fix: str = ""  # where it does not depend on which op is at fault
    is_certain: bool = False  # it is no sign of a false pair, so later layers need not confirm it
    side: Literal["a", "b"] = "b"
    reaches_outputs: bool = False  # the ops after it are at fault too, as they keep its scale


def jump(pairs: Pairs, pair: TensorPair, earlier: list[TensorPair], errors: list[float]) -> float:
    """The error as a multiple of the most that the `errors` of the `earlier` pairs, and rounding, can explain."""
    own, theirs = pairs.own_values(pair), pairs.port_values(pair)
    gap, size = rms(difference(theirs, own)), magnitude(own)
    precisions = pairs.a.precision(pair.a), pairs.b.precision(pair.b)
    rounding = max(0.5 * precision.step + precision.epsilon * size for precision in precisions)
    is_same_step = np.isclose(precisions[0].step, precisions[1].step, rtol=1e-3, atol=0)
    if any(p.is_quantized for p in precisions) and not is_same_step:
        rounding = max(rounding, INT8_WEIGHTS * size)
    # Before a few layers have shown how exact B is, it may have rounded its weights.
    allowed = max(rounding, size * max([FLOAT16_WEIGHTS if len(earlier) < 2 else FLOAT32_KERNELS, *errors]))
    if earlier and own.min() >= 0 and own.max() <= 1:
        # Probabilities move by a share of the absolute error of their logits, however large those are.
        allowed = max(allowed, size * errors[-1] * magnitude(pairs.a.values(earlier[-1].a)) / 2)
    return gap / (JUMP * allowed)


@dataclass(frozen=True)
class Habits:
    """What most of B's weighted layers do, and so no single one is accused of."""

    float_noise: float = 0.0  # in float16 roundings of the weights
    by_channel: bool = False  # a quantized dump's weights have a scale per channel
    is_reproduced: bool = False  # and rounding A's weights in the usual way gives its very values
    shares_grids: bool = False  # B's tensors have A's scales and zero points

    @classmethod
    def among(cls, residues: Sequence[Residue], *, sees_weights: bool) -> "Habits":
        ratios = [_ratio(residue, residue.float16) for residue in residues]
        # Float16 is allowed to a lone layer, which has no peers, and to any whose weights are hidden.
        usual = statistics.median_low(ratios) if len(ratios) > 1 else 1.0
        usual = max(usual if usual < MOST_FLOAT_NOISE else 0.0, 0.0 if sees_weights else 1.0)
        fine = sorted(_ratio(residue, residue.int8_by_channel) for residue in residues)
        upper_quartile = fine[len(fine) * 3 // 4 - (len(fine) < 5)] if len(fine) > 3 else math.inf
        grids = Counter(residue.grid for residue in residues)
        shares_grids = grids["same"] >= 1 >= grids["other"]  # another calibration would change many
        # Once reproduced, weights with one scale leave as little over as those with one for each channel.
        has_one_scale = 2 * sum(residue.weight_format.endswith(PER_TENSOR) for residue in residues) > len(residues)
        return cls(usual, upper_quartile < 1.6 and not has_one_scale, upper_quartile == 0, shares_grids)


def _ratio(residue: Residue, noise: Array | None) -> float:
    return 0.0 if noise is None else residue.unrounded / max(rms(noise), TINY)


def usual_leeway(residues: Sequence[Residue], is_quantized: bool) -> dict[str, float]:
    """By role. Weights that differ a little in nearly every layer were tuned, or rounded in an unknown way."""
    gaps = sorted(residue.changed.gap if residue.changed else 0.0 for residue in residues)
    if len(gaps) < 3 or not 0 < gaps[(len(gaps) - 1) // 4] < (0.25 if is_quantized else 0.02):
        return {}
    return dict.fromkeys((WEIGHTS, BIAS, CONSTANT), 4 * statistics.median_low(gaps))


def channel_excess(residue: Residue, habits: Habits) -> tuple[float, Array]:
    """As multiples of the most that precision explains: for the whole tensor, and for each channel."""
    variance = np.zeros_like(residue.excess) + residue.noise**2 + residue.floor**2
    if residue.float16 is not None:
        variance += (habits.float_noise * residue.float16) ** 2
    if (int8 := residue.int8_by_channel if habits.by_channel else residue.int8) is not None:
        variance += (int8 * (REPRODUCED if habits.is_reproduced else 1)) ** 2
    noise = np.sqrt(variance)
    whole = rms(residue.excess) / (TENSOR_MARGIN * rms(noise))
    return whole, residue.excess / (CHANNEL_MARGIN * np.maximum(noise, rms(noise)))


def judge(residue: Residue, habits: Habits, *, check_range: bool) -> tuple[float, Fault | None]:
    """The excess, and what is wrong with the layer, if anything."""
    if not residue.is_finite:
        return math.inf, Fault("it gives NaN or infinity where the reference's op does not")
    whole, channels = channel_excess(residue, habits)
    excess = max(whole, float(channels.max()))
    fault = _wrong_values(residue, excess, channels) or _wrong_rounding(residue) or _wrong_grid(residue, habits)
    fault = fault or _shared_scale(residue) or (_wrong_range(residue) if check_range else None)
    return max(excess, 1.0) if fault else excess, fault


def _wrong_values(residue: Residue, excess: float, channels: Array) -> Fault | None:
    if changed := residue.changed:
        differ = "differ" if changed.role == WEIGHTS else "differs"
        reason = f"its {changed.role} {differ} from the reference's by {share(changed.gap)}"
        return Fault(reason, fix="Convert the model again from the reference's weights, and check what edits them.")
    if excess <= 1 or residue.is_flushed:
        return None
    return Fault(f"on the same inputs it is {share(residue.added)} off the reference's op{_where(channels)}")


def _wrong_rounding(residue: Residue) -> Fault | None:
    if residue.signed and (mode := residue.signed.mode):
        size = "half a step toward zero" if mode == "truncates" else f"{residue.signed.mean:+.2f} of a step"
        reason = f"it {mode} instead of rounding to nearest: its error has a mean of {size}"
        return Fault(reason, "rounding-mode", "Make the kernel round to nearest, or keep such ops in float.", True)
    # Flushing is common, and harmless while it costs less than 8-bit weights would.
    if (residue.is_flushed or residue.weight_format == HALF_FLUSHED) and residue.added > INT8_WEIGHTS:
        what = "outputs" if residue.is_flushed else "weights"
        reason = f"its {what} below 6.1e-05, subnormal in float16, are flushed to zero: {share(residue.added)} is lost"
        return Fault(reason, "rounding-mode", f"Keep such ops in float32, or scale their {what} up.", True)
    return None


def _wrong_grid(residue: Residue, habits: Habits) -> Fault | None:
    if not habits.shares_grids or residue.grid != "other":
        return None
    reason = "its output has another scale or zero point than the reference's, unlike the others"
    return Fault(reason, fix="Give its output the reference's scale and zero point.")


def _shared_scale(residue: Residue) -> Fault | None:
    if residue.starved is None or residue.starved[1] <= MOST_ROUNDED:
        return None
    part, lost = residue.starved
    reason = f"it puts values of unlike ranges on one scale, whose step rounds away {share(lost)} of {part}"
    fix = "Split the output, so that each part has a scale of its own, or keep the ops from there on in float."
    return Fault(reason, "coarse-quantization", fix, is_certain=True, reaches_outputs=True)


def _wrong_range(residue: Residue) -> Fault | None:
    if residue.clipped > MOST_CLIPPED:
        reason = f"its output range cuts off {share(residue.clipped)} of the signal"
        return Fault(reason, "clipping", "Calibrate again, on frames like these and with their preprocessing.")
    if residue.coarseness > MOST_ROUNDED:
        reason = f"its output step rounds away {share(residue.coarseness)} of the signal"
        return Fault(reason, "coarse-quantization", "Calibrate again without outliers, or give the op more bits.")
    return None


def _where(channels: Array) -> str:
    worst = np.flatnonzero(channels > 0.1 * channels.max())
    if not 0 < len(worst) <= min(4, len(channels) // 4):
        return ""
    return f", mostly in channel{'s' * (len(worst) > 1)} {', '.join(map(str, worst))} of {len(channels)}"


def share(value: float) -> str:
    return f"{value:.0%}" if value >= 0.1 else f"{100 * value:.2g}%"
