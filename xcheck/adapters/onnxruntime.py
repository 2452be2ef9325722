"""ONNX models on onnxruntime."""

from __future__ import annotations

import functools
import mmap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from xcheck.adapters.base import THREADS, Runtime, count_on, other_thread_count
from xcheck.adapters.onnxruntime_providers import CPU, add_providers, cause, is_called
from xcheck.records.errors import InputError, warn
from xcheck.records.options import Option, with_prefix
from xcheck.records.tensors import Tensors, TensorSpec
from xcheck.records.timing import OpSamples

PRECISE_INT8 = "session.x64quantprecision"
_LEVELS = {"none": "DISABLE_ALL", "basic": "ENABLE_BASIC", "extended": "ENABLE_EXTENDED", "all": "ENABLE_ALL"}
_NUMPY_NAMES = {"float": "float32", "double": "float64"}


class OnnxRuntime(Runtime):
    """ONNX models on any execution provider."""

    formats = (".onnx", ".ort")
    install_hint = "Install it with: {python} -m pip install onnxruntime"
    options = (
        Option(
            "providers",
            "Execution providers, best first, such as CUDA,CPU; or one plug-in, such as QNN.",
            default=CPU,
            harmless=True,
        ),
        Option("optimization", "Graph optimization level.", default="all", choices=tuple(_LEVELS)),
        THREADS,
        Option(
            "provider-library",
            "A plug-in provider's library, registered as the first provider.",
            Path,
            runs_code=True,
            harmless=True,
        ),
        Option("provider-device", "Which of that plug-in's devices to use.", choices=("cpu", "gpu", "npu")),
        Option("custom-ops", "A library of custom operators.", Path, runs_code=True, harmless=True),
        Option("provider.*", "An option of the first provider, such as provider.device_id=1.", runs_code=True),
        Option("session.*", "A session config entry, such as session.x64quantprecision=1."),
        Option("config.*", "A config entry whose key has another prefix, such as config.mlas.disable_kleidiai=1."),
    )

    def __init__(self, model: Path, options: Mapping[str, Any]) -> None:
        self.model, self.settings = model, options
        self._session = self.open_session(self.session_options())
        for key in options:
            if key.startswith("session.") and not _is_known_entry(key):
                warn(f"This onnxruntime does not seem to know {key}, and ignores such entries. Check the spelling.")
        self.inputs = tuple(_spec(tensor) for tensor in self._session.get_inputs())
        self.outputs = tuple(_spec(tensor) for tensor in self._session.get_outputs())
        self._output_names = [spec.name for spec in self.outputs]

    @classmethod
    def version(cls) -> str:
        import onnxruntime

        return str(onnxruntime.__version__)

    def infer(self, feeds: Tensors) -> Tensors:
        return dict(zip(self._output_names, self._session.run(None, feeds)))

    def session_options(self) -> Any:
        import onnxruntime

        settings = onnxruntime.SessionOptions()
        level = _LEVELS[self.settings["optimization"]]
        settings.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, f"ORT_{level}")
        settings.intra_op_num_threads = self.settings["threads"]
        settings.log_severity_level = 4  # errors arrive as exceptions
        entries = {key: value for key, value in self.settings.items() if key.startswith("session.")}
        entries = {"session.record_ep_graph_assignment_info": "1", **entries, **with_prefix(self.settings, "config.")}
        for key, value in entries.items():
            settings.add_session_config_entry(key, {"true": "1", "false": "0"}.get(value.lower(), value))
        if self.settings["custom-ops"]:
            settings.register_custom_ops_library(self.settings["custom-ops"])
        return settings

    def open_session(self, settings: Any) -> Any:
        import onnxruntime

        self._providers, arguments = add_providers(settings, self.settings)
        try:
            session = onnxruntime.InferenceSession(str(self.model), settings, enable_fallback=False, **arguments)
        except Exception as error:
            cure = "that the file is a whole model" + (", and the provider's options" * (self._providers != [CPU]))
            raise InputError(f"{self._providers[0]} cannot load {self.model}: {cause(error)}. Check {cure}.") from None
        # A provider that fails to start only logs a warning, and the session runs on the CPU.
        for provider in self._providers:
            if provider not in session.get_providers():
                raise InputError(
                    f"{provider} is installed but did not start, so the model would run on the CPU. "
                    "Check its drivers and libraries, or choose another with -o providers=..."
                )
        return session

    def details(self) -> dict[str, Any]:
        return {"providers": self._session.get_providers()}

    def placement(self) -> list[dict[str, Any]] | None:
        if not hasattr(self._session, "get_provider_graph_assignment_info"):
            return None
        accelerated = self._providers[0] != CPU
        return [
            {"name": node.name, "op_type": node.op_type, "backend": part.ep_name}
            | {"fallback": accelerated and part.ep_name == CPU}
            for part in self._session.get_provider_graph_assignment_info()
            for node in part.get_nodes()
        ]

    def acceleration(self, feeds: Tensors) -> tuple[str | None, int | None]:
        """The best provider but the CPU's, even if it is listed after that one, which leaves it nothing."""
        wanted = next((provider for provider in self._providers if provider != CPU), None)
        if wanted is None:
            return None, None
        if (placement := self.placement()) is not None:
            return wanted, count_on(wanted, placement)
        # Vendors' builds are often too old to report it. Their profiler names the provider of each node that ran.
        return wanted, sum(op.backend == wanted for op in self.profile([feeds], 0, 1))

    def profile(self, feeds: list[Tensors], warmup: int, runs: int) -> list[OpSamples]:
        from xcheck.adapters.onnxruntime_profile import profile

        return profile(self, feeds, warmup, runs)

    @classmethod
    def is_parallel(cls, options: Mapping[str, Any]) -> bool:
        return is_called(CPU, options["providers"]) and not options["provider-library"]

    @classmethod
    def equivalents(cls, options: Mapping[str, Any]) -> list[dict[str, Any]]:
        # Without the precise mode, int8 kernels saturate on x86 CPUs that lack VNNI: a defect, not noise.
        levels = [{"optimization": level, PRECISE_INT8: "1"} for level in _LEVELS]
        return [*levels, {**other_thread_count(options), PRECISE_INT8: "1"}]

    @classmethod
    def remedies(cls, options: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        return {"saturation": {PRECISE_INT8: "1"}, "fusion": {"optimization": "none"}}


@functools.cache
def _is_known_entry(key: str) -> bool:
    """onnxruntime accepts any key and lists none, but its library holds the text of each one that it reads."""
    from onnxruntime.capi import onnxruntime_pybind11_state as native

    with Path(native.__file__).open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as library:
        return library.find(key.encode(errors="replace") + b"\0") >= 0 or library.find(PRECISE_INT8.encode()) < 0


def _spec(tensor: Any) -> TensorSpec:
    element = tensor.type.removeprefix("tensor(").removesuffix(")")
    dtype = _NUMPY_NAMES.get(element, element)
    if dtype not in np.sctypeDict or np.dtype(dtype).kind not in "biuf":
        raise InputError(
            f"The model's {tensor.name} is a {tensor.type}; xcheck handles tensors of numpy's real number types. "
            "Export the model with a plain tensor there."
        )
    return TensorSpec(tensor.name, dtype, tuple(size if isinstance(size, int) else None for size in tensor.shape))
