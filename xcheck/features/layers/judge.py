"""Decides whether what a layer adds is more than precision explains."""

import math
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from xcheck.features.layers.executor import Executor
from xcheck.features.layers.pairs import Pairs, TensorPair
from xcheck.features.layers.weights import BIAS, CONSTANT, WEIGHTS
from xcheck.graphs import Op
from xcheck.numerics.errors import TINY, difference, magnitude, rms
from xcheck.records.tensors import Array

_JUMP = 5.0  # a healthy op seldom multiplies the error that it is given by more
_FLOAT16_WEIGHTS, _FLOAT32 = 6e-4, 2e-5  # the error of one healthy layer
_INT8_WEIGHTS = 0.02
# Simulated rounding gives a typical size. Real rounding stays below these multiples of it: see docs/layers.md.
_TENSOR_MARGIN, _CHANNEL_MARGIN = 4.0, 8.0
_MOST_FLOAT_NOISE = 32.0  # in float16 roundings of the weights: about that of bfloat16 or of 8 bits
_REPRODUCED_SHARE = 0.3  # of simulated weight rounding, still allowed where the real rounding is known
_MOST_CLIPPED, _MOST_ROUNDED = 0.25, 0.35  # the shares of a tensor that a sound range and a sound step may cost


@dataclass(frozen=True)
class Context:
    pairs: Pairs
    executor: Executor
    port_executor: Executor | None
    leeway: Mapping[str, float] = field(default_factory=dict)
    is_quantized_dump: bool = False
    slack: float = 0.0  # a further share of each value, where scales were fitted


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
    is_finite: bool = True


def jump(pairs: Pairs, pair: TensorPair, earlier: list[TensorPair], errors: list[float]) -> float:
    """The error as a multiple of the most that the `errors` of the `earlier` pairs, and rounding, can explain."""
    own, theirs = pairs.own_values(pair), pairs.port_values(pair)
    gap, size = rms(difference(theirs, own)), magnitude(own)
    precisions = pairs.a.precision(pair.a), pairs.b.precision(pair.b)
    rounding = max(0.5 * precision.step + precision.epsilon * size for precision in precisions)
    is_same_step = np.isclose(precisions[0].step, precisions[1].step, rtol=1e-3, atol=0)
    if any(p.is_quantized for p in precisions) and not is_same_step:
        rounding = max(rounding, _INT8_WEIGHTS * size)
    # Before a few layers have shown how exact B is, it may have rounded its weights.
    allowed = max(rounding, size * max([_FLOAT16_WEIGHTS if len(earlier) < 2 else _FLOAT32, *errors]))
    if earlier and own.min() >= 0 and own.max() <= 1:
        # Probabilities move by a share of the absolute error of their logits, however large those are.
        allowed = max(allowed, size * errors[-1] * magnitude(pairs.a.values(earlier[-1].a)) / 2)
    return gap / (_JUMP * allowed)


@dataclass(frozen=True)
class Habits:
    """What most of B's weighted layers do, and so no single one is accused of."""

    float_noise: float = 0.0  # in float16 roundings of the weights
    by_channel: bool = False  # a quantized dump's weights have a scale per channel
    is_reproduced: bool = False  # and rounding A's weights in the usual way gives its very values
    shares_grids: bool = False  # B's tensors have A's scales and zero points

    @classmethod
    def among(cls, residues: Sequence[Residue]) -> "Habits":
        ratios = [_ratio(residue, residue.float16) for residue in residues]
        # A lone layer has no peers, and is allowed float16.
        usual = statistics.median_low(ratios) if len(ratios) > 1 else 1.0
        fine = sorted(_ratio(residue, residue.int8_by_channel) for residue in residues)
        upper_quartile = fine[len(fine) * 3 // 4 - (len(fine) < 5)] if len(fine) > 3 else math.inf
        grids = Counter(residue.grid for residue in residues)
        shares_grids = grids["same"] >= 1 >= grids["other"]  # another calibration would change many
        return cls(usual if usual < _MOST_FLOAT_NOISE else 0.0, upper_quartile < 1.6, upper_quartile == 0, shares_grids)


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
        variance += (int8 * (_REPRODUCED_SHARE if habits.is_reproduced else 1)) ** 2
    noise = np.sqrt(variance)
    whole = rms(residue.excess) / (_TENSOR_MARGIN * rms(noise))
    return whole, residue.excess / (_CHANNEL_MARGIN * np.maximum(noise, rms(noise)))


def judge(residue: Residue, habits: Habits, *, check_range: bool) -> tuple[float, str]:
    """The excess, and why the layer is bad; no reason if it is not."""
    if not residue.is_finite:
        return math.inf, "it gives NaN or infinity where the reference's op does not"
    whole, channels = channel_excess(residue, habits)
    excess = max(whole, float(channels.max()))
    if changed := residue.changed:
        differ = "differ" if changed.role == WEIGHTS else "differs"
        return max(excess, 1.0), f"its {changed.role} {differ} from the reference's by {_share(changed.gap)}"
    if excess > 1:
        return excess, f"on the same inputs it is {_share(residue.added)} off the reference's op{_where(channels)}"
    if habits.shares_grids and residue.grid == "other":
        return max(excess, 1.0), "its output has another scale or zero point than the reference's, unlike the others"
    if check_range and residue.clipped > _MOST_CLIPPED:
        return residue.clipped / _MOST_CLIPPED, f"its output range cuts off {_share(residue.clipped)} of the signal"
    if check_range and residue.coarseness > _MOST_ROUNDED:
        return (
            residue.coarseness / _MOST_ROUNDED,
            f"its output step rounds away {_share(residue.coarseness)} of the signal",
        )
    return excess, ""


def _where(channels: Array) -> str:
    worst = np.flatnonzero(channels > 0.1 * channels.max())
    if not 0 < len(worst) <= min(4, len(channels) // 4):
        return ""
    return f", mostly in channel{'s' * (len(worst) > 1)} {', '.join(map(str, worst))} of {len(channels)}"


def _share(value: float) -> str:
    return f"{value:.0%}" if value >= 0.1 else f"{100 * value:.2g}%"
