"""The `ncnn` stage."""

from __future__ import annotations

import importlib.util
import re
import shutil
from pathlib import Path

from xcheck.adapters.ncnn import Ncnn
from xcheck.adapters.signature import write_signature
from xcheck.process.own_log import printed_by
from xcheck.process.toolchains import Toolchain
from xcheck.records.errors import InputError, ToolError, some
from xcheck.records.options import Option, parse_options
from xcheck.stages import onnx_files
from xcheck.stages.base import Facts, Options, Stage

# pnnx says which axis is the batch only in the script that it writes.
_INPUT = re.compile(r'ex\.input\("(\w+)", (.*)')
_OUTPUT = re.compile(r"from_numpy\((\w+)\.numpy\((.*)")
_BATCH_AXIS = re.compile(r"batch_index=(\d+)")
_NO_BATCH_AXIS = 233
# It leaves an op that it cannot convert in the model under that op's own name, and exits with status 0.
_UNKNOWN_LAYER = re.compile(r"layer (\S+) not exists or registered")


class NcnnStage(Stage):
    """Convert an ONNX model for ncnn with pnnx."""

    formats = (".onnx",)
    requires = Toolchain("ncnn", {"pnnx": "pnnx", "ncnn": "ncnn", "onnx": "onnx"})
    produces, product = ".param", "an ncnn model"
    lossless = False
    example = "xcheck build --save-model model.param model.onnx ncnn --weights float32"
    options = (
        Option("weights", "The type in which weights are stored.", str, "float16", ("float16", "float32")),
        onnx_files.SHAPES,
    )

    @classmethod
    def settle(cls, format: str, options: Options) -> dict[str, object]:
        onnx_files.given_shapes(options)
        return dict(options)

    def build(self, source: Path, target: Path, options: Options) -> Facts:
        fixed = self.scratch / "model.onnx"  # pnnx writes its other files beside it
        inputs, outputs = onnx_files.save_with_fixed_shapes(source, options, fixed)
        package = importlib.util.find_spec("pnnx")  # importing it would need torch
        assert package is not None and package.origin is not None
        made = [self.scratch / name for name in ("model.ncnn.param", "model.ncnn.bin", "model_ncnn.py")]
        program = str(Path(package.origin).with_name("pnnx"))
        self.run_program("pnnx", [program, fixed.name, f"fp16={int(options['weights'] == 'float16')}"], made)
        shutil.move(made[0], target)
        shutil.move(made[1], target.with_suffix(".bin"))
        write_signature(target, inputs, outputs, batch_axes=_batch_axes(made[2].read_text(errors="replace")))
        return {"layers": _try(target), "precision": options["weights"]}


def _batch_axes(script: str) -> dict[str, int | None]:
    calls = [*_INPUT.findall(script), *_OUTPUT.findall(script)]
    axes = {blob: int(found[1]) if (found := _BATCH_AXIS.search(call)) else _NO_BATCH_AXIS for blob, call in calls}
    return {blob: None if axis == _NO_BATCH_AXIS else axis for blob, axis in axes.items()}


def _try(model: Path) -> int:
    """Loads it, and returns the number of its layers."""
    refusals: list[InputError] = []

    def load() -> None:
        try:
            Ncnn(model, parse_options(Ncnn.options, {}, "The runtime ncnn"))
        except InputError as error:
            refusals.append(error)

    if unknown := _UNKNOWN_LAYER.findall(printed_by(load)):
        raise ToolError(f"pnnx left {some(unknown)} unconverted, and ncnn has no such layer. Export without it.")
    if refusals:
        raise ToolError("pnnx exited with status 0, but ncnn cannot run what it wrote.")
    return int(model.read_text(errors="replace").split()[1])
