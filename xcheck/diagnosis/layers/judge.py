"""Decides whether what a layer adds is more than precision explains."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from xcheck.diagnosis.layers.errors import TINY, rms
from xcheck.diagnosis.layers.records import Residue
from xcheck.diagnosis.layers.weights import BIAS, CONSTANT, WEIGHTS
from xcheck.records.tensors import Array

# Simulated rounding gives a typical size. Real rounding stays below these multiples of it: see docs/layers.md.
_TENSOR_MARGIN, _CHANNEL_MARGIN = 4.0, 8.0
_MOST_FLOAT_NOISE = 32.0  # in float16 roundings of the weights: about that of bfloat16 or of 8 bits
_REPRODUCED_SHARE = 0.3  # of simulated weight rounding, still allowed where the real rounding is known
_MOST_CLIPPED, _MOST_ROUNDED = 0.25, 0.35  # the shares of a tensor that a sound range and a sound step may cost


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
