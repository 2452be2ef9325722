"""TVM's passes for the three weight layouts, on one schedule that needs no tuning."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax, s_tir
from tvm.relax.frontend.onnx import from_onnx
from tvm.s_tir import meta_schedule

from xcheck.records.tensors import Array

_CHANNEL_TILE, _ROW_TILE = 16, 6  # the outputs that are summed at once fill 12 of AVX2's 16 registers
_CONVOLUTIONS = ("conv1d_ncw", "conv2d_nchw", "conv3d_ncdhw")
_SPATIAL = 0  # the kind of a block's axis that is no reduction


@dataclass(frozen=True)
class Compiled:
    executable: Any
    weights: list[Array]  # what `main` takes after the inputs
    cpu: str
    scheduled: int
    rewritten: int


def compile_model(model: Any, layout: str, cpu: str) -> Compiled:
    cpu = str(tvm.target.codegen.llvm_get_system_cpu()) if cpu == "native" else cpu
    target = tvm.target.Target({"kind": "llvm", "mcpu": cpu})
    module, parameters = relax.frontend.detach_params(from_onnx(model, keep_params_in_input=True))
    weights, passes = list(parameters.get("main", ())), relax.transform
    with target:
        module = relax.get_pipeline("zero")(passes.CanonicalizeBindings()(passes.DecomposeOpsForInference()(module)))
        if layout != "none":
            module = passes.AttachAttrLayoutFreeBuffers()(module)
        scheduled, rewritten = _schedule_kernels(module)
        if rewritten:
            module = passes.SplitLayoutRewritePreproc()(module)
        if layout == "pre-transformed":
            module = passes.LiftTransformParams()(module)
    executable = tvm.compile(module, target=target)
    if layout == "pre-transformed":
        weights = list(relax.VirtualMachine(executable, tvm.cpu())["main_transform_params"](weights))
    return Compiled(executable, [weight.numpy() for weight in weights], cpu, scheduled, rewritten)


def _schedule_kernels(module: Any) -> tuple[int, int]:
    """Replaces the module's kernels. Returns how many were scheduled, and how many have their weights rewritten."""
    scheduled = rewritten = 0
    for name, function in list(module.functions_items()):
        if isinstance(function, relax.Function):
            continue
        schedule = s_tir.Schedule(function.with_attr("global_symbol", "main"))
        blocks = schedule.get_child_blocks(schedule.get_sblock("root"))
        block = next((block for block in blocks if _channel_axis(schedule, block) is not None), None)
        if block is None:
            continue
        free = _free_weights(function, schedule.get(block))
        _tile(schedule, block)
        function = schedule.mod["main"]
        if free:
            schedule = s_tir.Schedule(function.with_attr("layout_free_buffers", free))
            meta_schedule.postproc.RewriteLayout().apply(schedule)
            function = schedule.mod["main"]
            rewritten += "layout_rewrite_preproc" in function.script()
        module[name] = function.without_attr("global_symbol")
        scheduled += 1
    return scheduled, rewritten


def _channel_axis(schedule: Any, block: Any) -> int | None:
    """Which axis of its result runs over output channels, if the block is a convolution or a dense layer."""
    statement = schedule.get(block)
    rank = sum(axis.iter_type == _SPATIAL for axis in statement.iter_vars)
    is_static = all(hasattr(axis.dom.extent, "value") for axis in statement.iter_vars)
    if not is_static or rank in (0, len(statement.iter_vars)):
        return None
    if statement.name_hint.removeprefix("group_").startswith(_CONVOLUTIONS):
        return 1
    return rank - 1 if statement.name_hint.startswith("matmul") else None


def _free_weights(function: Any, statement: Any) -> list[int]:
    """The parameters that this block reads and whose layout is free; a bias is read by another block."""
    read = {str(region.source.name) for region in statement.reads}
    free = [int(index) for index in function.attrs.get("layout_free_buffers", ())]
    return [index for index in free if str(function.params[index].name) in read]


def _tile(schedule: Any, block: Any) -> None:
    """Sum a few rows of a vector of output channels in registers. Tiles divide their axes, so any shape fits."""
    axis = _channel_axis(schedule, block)
    assert axis is not None
    rank = sum(each.iter_type == _SPATIAL for each in schedule.get(block).iter_vars)
    loops = list(schedule.get_loops(block))
    spatial, reductions = loops[:rank], loops[rank:]
    channels = _split(schedule, spatial.pop(axis), _CHANNEL_TILE)
    rows = _split(schedule, spatial.pop(), _ROW_TILE) if spatial else ()
    outer = [*spatial[:1], channels[0], *spatial[1:], *rows[:1]]
    schedule.reorder(*outer, *reductions, *rows[1:], channels[1])
    write_back = schedule.cache_write(block, 0, "local")
    schedule.reverse_compute_at(write_back, outer[-1])
    if axis == 1 and rank > 2:
        channels_last = tvm.tirx.IndexMap.from_func(lambda *at: [at[0], *at[2:], at[1]], ndim=rank, index_dtype="int64")
        schedule.transform_layout(block, ("write", 0), channels_last)
    schedule.vectorize(channels[1])
    for loop in rows[1:]:
        schedule.unroll(loop)
    schedule.parallel(channels[0])
    schedule.decompose_reduction(block, reductions[0])


def _split(schedule: Any, loop: Any, most: int) -> tuple[Any, ...]:
    extent = int(schedule.get(loop).extent)
    divisors = [size for size in range(1, most + 1) if extent % size == 0]
    return tuple(schedule.split(loop, [None, max(divisors, key=lambda size: (size % 8 == 0, size))]))
