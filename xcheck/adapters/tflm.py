"""TensorFlow Lite Micro, as its Python package builds it for the host."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from xcheck.adapters.base import Runtime
from xcheck.adapters.tflite_ports import TFLITE_SUFFIXES, has_resource_variables, has_variable_tensors, read_ports
from xcheck.process.own_log import printed_by
from xcheck.process.toolchains import Toolchain
from xcheck.records.errors import InputError
from xcheck.records.options import Option
from xcheck.records.tensors import Tensors

_ARENA = re.compile(r"Arena allocation (total|head|tail) (\d+) bytes")
_ARENA_FACTS = {"total": "arena_bytes", "head": "arena_activation_bytes", "tail": "arena_persistent_bytes"}
_RESOURCE = 13  # among the types of tensors
_SPARE_BYTES, _WIDEST_BYTES = 2**22, 8


class TFLiteMicro(Runtime):
    """TFLite models on TensorFlow Lite Micro's reference kernels, on the host."""

    formats = TFLITE_SUFFIXES
    toolchain = Toolchain("tflm", {"tflite-micro": "tflite_micro"})
    options = (
        Option("arena", "Bytes of tensor arena that the model must fit in; else it gets enough.", int, minimum=1),
    )

    def __init__(self, model: Path, options: Mapping[str, Any]) -> None:
        from tflite_micro.python.tflite_micro import runtime

        self.inputs, self.outputs = read_ports(model, free_axes=False)  # it cannot resize a tensor
        self._model, self._content, self._arena = model, model.read_bytes(), options["arena"]
        self._graph = runtime.convert_bytearray_to_object(self._content).subgraphs[0]
        self._must_reload, self._has_run = has_resource_variables(model), False
        self._must_reset = has_variable_tensors(model)
        self._interpreter = self._load(self._arena, "kAllocationRecording")

    @classmethod
    def version(cls) -> str:
        from importlib.metadata import version

        return version("tflite-micro")

    def infer(self, feeds: Tensors) -> Tensors:
        self._has_run = True
        return self._invoke(self._interpreter, feeds)

    def reset(self) -> None:
        if self._has_run and self._must_reload:  # its own reset would not run the graph that sets their first values
            self._interpreter = self._load(self._arena, "kAllocationRecording")
        elif self._has_run and self._must_reset:
            self._interpreter.reset()

    def layers(self, feeds: Tensors) -> Tensors:
        interpreter = self._load(None, "kPreserveAllTensors")
        outputs, tensors = self._invoke(interpreter, feeds), self._graph.tensors
        made = [int(index) for op in self._graph.operators for index in (() if op.outputs is None else op.outputs)]
        names = [(tensor.name or b"").decode(errors="replace") for tensor in tensors]
        return {
            names[index]: np.array(interpreter.GetTensor(index, 0)["tensor_data"])
            for index in made
            if names[index] and names.count(names[index]) == 1 and tensors[index].type != _RESOURCE
        } | outputs

    def details(self) -> dict[str, Any]:
        printed = printed_by(self._interpreter.print_allocations)
        return {_ARENA_FACTS[part]: int(size) for part, size in _ARENA.findall(printed)}

    @classmethod
    def is_parallel(cls, options: Mapping[str, Any]) -> bool:
        return True

    def _load(self, arena: int | None, mode: str) -> Any:
        from tflite_micro.python.tflite_micro import runtime

        shapes = (tensor.shape for tensor in self._graph.tensors if tensor.shape is not None)
        enough = _SPARE_BYTES + _WIDEST_BYTES * sum(int(np.prod(shape, dtype=np.int64)) for shape in shapes)
        try:
            return runtime.Interpreter.from_bytes(self._content, None, arena or enough, runtime.InterpreterConfig[mode])
        except RuntimeError:
            if arena is None:
                raise InputError(
                    f"TFLite Micro cannot run {self._model}. It needs a float32, int8 or int16 model of the ops that "
                    "it has: not uint8, nor int8 weights in a float model."
                ) from None
        needed = _ARENA.findall(printed_by(self._load(None, mode).print_allocations))[0][1]
        raise InputError(
            f"{self._model.name} does not fit an arena of {arena:,} bytes: it keeps {int(needed):,}, and may need a "
            "little more while it loads. Raise -o arena."
        )

    def _invoke(self, interpreter: Any, feeds: Tensors) -> Tensors:
        for index, spec in enumerate(self.inputs):
            interpreter.set_input(np.asarray(feeds[spec.name], order="C"), index)
        interpreter.invoke()
        return {spec.name: np.array(interpreter.get_output(index)) for index, spec in enumerate(self.outputs)}
