"""ONNX models on onnxruntime."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from xcheck.adapters.base import THREADS, Runtime, other_thread_count
from xcheck.records.errors import InputError, did_you_mean
from xcheck.records.options import Option, as_list, with_prefix
from xcheck.records.tensors import Tensors, TensorSpec
from xcheck.records.timing import OpSamples

CPU = "CPUExecutionProvider"
PRECISE_INT8 = "session.x64quantprecision"
_LEVELS = {"none": "DISABLE_ALL", "basic": "ENABLE_BASIC", "extended": "ENABLE_EXTENDED", "all": "ENABLE_ALL"}
_NUMPY_NAMES = {"float": "float32", "double": "float64"}


class OnnxRuntime(Runtime):
    """ONNX models on any execution provider."""

    formats = (".onnx", ".ort")
    install_hint = "Install it with: pip install onnxruntime"
    options = (
        Option("providers", "Execution providers, best first, such as CUDA,CPU.", default=CPU),
        Option("optimization", "Graph optimization level.", default="all", choices=tuple(_LEVELS)),
        THREADS,
        Option(
            "provider-library", "A plug-in provider's library, registered as the first provider.", Path, runs_code=True
        ),
        Option("custom-ops", "A library of custom operators.", Path, runs_code=True),
        Option("provider.*", "An option of the first provider, such as provider.device_id=1.", runs_code=True),
        Option("session.*", "A session config entry, such as session.x64quantprecision=1."),
        Option("config.*", "A config entry whose key has another prefix, such as config.mlas.disable_kleidiai=1."),
    )

    def __init__(self, model: Path, options: Mapping[str, Any]) -> None:
        self.model, self.settings = model, options
        self._session = self.open_session(self.session_options())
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

        provider_options = with_prefix(self.settings, "provider.")
        if self.settings["provider-library"]:
            self._providers = [_add_plugin_provider(settings, self.settings["provider-library"], provider_options)]
            arguments = {}
        else:
            self._providers = [_available_provider(name) for name in as_list(self.settings["providers"]) or [CPU]]
            arguments = {"providers": [(self._providers[0], provider_options), *self._providers[1:]]}
        session = onnxruntime.InferenceSession(str(self.model), settings, enable_fallback=False, **arguments)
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

    def profile(self, feeds: list[Tensors], warmup: int, runs: int) -> list[OpSamples]:
        from xcheck.adapters.onnxruntime_profile import profile

        return profile(self, feeds, warmup, runs)

    @classmethod
    def is_parallel(cls, options: Mapping[str, Any]) -> bool:
        return options["providers"].lower() in ("cpu", CPU.lower()) and not options["provider-library"]

    @classmethod
    def equivalents(cls, options: Mapping[str, Any]) -> list[dict[str, Any]]:
        # Without the precise mode, int8 kernels saturate on x86 CPUs that lack VNNI: a defect, not noise.
        levels = [{"optimization": level, PRECISE_INT8: "1"} for level in _LEVELS]
        return [*levels, {**other_thread_count(options), PRECISE_INT8: "1"}]

    @classmethod
    def remedies(cls, options: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        return {"saturation": {PRECISE_INT8: "1"}, "fusion": {"optimization": "none"}}


def _available_provider(name: str) -> str:
    import onnxruntime

    available: list[str] = onnxruntime.get_available_providers()
    for provider in available:
        if provider.lower() in (name.lower(), f"{name.lower()}executionprovider"):
            return provider
    raise InputError(
        f"This onnxruntime has no provider {name}; it has {', '.join(available)}."
        f"{did_you_mean(name, [provider.removesuffix('ExecutionProvider') for provider in available])} "
        "Install the onnxruntime build that holds it, or name its plug-in with -o provider-library=FILE."
    )


# A process registers a plug-in once, however many sessions use it.
_plugin_devices: dict[str, list[Any]] = {}


def _add_plugin_provider(settings: Any, library: str, provider_options: Mapping[str, str]) -> str:
    import onnxruntime

    if library not in _plugin_devices:
        before = {device.ep_name for device in onnxruntime.get_ep_devices()}
        try:
            onnxruntime.register_execution_provider_library(Path(library).stem, library)
        except Exception as error:
            raise InputError(f"Cannot load the provider library {library}: {error}. Check the path.") from None
        _plugin_devices[library] = [device for device in onnxruntime.get_ep_devices() if device.ep_name not in before]
    if not _plugin_devices[library]:
        raise InputError(f"The provider in {library} finds no device on this machine. Check its drivers.")
    settings.add_provider_for_devices(_plugin_devices[library][:1], dict(provider_options))
    return str(_plugin_devices[library][0].ep_name)


def _spec(tensor: Any) -> TensorSpec:
    element = tensor.type.removeprefix("tensor(").removesuffix(")")
    dtype = _NUMPY_NAMES.get(element, element)
    if dtype not in np.sctypeDict or np.dtype(dtype).kind not in "biuf":
        raise InputError(
            f"The model's {tensor.name} is a {tensor.type}; xcheck handles tensors of numpy's real number types. "
            "Export the model with a plain tensor there."
        )
    return TensorSpec(tensor.name, dtype, tuple(size if isinstance(size, int) else None for size in tensor.shape))
