"""The `tvm` stage."""

from __future__ import annotations

import platform
from pathlib import Path
from typing import Any

import numpy as np

from xcheck.adapters.signature import write_signature
from xcheck.adapters.tvm import TOOLCHAIN
from xcheck.records.errors import warn
from xcheck.records.options import Option
from xcheck.stages import onnx_files
from xcheck.stages.base import Facts, Options, Stage

_WEIGHTED_OPS = ("Conv", "Gemm", "MatMul")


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
        onnx_files.SHAPES,
    )

    @classmethod
    def settle(cls, format: str, options: Options) -> dict[str, Any]:
        onnx_files.given_shapes(options)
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

        model = onnx_files.with_fixed_shapes(source, options)
        _inline_constants(model)
        layout = options["layout-rewrite"]
        compiled = compile_model(model, layout, options["cpu"])
        if layout != "none" and not compiled.rewritten:
            warn(f"--layout-rewrite {layout} found no weights to reorder in the model's convolutions or dense layers.")
        compiled.executable.export_library(str(target))
        np.savez(f"{target}.npz", *compiled.weights)
        write_signature(target, *onnx_files.ports(model))
        return {
            "cpu": compiled.cpu,
            "scheduled_kernels": compiled.scheduled,
            "rewritten_kernels": compiled.rewritten,
            "weight_shapes": ["x".join(map(str, weight.shape)) for weight in compiled.weights],
        }


def _inline_constants(model: Any) -> None:
    """Only weights stay parameters, whose layout TVM may change. It needs shapes and axes as constants."""
    from onnx import helper

    graph = model.graph
    weights = {node.input[1] for node in graph.node if node.op_type in _WEIGHTED_OPS}
    kept = [tensor for tensor in graph.initializer if tensor.name in weights]
    others = [tensor for tensor in graph.initializer if tensor.name not in weights]
    nodes = [*(helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in others), *graph.node]
    graph.CopyFrom(helper.make_graph(nodes, graph.name or "model", graph.input, graph.output, kept))
