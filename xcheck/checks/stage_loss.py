"""How much a build stage changed a model's outputs, and whether that is more than such a stage should."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from xcheck.records.build import StageCheck
from xcheck.records.tensors import Array, format_shape, vector_width

ROUNDING_LIMIT = 1e-3
LOSSY_LIMIT = 0.3
_CLEAR_WINNER = 0.25  # the mean probability of a frame's first class

Outputs = Mapping[str, Sequence[Array]]


def judge_stage(before: Outputs, after: Outputs, limit: float) -> StageCheck:
    """Outputs pair up by name, or by position where a stage has dropped the names."""
    frames = len(next(iter(before.values())))
    ported = [after[name] for name in before] if before.keys() <= after.keys() else list(after.values())
    if len(ported) != len(before):
        return StageCheck(frames, None, limit, None, True, f"it has {len(ported)} outputs, not {len(before)}")
    errors = {}
    for (name, expected), found in zip(before.items(), ported):
        if defect := _defect(expected, found):
            return StageCheck(frames, None, limit, None, True, f"the output {name} {defect}")
        errors[name] = error = relative_error(expected, found)
        if error and limit > ROUNDING_LIMIT and _may_be_logits(expected):
            # Quantization leaves much noise among the logits of hopeless classes, where it does no harm.
            errors[name] = min(error, relative_error(_softmax(expected), _softmax(found)) or 0.0)
    changed = _top1_changes(next(iter(before.values())), ported[0])
    measured = {name: error for name, error in errors.items() if error is not None}
    if not measured:
        reason = "its input model gives only zeros or NaN on this data. Check --data and --preprocess."
        return StageCheck(frames, None, limit, changed, False, reason)
    worst = max(measured, key=measured.__getitem__)
    reason = f"it changes the output {worst} by {measured[worst]:.2%}, where {limit:.2%} is allowed"
    return StageCheck(frames, measured[worst], limit, changed, measured[worst] > limit, reason)


def relative_error(expected: Sequence[Array], found: Sequence[Array]) -> float | None:
    """The root of the squared error over the squared signal. None where both are nothing.

    A frame's mean is no signal: logits may all lie near -10, and a port that lost their differences must not pass.
    """
    noise = signal = offset = 0.0
    for wanted, got in zip(expected, found):
        finite = np.isfinite(wanted)
        values = wanted[finite].astype(np.float64)
        if values.size:
            noise += float(np.square(got[finite] - values).sum())
            signal += float(np.square(values - values.mean()).sum())
            offset += float(np.square(values).sum())
    scale = signal or offset or noise
    return float(np.sqrt(noise / scale)) if scale else None


def _may_be_logits(frames: Sequence[Array]) -> bool:
    """Vectors that are no probabilities, and whose softmax has clear winners that differ by frame."""
    if any((vector_width(frame.shape) or 0) < 2 or not np.isfinite(frame).all() for frame in frames):
        return False
    if all(frame.min() >= -0.001 and frame.max() <= 1.001 for frame in frames):
        return False
    winners = Counter(int(frame.argmax()) for frame in frames)
    is_varied = len(frames) == 1 or max(winners.values()) < 0.9 * len(frames)
    return is_varied and float(np.mean([frame.max() for frame in _softmax(frames)])) > _CLEAR_WINNER


def _softmax(frames: Sequence[Array]) -> list[Array]:
    powers = (np.exp(frame.astype(np.float64) - frame.max()) for frame in frames)
    return [power / power.sum() for power in powers]


def _defect(expected: Sequence[Array], found: Sequence[Array]) -> str | None:
    for wanted, got in zip(expected, found):
        if wanted.shape != got.shape:
            return f"has the shape {format_shape(got.shape)}, not {format_shape(wanted.shape)}"
        if (np.isfinite(wanted) & ~np.isfinite(got)).any():
            return "now holds NaN or infinity"
    return None


def _top1_changes(expected: Sequence[Array], found: Sequence[Array]) -> int | None:
    """A class that ties for first place on both sides is no change."""
    if any((vector_width(frame.shape) or 0) < 2 for frame in expected):
        return None
    return sum(not ((a == a.max()) & (b == b.max())).any() for a, b in zip(expected, found))
