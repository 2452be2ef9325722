"""The `tvm` stage."""

from __future__ import annotations

import json
import platform
import re
from pathlib import Path
from typing import Any

import numpy as np

from xcheck.adapters.tvm import TOOLCHAIN
from xcheck.records.errors import InputError, did_you_mean, warn
from xcheck.records.options import Option, as_list
from xcheck.records.plain import to_plain
from xcheck.records.tensors import TensorSpec, fits
from xcheck.stages import onnx_files
from xcheck.stages.base import Facts, Options, Stage

_WEIGHTED_OPS = ("Conv", "Gemm", "MatMul")
_SHAPE = re.compile(r"(.+)[=:](\d+(?:x\d+)*)")


class TVMStage(Stage):
    """Compile an ONNX model to a shared library with TVM."""

    formats = (".onnx",)
    requires = TOOLCHAIN
    produces, product = ".so", "a TVM library"
    example = "xcheck build --save-model model.so model.onnx tvm --layout-rewrite pre-transformed"
    options = (
        Option(
            "layout-rewrite",
            "Put weights in the order in which their loops read them: never, during each inference, or once, now.",
            default="none",
            choices=("none", "insert-stage", "pre-transformed"),
        ),
        Option("cpu", "LLVM's name for the CPU to compile for, such as x86-64-v3.", default="native", harmless=True),
        Option(
            "shapes",
            "Sizes for inputs with free axes, such as image=1x3x224x224. A free batch axis is 1.",
            harmless=True,
        ),
    )

    @classmethod
    def settle(cls, format: str, options: Options) -> dict[str, Any]:
        _given_shapes(options)
        return dict(options)

    @classmethod
    def machine(cls, options: Options) -> str:
        cpus = Path("/proc/cpuinfo")
        if options["cpu"] != "native" or not cpus.exists():
            return platform.machine() + (platform.node() if options["cpu"] == "native" else "")
        with cpus.open(errors="replace") as lines:
            return next((line for line in lines if line.startswith(("flags", "Features"))), platform.node())

    def build(self, source: Path, target: Path, options: Options) -> Facts:
        from xcheck.stages.tvm_compiler import compile_model

        model = onnx_files.load(source)
        onnx_files.freeze_weights(model)
        _fix_shapes(model, _given_shapes(options))
        _inline_constants(model)
        layout = options["layout-rewrite"]
        compiled = compile_model(model, layout, options["cpu"])
        if layout != "none" and not compiled.rewritten:
            warn(f"--layout-rewrite {layout} found no weights to reorder in the model's convolutions or dense layers.")
        compiled.executable.export_library(str(target))
        np.savez(f"{target}.npz", *compiled.weights)
        signature = {"inputs": list(map(_spec, model.graph.input)), "outputs": list(map(_spec, model.graph.output))}
        Path(f"{target}.json").write_text(json.dumps(to_plain(signature)), encoding="utf-8")
        return {
            "cpu": compiled.cpu,
            "scheduled_kernels": compiled.scheduled,
            "rewritten_kernels": compiled.rewritten,
            "weight_shapes": ["x".join(map(str, weight.shape)) for weight in compiled.weights],
        }


def _given_shapes(options: Options) -> dict[str, list[int]]:
    matches = [_SHAPE.fullmatch(word) for word in as_list(options["shapes"])]
    if not all(matches):
        raise InputError(f"Cannot read tvm --shapes {options['shapes']}. Write it as NAME=1x3x224x224,NAME=1x8.")
    return {match[1]: [int(size) for size in match[2].split("x")] for match in matches if match}


def _spec(value: Any) -> TensorSpec:
    from onnx import helper

    tensor = value.type.tensor_type
    shape = tuple(axis.dim_value if axis.dim_value > 0 else None for axis in tensor.shape.dim)
    return TensorSpec(value.name, helper.tensor_dtype_to_np_dtype(tensor.elem_type).name, shape)


def _fix_shapes(model: Any, given: dict[str, list[int]]) -> None:
    names = [value.name for value in model.graph.input]
    for name in sorted(given.keys() - names):
        raise InputError(f"--shapes names {name}, which is no input of the model.{did_you_mean(name, names)}")
    for value in model.graph.input:
        spec = _spec(value)
        sizes = given.get(value.name) or [size or (0 if axis else 1) for axis, size in enumerate(spec.shape)]
        if 0 in sizes or not fits(sizes, spec.shape):
            raise InputError(f"The input {spec.name} is {spec}. Give its sizes, as in: tvm --shapes {spec.name}=1x...")
        for axis, size in zip(value.type.tensor_type.shape.dim, sizes):
            axis.dim_value = size


def _inline_constants(model: Any) -> None:
    """Only weights stay parameters, whose layout TVM may change. It needs shapes and axes as constants."""
    from onnx import helper

    graph = model.graph
    weights = {node.input[1] for node in graph.node if node.op_type in _WEIGHTED_OPS}
    kept = [tensor for tensor in graph.initializer if tensor.name in weights]
    others = [tensor for tensor in graph.initializer if tensor.name not in weights]
    nodes = [*(helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in others), *graph.node]
    graph.CopyFrom(helper.make_graph(nodes, graph.name or "model", graph.input, graph.output, kept))
