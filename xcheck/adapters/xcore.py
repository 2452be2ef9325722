"""XMOS builds on the host interpreter of xmos-ai-tools."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from xcheck.adapters.base import Runtime
from xcheck.formats.files import mapped
from xcheck.process.toolchains import Toolchain
from xcheck.records.errors import InputError, ToolError
from xcheck.records.options import Option
from xcheck.records.tensors import TIES_AWAY, Tensors, TensorSpec

XCORE = Toolchain("xcore", {"xmos-ai-tools": "xmos_ai_tools"})
# How a flatbuffer holds the name of one of XMOS's custom ops: its length, its text, a zero.
_CUSTOM_OP = re.compile(rb"\x00\x00\x00XC_[a-z][a-z0-9_]{1,40}\x00")
# By the numbers of TFLite's TensorType.
_DTYPES = {0: "float32", 2: "int32", 3: "uint8", 4: "int64", 6: "bool", 7: "int16", 9: "int8"}


class XCore(Runtime):
    """Models optimized for xcore.ai, on XMOS's host interpreter."""

    formats = (".tflite",)
    toolchain = XCORE
    options = (
        Option("weights-file", "The model's weights, if they are apart and not in MODEL.params.", Path, harmless=True),
    )

    def __init__(self, model: Path, options: Mapping[str, Any]) -> None:
        from tflite.Model import Model
        from xmos_ai_tools.xinterpreters import host_interpreter

        content = model.read_bytes()
        if content[4:8] != b"TFL3":
            raise InputError(f"{model} is not a TFLite model. Name what `xcheck build ... xcore` wrote.")
        graph = Model.GetRootAsModel(content, 0).Subgraphs(0)
        self.inputs = _specs("input", [graph.Tensors(index) for index in graph.InputsAsNumpy()])
        self.outputs = _specs("output", [graph.Tensors(index) for index in graph.OutputsAsNumpy()])
        weights = Path(options["weights-file"] or f"{model}.params")
        # Without them, the interpreter would read whatever lies in memory.
        needs_weights = b"XC_ld_" in content or bool(options["weights-file"])
        if needs_weights and not weights.is_file():
            raise InputError(f"{model.name} keeps its weights apart, and {weights} is missing. Give -o weights-file=.")
        self._library, self._interpreter = host_interpreter.lib, host_interpreter.TFLMHostInterpreter()
        self._interpreter.set_model(model_content=content, params_path=str(weights) if needs_weights else None)

    @classmethod
    def claims(cls, model: Path) -> bool:
        with mapped(model) as content:
            return _CUSTOM_OP.search(content) is not None

    @classmethod
    def side_files(cls, model: Path) -> list[str]:
        return [f"{model.name}.params"]

    @classmethod
    def version(cls) -> str:
        from importlib.metadata import version

        return version("xmos-ai-tools")

    def infer(self, feeds: Tensors) -> Tensors:
        # The C functions, since the Python ones parse the model on each call and fail on a float output.
        handle = self._interpreter.obj
        self._interpreter.reset()
        for index, spec in enumerate(self.inputs):
            content = feeds[spec.name].tobytes()
            _check(self._library.set_input_tensor(handle, index, content, len(content)), spec)
        self._interpreter.invoke()
        outputs = {spec.name: np.empty([size or 0 for size in spec.shape], spec.dtype) for spec in self.outputs}
        for index, (spec, values) in enumerate(zip(self.outputs, outputs.values())):
            address = values.ctypes.data_as(ctypes.c_void_p)
            _check(self._library.get_output_tensor(handle, index, address, values.nbytes), spec)
        return outputs

    def details(self) -> dict[str, Any]:
        return {"host_arena_bytes": int(self._interpreter.tensor_arena_size())}

    def placement(self) -> list[dict[str, Any]] | None:
        return [
            {
                "name": str(index),
                "op_type": op,
                "backend": "xcore" if op.startswith("XC_") else "TFLM",
                "fallback": False,
            }
            for index, op in enumerate(self._interpreter.get_model().opList)
        ]

    def close(self) -> None:
        self._interpreter.close()


def _specs(role: str, tensors: list[Any]) -> tuple[TensorSpec, ...]:
    specs = []
    for index, tensor in enumerate(tensors):
        name = (tensor.Name() or b"").decode(errors="replace") or (f"{role}_{index}" if len(tensors) > 1 else role)
        if tensor.Type() not in _DTYPES:
            raise InputError(f"The model's {name} has a type that xcore's interpreter lacks. Use an int8 model.")
        shape = tuple(int(tensor.Shape(axis)) for axis in range(tensor.ShapeLength()))
        quantization = tensor.Quantization()
        is_quantized = quantization is not None and quantization.ScaleLength() > 0
        scale, zero = (float(quantization.Scale(0)), int(quantization.ZeroPoint(0))) if is_quantized else (None, 0)
        specs.append(TensorSpec(name, _DTYPES[tensor.Type()], shape, scale, zero, ties=TIES_AWAY))
    return tuple(specs)


def _check(status: int, spec: TensorSpec) -> None:
    if status:
        raise ToolError(f"XMOS's interpreter refused the tensor {spec.name} ({spec}).")
