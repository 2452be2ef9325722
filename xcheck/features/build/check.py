"""`build --check`: each stage's outputs against those of the model that it was given, on the same frames."""

import dataclasses
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from xcheck.engine.engine import Engine
from xcheck.engine.session import Session
from xcheck.features.build.chain import Chain
from xcheck.features.build.result import Build, BuiltStage, StageCheck
from xcheck.features.build.step import Artifact, BuildData
from xcheck.formats.model_files import DEFAULT_RUNTIMES, SCRIPT
from xcheck.graphs import has_graph, read_graph
from xcheck.records.errors import note
from xcheck.records.tensors import Array, Tensors, TensorSpec, format_shape, reencoded, vector_width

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
        errors[name] = error = centered_error(expected, found)
        if error and limit > ROUNDING_LIMIT and _may_be_logits(expected):
            # Quantization leaves much noise among the logits of hopeless classes, where it does no harm.
            errors[name] = min(error, centered_error(_softmax(expected), _softmax(found)) or 0.0)
    changed = _top1_changes(next(iter(before.values())), ported[0])
    measured = {name: error for name, error in errors.items() if error is not None}
    if not measured:
        reason = "its input model gives only zeros or NaN on this data. Check --data and --preprocess."
        return StageCheck(frames, None, limit, changed, False, reason)
    worst = max(measured, key=measured.__getitem__)
    reason = f"it changes the output {worst} by {measured[worst]:.2%}, where {limit:.2%} is allowed"
    return StageCheck(frames, measured[worst], limit, changed, measured[worst] > limit, reason)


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


@dataclass(frozen=True)
class _StageRun:
    inputs: Sequence[TensorSpec]
    feeds: list[Tensors]
    outputs: dict[str, list[Array]]  # real values, by frame


def checked(
    build: Build, chain: Chain, source: Artifact, sample: BuildData, limit: float | None, timeout: float
) -> Build:
    note("Checking each stage...")
    first = before = _run(_source_engine(build, chain, source, timeout), sample, None)
    model, stages = source.model, []
    for link, stage in zip(chain.links, build.stages):
        python = None if link.writes in DEFAULT_RUNTIMES or link.toolchain is None else stage.python
        engine = Engine.choose(stage.model, link.stage.runtime, None, python, timeout)
        after = _run(engine, sample, first)
        is_exact = link.stage.lossless and not _has_low_precision(model)
        allowed = ROUNDING_LIMIT if is_exact else LOSSY_LIMIT if limit is None else limit
        stages.append(dataclasses.replace(stage, check=judge_stage(before.outputs, after.outputs, allowed)))
        model, before = Path(stage.model), after
    return _with_verdict(build, stages)


def _source_engine(build: Build, chain: Chain, source: Artifact, timeout: float) -> Engine:
    if chain.links[0].reads != SCRIPT:
        return Engine.choose(source.model, timeout=timeout)
    options = {"model": source.selector, "args": shlex.join(source.script_args)}
    return Engine.choose(source.model, "torch", options, build.stages[0].python, timeout)


def _run(engine: Engine, sample: BuildData, first: _StageRun | None) -> _StageRun:
    """Every model gets the real values that the first was fed, in its own quantization."""
    with Session(engine) as session:
        if first is None:
            feeds = list(sample.feeds(engine.model, session.inputs))
        else:
            feeds = [_converted(frame, first.inputs, session.inputs) for frame in first.feeds]
        frames = session.infer(feeds)
        outputs = {spec.name: [spec.dequantize(f[spec.name], np.float32) for f in frames] for spec in session.outputs}
        return _StageRun(session.inputs, feeds if first is None else [], outputs)


def _converted(feeds: Tensors, given: Sequence[TensorSpec], wanted: Sequence[TensorSpec]) -> Tensors:
    by_name = {spec.name: spec for spec in given}
    sources = [by_name[spec.name] for spec in wanted] if all(spec.name in by_name for spec in wanted) else given
    return {spec.name: reencoded(feeds[source.name], source, spec) for source, spec in zip(sources, wanted)}


def _has_low_precision(model: Path) -> bool:
    """Two sound runtimes round such a model differently, whatever the stage does to it."""
    if not has_graph(model):
        return False
    tensors = read_graph(model).tensors.values()
    return any(tensor.quantization or tensor.dtype in ("float16", "bfloat16") for tensor in tensors)


def _with_verdict(build: Build, stages: Sequence[BuiltStage]) -> Build:
    checks = [(stage.stage, stage.check) for stage in stages if stage.check]
    harmful = [(name, check) for name, check in checks if check.hurts]
    doubtful = harmful or [(name, check) for name, check in checks if check.error is None]
    return dataclasses.replace(
        build,
        stages=tuple(stages),
        verdict="fail" if harmful else "inconclusive" if doubtful else "pass",
        first_harmful=harmful[0][0] if harmful else None,
        reasons=tuple(f"{name}: {check.reason}" for name, check in doubtful),
    )
