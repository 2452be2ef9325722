"""ONNX, TFLite and IR models on OpenVINO."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from xcheck.adapters.base import THREADS, Runtime, other_thread_count
from xcheck.adapters.tflite_ports import distinct_names, read_ports
from xcheck.records.errors import InputError, did_you_mean, warn
from xcheck.records.options import Option, as_list
from xcheck.records.tensors import Tensors, TensorSpec
from xcheck.records.timing import OpSamples

# An average is cut to whole microseconds, so the nth sample is known only to within n of them. Hence few are taken.
_MOST_WARMUP, _MOST_RUNS = 2, 8
_WHOLE_RUN = "infer"
PRECISION = "INFERENCE_PRECISION_HINT"
# Runs a quantized model's products in float, so they cannot saturate on x86 CPUs that lack VNNI. Without the second,
# a dense layer would still quantize its input on the fly, in a kernel that some CPUs lack.
_NO_INT8_KERNELS = {"LP_TRANSFORMS_MODE": "NO", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
_NO_FUSED_KERNELS = {"SNIPPETS_MODE": "DISABLE"}
_UNLISTED_PROPERTIES = (*_NO_INT8_KERNELS, *_NO_FUSED_KERNELS, "CACHE_DIR", "CACHE_MODE", "ENABLE_MMAP")
_VIRTUAL_DEVICES = ("AUTO", "MULTI", "HETERO", "BATCH")
_NOT_COMPUTED = ("Const", "Constant", "Input", "Parameter", "Output", "Result")
_PLAIN_TYPES = re.compile("boolean|f(16|32|64)|[iu](8|16|32|64)")


def profile(runtime: Any, feeds: list[Tensors], warmup: int, runs: int) -> list[OpSamples]:
    device = runtime.settings["device"].upper()
    if not device.startswith(("CPU", "GPU")):
        raise InputError(
            f"It is not known whether OpenVINO's counters on {device} are samples or averages. "
            "Import the counters of its benchmark_app instead."
        )
    warmup, runs = min(warmup, _MOST_WARMUP), min(runs, _MOST_RUNS)
    compiled = runtime.compile({"PERF_COUNT": True})
    request = compiled.create_infer_request()
    latencies, averages = [], []
    for run in range(warmup + runs):
        request.infer([feeds[run % len(feeds)][spec.name] for spec in runtime.inputs])
        latencies.append(request.latency * 1000)
        averages.append([round(counter.real_time.total_seconds() * 1e6) for counter in request.profiling_info])
    originals = _original_names(compiled)
    # Generated names change from one compilation to the next, so a counter is known by its place.
    ops = [
        OpSamples(
            str(place),
            counter.node_name,
            samples_from_averages(series)[warmup:],
            (counter.node_type,),
            parent=_WHOLE_RUN,
            delegated=not device.startswith("CPU"),
            backend=device,
            aliases=originals.get(counter.node_name, ()),
        )
        for place, (counter, series) in enumerate(zip(request.profiling_info, zip(*averages)))
        if any(series)
    ]
    return [OpSamples(_WHOLE_RUN, _WHOLE_RUN, tuple(latencies[warmup:])), *ops]


def samples_from_averages(averages: Sequence[int]) -> tuple[float, ...]:
    """The series whose running averages, rounded down, these are. Each sum is taken at the middle of its range."""
    sums = [0.0, *(count * average + (count - 1) / 2 for count, average in enumerate(averages, 1))]
    return tuple(max(0.0, after - before) for before, after in zip(sums, sums[1:]))


def _original_names(compiled: Any) -> dict[str, tuple[str, ...]]:
    facts = {op.get_friendly_name(): op.get_rt_info() for op in compiled.get_runtime_model().get_ordered_ops()}
    return {
        name: tuple(original for original in info["originalLayersNames"].astype(str).split(",") if original)
        for name, info in facts.items()
        if "originalLayersNames" in info
    }


def _properties(options: Mapping[str, Any]) -> dict[str, Any]:
    given = {key: value for key, value in options.items() if key not in ("device", "threads")}
    return {key.upper(): value for key, value in given.items() if value is not None}


class OpenVINO(Runtime):
    """ONNX, TFLite and IR models on Intel's OpenVINO."""

    formats = (".xml", ".onnx", ".tflite")
    install_hint = "Install it with: {python} -m pip install openvino"
    options = (
        Option("device", "The device, such as CPU, GPU, NPU or HETERO:GPU,CPU.", default="CPU", harmless=True),
        THREADS,
        Option(
            PRECISION,
            "f32, f16 or bf16. Unless set, f32 on the CPU and the device's own choice elsewhere.",
            harmless=True,
        ),
        Option("CACHE_DIR", "A folder of compiled models.", Path, runs_code=True),
        Option("CONFIG_FILE", "A file that describes custom kernels.", Path, runs_code=True, harmless=True),
        Option("*", "Any other property of the device, such as LP_TRANSFORMS_MODE=NO."),
    )

    def __init__(self, model: Path, options: Mapping[str, Any]) -> None:
        import openvino

        self.model, self.settings = model, options
        self._core, self._device = openvino.Core(), options["device"].upper()
        self._check_devices()
        file_ports = read_ports(model) if model.suffix.lower() == ".tflite" else None
        self._compiled = self.compile({})
        self._request = self._compiled.create_infer_request()
        self.inputs, self.outputs = _specs(self._compiled.inputs, "input"), _specs(self._compiled.outputs, "output")
        if file_ports:
            self.inputs, self.outputs = _as_in(self.inputs, file_ports[0]), _as_in(self.outputs, file_ports[1])
        asked, used = options[PRECISION], self._precision()
        if asked and used and asked.lower() not in (used, "dynamic"):
            warn(f"OpenVINO's {self._device} runs in {used} here, though {PRECISION}={asked} was asked for.")

    @classmethod
    def side_files(cls, model: Path) -> list[str]:
        return [model.with_suffix(".bin").name] if model.suffix.lower() == ".xml" else []

    @classmethod
    def version(cls) -> str:
        import openvino

        return str(openvino.__version__).partition("-")[0]

    def compile(self, extra_properties: Mapping[str, Any]) -> Any:
        """The model, compiled afresh with the user's properties and these."""
        properties = {**self._defaults(), **self._properties(), **extra_properties}
        try:
            return self._core.compile_model(str(self.model), self._device, properties)
        except RuntimeError as error:
            given = ", ".join(f"{key}={value}" for key, value in self._properties().items())
            for key in self._properties():
                if key in str(error):
                    self._check_property(key)
            cure = f"Check the model, and the properties {given}." if given else "Check that it supports the model."
            raise InputError(f"OpenVINO cannot load {self.model} on {self._device}: {_cause(error)}. {cure}") from None

    def infer(self, feeds: Tensors) -> Tensors:
        results = self._request.infer([feeds[spec.name] for spec in self.inputs], share_outputs=True)
        return {spec.name: np.array(results[position]) for position, spec in enumerate(self.outputs)}

    def reset(self) -> None:
        self._request.reset_state()

    def details(self) -> dict[str, Any]:
        devices = as_list(self._compiled.get_property("EXECUTION_DEVICES"))
        return {"devices": devices, "precision": self._precision()}

    def placement(self) -> list[dict[str, Any]] | None:
        kind, _, listed = self._device.partition(":")
        if kind == "HETERO":
            graph = self._core.read_model(str(self.model))
            devices = self._core.query_model(graph, self._device, self._properties())
            ops = [(op.friendly_name, op.get_type_name()) for op in graph.get_ordered_ops()]
        elif kind in _VIRTUAL_DEVICES:
            return None  # they may move from one device to another between frames
        else:
            graph = self._compiled.get_runtime_model()
            ops = [(op.friendly_name, _layer_type(op)) for op in graph.get_ordered_ops()]
            devices = {name: self._device for name, _ in ops}
        accelerated = not (listed or kind).startswith("CPU")
        return [
            {"name": name, "op_type": op_type, "backend": devices[name]}
            | {"fallback": accelerated and devices[name] == "CPU"}
            for name, op_type in ops
            if op_type not in _NOT_COMPUTED and name in devices
        ]

    def acceleration(self, feeds: Tensors) -> tuple[str | None, int | None]:
        wanted = next((device for device in self._named_devices() if _family(device) != "CPU"), None)
        if wanted is None:
            return None, None
        placement = self.placement()
        if placement is not None:
            return wanted, sum(_family(op["backend"]) == _family(wanted) for op in placement)
        # While AUTO compiles for its real choice, it names the CPU that stands in, in parentheses.
        used = self.details()["devices"]
        may_be_used = any(device.startswith("(") or _family(device) == _family(wanted) for device in used)
        return wanted, None if may_be_used else 0

    def profile(self, feeds: list[Tensors], warmup: int, runs: int) -> list[OpSamples]:

        return profile(self, feeds, warmup, runs)

    @classmethod
    def is_parallel(cls, options: Mapping[str, Any]) -> bool:
        return bool(options["device"].upper() == "CPU")

    @classmethod
    def equivalents(cls, options: Mapping[str, Any]) -> list[dict[str, Any]]:
        if not cls.is_parallel(options):
            return []
        changes: list[dict[str, Any]] = [{}, _NO_FUSED_KERNELS, other_thread_count(options)]
        return [{**change, **_NO_INT8_KERNELS} for change in changes]

    @classmethod
    def remedies(cls, options: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        on_cpu = cls.is_parallel(options)
        found = {"saturation": dict(_NO_INT8_KERNELS), "fusion": dict(_NO_FUSED_KERNELS)} if on_cpu else {}
        if (options.get(PRECISION) or ("f32" if on_cpu else "")).lower() != "f32":
            found["overflow"] = {PRECISION: "f32"}
        return found

    @classmethod
    def script(cls, model: str, options: Mapping[str, Any]) -> str | None:
        device = options["device"].upper()
        properties = ({PRECISION: "f32"} if device == "CPU" else {}) | _properties(options)
        return f"""import openvino

model = openvino.Core().compile_model({model!r}, {device!r}, {properties!r})
outputs = model(list(inputs.values()))[0]"""

    def _defaults(self) -> dict[str, Any]:
        """On a CPU with bf16 the default would be bf16, and a float model's results would depend on the machine."""
        defaults = {"INFERENCE_NUM_THREADS": self.settings["threads"], PRECISION: "f32"}
        for_cpu = {key: value for key, value in defaults.items() if key not in self._properties()}
        if self._device.partition(":")[0] in ("AUTO", "MULTI", "HETERO"):
            return {"DEVICE_PROPERTIES": {"CPU": for_cpu}}
        return for_cpu if [*map(_family, self._named_devices())] == ["CPU"] else {}

    def _named_devices(self) -> list[str]:
        """The real devices that were asked for, best first. A minus sign rules one out."""
        kind, _, listed = self._device.partition(":")
        if kind not in _VIRTUAL_DEVICES:
            return [self._device]
        listed = listed or self._properties().get("MULTI_DEVICE_PRIORITIES", "").upper()
        return [device for device in as_list(listed) if not device.startswith("-")]

    def _properties(self) -> dict[str, Any]:
        return _properties(self.settings)

    def _precision(self) -> str | None:
        """One name, or each device's where those of a virtual device differ."""
        with contextlib.suppress(RuntimeError, AttributeError):  # most virtual devices have none of their own
            return str(self._compiled.get_property(PRECISION).get_type_name())
        supported = self._compiled.get_property("SUPPORTED_PROPERTIES")
        devices = self._compiled.get_property("DEVICE_PROPERTIES") if "DEVICE_PROPERTIES" in supported else {}
        used = {device: own[PRECISION].get_type_name() for device, own in devices.items() if PRECISION in own}
        if len(set(used.values())) > 1:
            return ", ".join(f"{precision} on {device}" for device, precision in used.items())
        return next(iter(used.values()), None)

    def _check_devices(self) -> None:
        """A virtual device skips a missing device, and ignores an unknown property, without a word."""
        if self._device == "CPU":
            return  # listing the devices loads every plug-in
        kind, _, listed = self._device.partition(":")
        available = self._core.available_devices
        wanted = as_list(listed) if kind in _VIRTUAL_DEVICES else [self._device]
        for device in wanted:
            if not any(_family(device) == _family(known) for known in available):
                raise InputError(
                    f"OpenVINO finds no device {device} here; it has {', '.join(available)}. "
                    "Install the device's driver, or choose another with -o device=..."
                )
        if kind in _VIRTUAL_DEVICES:
            for key in self._properties():
                self._check_property(key)

    def _check_property(self, key: str) -> None:
        kind = self._device.partition(":")[0]
        devices = [kind, *self._core.available_devices] if kind in _VIRTUAL_DEVICES else [kind]
        known = [name for device in devices for name in self._core.get_property(device, "SUPPORTED_PROPERTIES")]
        if key not in (*known, *_UNLISTED_PROPERTIES):
            hint = did_you_mean(key, ["device", "threads", *known, *_UNLISTED_PROPERTIES])
            raise InputError(
                f"OpenVINO's {self._device} has no property {key}.{hint} "
                "The runtime's options are device, threads and the device's own properties."
            )


def _family(device: str) -> str:
    """GPU, for GPU.1 and GPU(4)."""
    return re.sub(r"^-|[.(].*", "", device)


def _layer_type(op: Any) -> str:
    facts = op.get_rt_info()
    return str(facts["layerType"].astype(str) if "layerType" in facts else op.get_type_name())


def _cause(error: Exception) -> str:
    """OpenVINO's message without the places in its source that it passed through."""
    lines = [line.strip() for line in str(error).splitlines()]
    return " ".join(line for line in lines if line and not line.startswith(("Exception from", "Check '"))).rstrip(".")


def _specs(ports: Sequence[Any], role: str) -> tuple[TensorSpec, ...]:
    return tuple(_spec(name, port, role) for name, port in zip(distinct_names([*map(_name, ports)], role), ports))


def _name(port: Any) -> str:
    """A port gathers the names of the tensors that were merged into it. Its node is called after the model's own."""
    own = port.get_node().friendly_name.removesuffix("/sink_port_0")
    return str(own if own in port.names else min(port.names, default=""))


def _spec(name: str, port: Any, role: str) -> TensorSpec:
    element, shape = port.get_element_type(), port.get_partial_shape()
    if not _PLAIN_TYPES.fullmatch(element.get_type_name()) or (role == "input" and shape.rank.is_dynamic):
        raise InputError(
            f"The model's {role} {name} is {element.get_type_name()} {shape}; xcheck handles tensors of numpy's real "
            "number types, with a known rank. Export the model with a plain tensor there."
        )
    sizes = () if shape.rank.is_dynamic else tuple(axis.get_length() if axis.is_static else None for axis in shape)
    return TensorSpec(name, element.to_dtype().name, sizes)


def _as_in(specs: Sequence[TensorSpec], in_file: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
    """OpenVINO keeps a quantized .tflite's integer ports, but drops their scales."""
    by_name = {spec.name: spec for spec in in_file}
    originals = [by_name[spec.name] for spec in specs] if {spec.name for spec in specs} == set(by_name) else in_file
    if [spec.dtype for spec in specs] != [spec.dtype for spec in originals]:
        raise InputError("OpenVINO changed the model's inputs or outputs, so their scales are unknown. Use litert.")
    return tuple(dataclasses.replace(original, shape=spec.shape) for spec, original in zip(specs, originals))
