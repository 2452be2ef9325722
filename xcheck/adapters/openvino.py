"""ONNX, TFLite and IR models on OpenVINO."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from xcheck.adapters.base import THREADS, Runtime
from xcheck.records.options import Option
from xcheck.records.tensors import Tensors, TensorSpec
from xcheck.records.timing import OpSamples


class OpenVINO(Runtime):
    """ONNX, TFLite and IR models on Intel's OpenVINO."""

    formats = (".xml", ".onnx", ".tflite")
    install_hint = "Install it with: pip install openvino"
    options = (
        Option("device", "The device, such as CPU, GPU or NPU.", default="CPU"),
        THREADS,
        Option("*", "Any property of the device, such as INFERENCE_PRECISION_HINT=f16."),
    )

    def __init__(self, model: Path, options: Mapping[str, Any]) -> None:
        self.model, self.settings = model, options
        self._compiled = self.compile({})
        self._request = self._compiled.create_infer_request()
        self.inputs = tuple(_spec(port) for port in self._compiled.inputs)
        self.outputs = tuple(_spec(port) for port in self._compiled.outputs)

    @classmethod
    def version(cls) -> str:
        import openvino

        return str(openvino.__version__).partition("-")[0]

    def compile(self, extra_properties: Mapping[str, Any]) -> Any:
        """The model, compiled afresh with the user's properties and these."""
        import openvino

        properties = {key: value for key, value in self.settings.items() if key not in ("device", "threads")}
        defaults = {"INFERENCE_NUM_THREADS": self.settings["threads"], "INFERENCE_PRECISION_HINT": "f32"}
        return openvino.Core().compile_model(
            str(self.model), self.settings["device"], {**defaults, **properties, **extra_properties}
        )

    def infer(self, feeds: Tensors) -> Tensors:
        results = self._request.infer([feeds[spec.name] for spec in self.inputs])
        return {spec.name: np.array(results[position]) for position, spec in enumerate(self.outputs)}

    def profile(self, feeds: list[Tensors], warmup: int, runs: int) -> list[OpSamples]:
        from xcheck.adapters.openvino_profile import profile

        return profile(self, feeds, warmup, runs)


def _spec(port: Any) -> TensorSpec:
    shape = tuple(axis.get_length() if axis.is_static else None for axis in port.get_partial_shape())
    return TensorSpec(port.any_name, port.get_element_type().to_dtype().name, shape)
