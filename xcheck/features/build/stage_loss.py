"""How far one stage's outputs are from those of the model that it was given."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from xcheck.engine.pipeline import Postprocess, stack_frames
from xcheck.features.build.result import StageCheck
from xcheck.judging.pair import Pair
from xcheck.judging.signal import Signal
from xcheck.judging.yardstick import comparable, mean_distance
from xcheck.recording.filing import Filing
from xcheck.recording.recording import record_filed
from xcheck.records.errors import quietly
from xcheck.records.frames import FrameBatch
from xcheck.records.tensors import Array, format_shape, vector_width
from xcheck.store.repo import Repo
from xcheck.tasks import task_holding

ROUNDING_LIMIT = 1e-3
LOSSY_LIMIT = 0.3
_CLEAR_WINNER = 0.25  # the mean probability of a frame's first class
_FEWEST_FRAMES = 4  # fewer may be alike by chance, and so have no signal
Outputs = Mapping[str, Sequence[Array]]


@dataclass(frozen=True)
class Interpretation:
    """How the outputs are to be understood. Without a task, they show it themselves."""

    task: str | None = None
    postprocess: Postprocess | None = None


def judge_stage(before: Outputs, after: Outputs, limit: float, meaning: Interpretation | None = None) -> StageCheck:
    """A lossy stage has a `meaning`. Outputs pair up by name, or by position where a stage has dropped the names."""
    frames = len(next(iter(before.values())))
    ported = [after[name] for name in before] if before.keys() <= after.keys() else list(after.values())
    if len(ported) != len(before):
        return StageCheck(frames, None, limit, None, True, f"it has {len(ported)} outputs, not {len(before)}")
    errors = {}
    for (name, expected), found in zip(before.items(), ported):
        if defect := _defect(expected, found):
            return StageCheck(frames, None, limit, None, True, f"the output {name} {defect}")
        errors[name] = centered_error(expected, found)
    changed = _top1_changes(next(iter(before.values())), ported[0])
    measured = {name: error for name, error in errors.items() if error is not None}
    if not measured:
        reason = "its input model gives only zeros or NaN on this data. Check --data and --preprocess."
        return StageCheck(frames, None, limit, changed, False, reason)
    worst = max(measured, key=measured.__getitem__)
    reason = f"it changes the output {worst} by {measured[worst]:.2%}, where {limit:.2%} is allowed"
    check = StageCheck(frames, measured[worst], limit, changed, measured[worst] > limit, reason)
    if meaning is None or frames < _FEWEST_FRAMES:
        return check
    with Repo.scratch() as scratch, quietly():
        filing = _filing(before, meaning)
        own = record_filed(scratch, filing, [_batch(before, meaning)], ())
        filing = dataclasses.replace(filing, name="its result", like=own.experiment)
        theirs = record_filed(scratch, filing, [_batch(dict(zip(before, ported)), meaning)], ())
        return _by_task(Pair.align(own, theirs), check)


def _by_task(pair: Pair, check: StageCheck) -> StageCheck:
    """The task's distance as a share of the signal. Outputs that do not vary by frame keep their plain error."""
    measured, signal = pair.measure(noise=True), Signal(pair).whole
    noise, findings = measured.noise, measured.judge.findings
    distances = {name: mean_distance(noise[name].typical) for name in comparable(noise, noise)}
    shares = {
        name: distances[name] / signal[name] for name in distances if signal.get(name, 0) > noise[name].scale.floor
    }
    if shares:
        worst = max(shares, key=shares.__getitem__)
        share, measure = shares[worst], noise[worst].scale.measure
        reason = (
            f"its mean {measure} in {worst} is {distances[worst]:.3g}: {share:.0%} of that between answers to "
            f"different frames, where {check.limit:.0%} is allowed"
        )
        check = dataclasses.replace(check, error=share, hurts=share > check.limit, reason=reason, measure=measure)
    gross = [gate.detail for gate in (*findings.gates, *findings.guards) if gate.status == "fail"]
    return dataclasses.replace(check, hurts=True, reason=gross[0]) if gross and not check.hurts else check


def _filing(outputs: Outputs, meaning: Interpretation) -> Filing:
    task = meaning.task or (meaning.postprocess.task if meaning.postprocess else None)
    # Quantization leaves much noise among the logits of hopeless classes, where it does no harm.
    if not task and not meaning.postprocess and len(outputs) == 1 and _may_be_logits(*outputs.values()):
        return Filing("its input model", task=task_holding("classes").name, scores="logits")
    return Filing("its input model", task=task)


def _batch(outputs: Outputs, meaning: Interpretation) -> FrameBatch:
    frames = [dict(zip(outputs, values)) for values in zip(*outputs.values())]
    names = list(map(str, range(len(frames))))
    if meaning.postprocess:
        frames = [meaning.postprocess(frame, {}, name) for frame, name in zip(frames, names)]
    return FrameBatch(names, stack_frames(frames, names))


def centered_error(expected: Sequence[Array], found: Sequence[Array]) -> float | None:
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
