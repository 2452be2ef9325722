"""The `optimize` stage."""

from __future__ import annotations

from pathlib import Path

from xcheck.adapters.onnxruntime import ONNX
from xcheck.records.options import Option
from xcheck.stages import onnx_files
from xcheck.stages.base import Facts, Options, Stage


class Optimize(Stage):
    """Fold constants, drop redundant nodes and fuse ops in an ONNX model."""

    formats = (".onnx",)
    requires = ONNX
    example = "xcheck build model.onnx optimize --level extended"
    options = (
        Option(
            "level",
            "basic keeps to standard ops; extended adds fused ops that only onnxruntime runs.",
            default="basic",
            choices=("basic", "extended"),
        ),
    )

    def build(self, source: Path, target: Path, options: Options) -> Facts:
        model = onnx_files.load(source)
        result = onnx_files.optimized(model, options["level"], self.scratch)
        onnx_files.save(result, target)
        return {"nodes_before": len(model.graph.node), "nodes": len(result.graph.node)}
