"""TFLite models on Arm NN, through PyArmNN."""

from __future__ import annotations

import dataclasses
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from xcheck.adapters.base import Runtime, count_on
from xcheck.adapters.tflite_ports import read_ports
from xcheck.records.errors import InputError, ToolError, did_you_mean
from xcheck.records.options import Option, as_list
from xcheck.records.tensors import Tensors, TensorSpec

REFERENCE = "CpuRef"
_LAYER = re.compile(r"LayerName : (.*?)\\lLayerType : (\w+)\\lBackendID : (\w+)")
_NOT_COMPUTED = ("Input", "Output", "Constant", "MemCopy")


class ArmNN(Runtime):
    """TFLite models on Arm NN's back ends."""

    formats = (".tflite",)
    install_hint = (
        "Name an interpreter that has PyArmNN. On Debian: apt install python3-pyarmnn libarmnn-cpuref-backend22, "
        "then add --python /usr/bin/python3"
    )
    options = (
        Option("backends", "Back ends, best first, such as GpuAcc,CpuAcc,CpuRef.", default=REFERENCE, harmless=True),
        Option("fp16", "Compute float32 layers in float16.", bool, False),
    )

    def __init__(self, model: Path, options: Mapping[str, Any]) -> None:
        import pyarmnn

        self.model, self.settings, self._api = model, options, pyarmnn
        inputs, outputs = read_ports(model)
        self._runtime = pyarmnn.IRuntime(pyarmnn.CreationOptions())
        self._backends = [self._available(name) for name in as_list(options["backends"]) or [REFERENCE]]
        parser = pyarmnn.ITfLiteParser()
        self._load(parser.CreateNetworkFromBinaryFile(str(model)))
        self._sources = [parser.GetNetworkInputBindingInfo(0, name) for name in parser.GetSubgraphInputTensorNames(0)]
        self._sinks = [parser.GetNetworkOutputBindingInfo(0, name) for name in parser.GetSubgraphOutputTensorNames(0)]
        self.inputs, self.outputs = _with_shapes(inputs, self._sources), _with_shapes(outputs, self._sinks)

    @classmethod
    def version(cls) -> str:
        import pyarmnn

        return str(pyarmnn.GetVersion())

    def infer(self, feeds: Tensors) -> Tensors:
        # PyArmNN makes the arrays that it is given read-only.
        inputs = self._api.make_input_tensors(self._sources, [np.array(feeds[spec.name]) for spec in self.inputs])
        outputs = self._api.make_output_tensors(self._sinks)
        if self._runtime.EnqueueWorkload(self._network, inputs, outputs):
            raise ToolError("Arm NN could not run the model.")
        return {
            spec.name: np.array(tensor.get_memory_area()).reshape(tuple(tensor.GetShape()))
            for spec, (_, tensor) in zip(self.outputs, outputs)
        }

    def placement(self) -> list[dict[str, Any]] | None:
        return [
            {"name": name, "op_type": op_type, "backend": backend, "fallback": self._is_fallback(backend)}
            for name, op_type, backend in self._layers
            if op_type not in _NOT_COMPUTED
        ] or None

    def acceleration(self, feeds: Tensors) -> tuple[str | None, int | None]:
        wanted = next((backend for backend in self._backends if backend != REFERENCE), None)
        if wanted is None:
            return None, None
        return wanted, count_on(wanted, self.placement())

    @classmethod
    def is_parallel(cls, options: Mapping[str, Any]) -> bool:
        return bool(options["backends"].lower() == REFERENCE.lower())

    @classmethod
    def remedies(cls, options: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        return {"overflow": {"fp16": False}} if options["fp16"] else {}

    def _is_fallback(self, backend: str) -> bool:
        return backend != self._backends[0] and backend.startswith("Cpu")

    def _available(self, name: str) -> str:
        available = sorted(str(backend) for backend in self._runtime.GetDeviceSpec().GetSupportedBackends())
        for backend in available:
            if backend.lower() == name.lower():
                return backend
        raise InputError(
            f"This Arm NN has no back end {name}; it has {', '.join(available) or 'none'}."
            f"{did_you_mean(name, available)} Install it, or choose another with -o backends=..."
        )

    def _load(self, network: Any) -> None:
        settings = self._api.OptimizerOptions()
        settings.m_ReduceFp32ToFp16 = self.settings["fp16"]
        backends = [self._api.BackendId(name) for name in self._backends]
        optimized, _ = self._api.Optimize(network, backends, self._runtime.GetDeviceSpec(), settings)
        # Its drawing of the graph is the one place where Arm NN says which back end took each layer.
        with tempfile.TemporaryDirectory() as folder:
            drawing = Path(folder, "graph.dot")
            optimized.SerializeToDot(str(drawing))
            self._layers: list[tuple[str, str, str]] = _LAYER.findall(drawing.read_text(errors="replace"))
        self._network, _ = self._runtime.LoadNetwork(optimized)


def _with_shapes(specs: Sequence[TensorSpec], bindings: Sequence[Any]) -> tuple[TensorSpec, ...]:
    """Arm NN fixes every free axis."""
    return tuple(dataclasses.replace(spec, shape=tuple(info.GetShape())) for spec, (_, info) in zip(specs, bindings))
