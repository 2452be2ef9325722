"""`build --check`: each stage's outputs against those of the model that it was given, on the same frames."""

import dataclasses
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from xcheck.checks.stage_loss import LOSSY_LIMIT, ROUNDING_LIMIT, judge_stage
from xcheck.formats.model_files import SCRIPT, XCORE
from xcheck.graphs import has_graph, read_graph
from xcheck.records.build import Build, BuiltStage
from xcheck.records.errors import note
from xcheck.records.tensors import Array, Tensors, TensorSpec
from xcheck.workflows.building.chain import Chain
from xcheck.workflows.building.data import Sample
from xcheck.workflows.building.step import Artifact
from xcheck.workflows.execution.engine import Engine, infer_frames


@dataclass(frozen=True)
class _Run:
    inputs: Sequence[TensorSpec]
    feeds: list[Tensors]
    outputs: dict[str, list[Array]]  # real values, by frame


def checked(build: Build, chain: Chain, source: Artifact, sample: Sample, limit: float | None, timeout: float) -> Build:
    note("Checking each stage...")
    first = before = _run(_source_engine(build, chain, source, timeout), sample, None)
    model, stages = source.model, []
    for link, stage in zip(chain.links, build.stages):
        python = None if link.writes in (".onnx", ".tflite") or link.toolchain is None else stage.python
        engine = Engine.choose(stage.model, "xcore" if link.writes == XCORE else None, None, python, timeout)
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


def _run(engine: Engine, sample: Sample, first: _Run | None) -> _Run:
    """Every model gets the real values that the first was fed, in its own quantization."""
    with engine.opened() as runtime:
        if first is None:
            feeds = list(sample.feeds(engine.model, runtime))
        else:
            feeds = [_converted(frame, first.inputs, runtime.inputs) for frame in first.feeds]
        frames = infer_frames(runtime, feeds)
        outputs = {spec.name: [spec.dequantize(f[spec.name], np.float32) for f in frames] for spec in runtime.outputs}
        return _Run(runtime.inputs, feeds if first is None else [], outputs)


def _converted(feeds: Tensors, given: Sequence[TensorSpec], wanted: Sequence[TensorSpec]) -> Tensors:
    by_name = {spec.name: spec for spec in given}
    sources = [by_name[spec.name] for spec in wanted] if all(spec.name in by_name for spec in wanted) else given
    return {
        spec.name: feeds[source.name]
        if (spec.dtype, spec.scale, spec.zero_point) == (source.dtype, source.scale, source.zero_point)
        else spec.quantize(source.dequantize(feeds[source.name]))
        for source, spec in zip(sources, wanted)
    }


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
