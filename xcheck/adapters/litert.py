"""TFLite models on LiteRT, or on `tflite_runtime` where a board has only that."""

from __future__ import annotations

import ctypes
import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from xcheck.adapters.base import THREADS, Runtime, count_on, other_thread_count
from xcheck.adapters.tflite_ports import (
    TFLITE_SUFFIXES,
    distinct_names,
    has_resource_variables,
    has_variable_tensors,
    port_spec,
)
from xcheck.records.errors import InputError
from xcheck.records.options import Option, with_prefix
from xcheck.records.tensors import Tensors, TensorSpec
from xcheck.records.timing import OpSamples

_RESOLVERS = {"reference": "BUILTIN_REF", "builtin": "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "xnnpack": "AUTO"}


def _package() -> Any:
    try:
        return importlib.import_module("ai_edge_litert")
    except ImportError as error:
        try:
            return importlib.import_module("tflite_runtime")
        except ImportError:
            raise error from None


class LiteRT(Runtime):
    """TFLite models on LiteRT's three kernel sets, or on an external delegate."""

    formats = TFLITE_SUFFIXES
    install_hint = "Install it with: {python} -m pip install ai-edge-litert"
    options = (
        Option("kernels", "The set of CPU kernels.", default="xnnpack", choices=tuple(_RESOLVERS)),
        THREADS,
        Option("delegate", "An external delegate's library.", runs_code=True, harmless=True),
        Option("delegate.*", "An option of that delegate, such as delegate.backend_type=htp.", runs_code=True),
    )

    def __init__(self, model: Path, options: Mapping[str, Any]) -> None:
        self.model, self.settings = model, options
        self._api = importlib.import_module(f"{_package().__name__}.interpreter")
        self._shapes: list[tuple[int, ...]]
        self._load()
        # Only a new interpreter has new resource variables, and a delegate may keep its own copy of a variable tensor.
        self._must_reload = has_resource_variables(model) or bool(options["delegate"] and has_variable_tensors(model))
        self._input_details = self._interpreter.get_input_details()
        output_details = self._interpreter.get_output_details()
        self.inputs = _specs(self._input_details, "input")
        self.outputs = _specs(output_details, "output")
        self._output_indices = {spec.name: detail["index"] for spec, detail in zip(self.outputs, output_details)}

    @classmethod
    def version(cls) -> str:
        return str(_package().__version__)

    def infer(self, feeds: Tensors) -> Tensors:
        arrays = [feeds[spec.name] for spec in self.inputs]
        if [array.shape for array in arrays] != self._shapes:
            for detail, array in zip(self._input_details, arrays):
                self._interpreter.resize_tensor_input(detail["index"], array.shape)
            self._interpreter.allocate_tensors()
            self._shapes = [array.shape for array in arrays]
        for detail, array in zip(self._input_details, arrays):
            self._interpreter.set_tensor(detail["index"], array)
        self._has_run = True
        self._interpreter.invoke()
        return {name: self._interpreter.get_tensor(index) for name, index in self._output_indices.items()}

    def reset(self) -> None:
        if self._must_reload and self._has_run:
            self._load()
        self._interpreter.reset_all_variables()

    def details(self) -> dict[str, Any]:
        return {"package": _package().__name__}

    def placement(self) -> list[dict[str, Any]] | None:
        nodes = self._interpreter._get_ops_details()
        ops = [node for node in nodes if node["op_name"] != "DELEGATE"]
        external = Path(self.settings["delegate"]).name if self.settings["delegate"] else None
        wanted = external or ("XNNPACK" if self.settings["kernels"] == "xnnpack" else "CPU")
        backends = {}
        for node in nodes[len(ops) :]:
            backend = external if external and node["index"] < self._nodes_before_xnnpack else "XNNPACK"
            backends.update(dict.fromkeys(_replaced_ops(node, ops), backend))
        return [
            {"name": self._tensor_name(op), "op_type": op["op_name"], "backend": backends.get(op["index"], "CPU")}
            | {"fallback": backends.get(op["index"], "CPU") != wanted}
            for op in ops
        ]

    def acceleration(self, feeds: Tensors) -> tuple[str | None, int | None]:
        if not self.settings["delegate"]:
            return None, None
        delegate = Path(self.settings["delegate"]).name
        return delegate, count_on(delegate, self.placement())

    def profile(self, feeds: list[Tensors], warmup: int, runs: int) -> list[OpSamples]:
        from xcheck.adapters.litert_profile import profile

        return profile(self, feeds, warmup, runs)

    @classmethod
    def complete_options(cls, model: Path, options: Mapping[str, Any]) -> dict[str, Any]:
        """A delegate that is a file here gets its absolute path. Any other name is left to the system's loader."""
        library = Path(options["delegate"] or "").expanduser()
        return {"delegate": str(library.absolute())} if library.is_file() else {}

    @classmethod
    def is_parallel(cls, options: Mapping[str, Any]) -> bool:
        return not options["delegate"]

    @classmethod
    def equivalents(cls, options: Mapping[str, Any]) -> list[dict[str, Any]]:
        others: list[dict[str, Any]] = [{"kernels": kernels} for kernels in _RESOLVERS if kernels != options["kernels"]]
        return [*others, other_thread_count(options)]

    @classmethod
    def remedies(cls, options: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        return {} if options["delegate"] else {"fusion": {"kernels": "reference"}}

    @classmethod
    def script(cls, model: str, options: Mapping[str, Any]) -> str | None:
        delegate = f"litert.load_delegate({options['delegate']!r}, {with_prefix(options, 'delegate.')!r})"
        return f"""from ai_edge_litert import interpreter as litert

model = litert.Interpreter(
    {model!r},
    experimental_op_resolver_type=litert.OpResolverType.{_RESOLVERS[options["kernels"]]},
    experimental_delegates=[{delegate if options["delegate"] else ""}],
)
model.allocate_tensors()
for tensor in model.get_input_details():
    model.set_tensor(tensor["index"], inputs[tensor["name"]])
model.invoke()
outputs = model.get_tensor(model.get_output_details()[0]["index"])"""

    def _load(self) -> None:
        self._interpreter: Any = None  # first, since a device may hold one model at a time
        self._interpreter = self._api.Interpreter(
            model_path=str(self.model),
            num_threads=self.settings["threads"],
            experimental_op_resolver_type=getattr(self._api.OpResolverType, _RESOLVERS[self.settings["kernels"]]),
            experimental_delegates=self._delegates(),
        )
        # The external delegate has taken its nodes by now; XNNPACK takes what is left during allocation.
        self._nodes_before_xnnpack = len(self._interpreter._get_ops_details())
        self._allocate()
        self._shapes = [tuple(detail["shape"]) for detail in self._interpreter.get_input_details()]
        self._has_run = False

    def _delegates(self) -> list[Any]:
        library = self.settings["delegate"]
        if not library:
            if with_prefix(self.settings, "delegate."):
                raise InputError("-o delegate.KEY sets an option of a delegate. Name it with -o delegate=LIBRARY.")
            return []
        try:
            # LiteRT's own wrapper fails a second time, in its destructor, on a library that does not load.
            ctypes.CDLL(library).tflite_plugin_create_delegate  # noqa: B018
            return [self._api.load_delegate(library, with_prefix(self.settings, "delegate."))]
        except (OSError, ValueError, AttributeError) as error:
            cause = " ".join(str(error).split()).rstrip(".")
            raise InputError(f"Cannot load the delegate {library}: {cause}. Check its path and options.") from None

    def _allocate(self) -> None:
        try:
            self._interpreter.allocate_tensors()
        except RuntimeError as error:
            if "unresolved custom op" not in str(error):
                raise
            raise InputError(
                f"{self.model} needs a custom op that LiteRT lacks ({str(error).splitlines()[0].rstrip('.')}). It was "
                "compiled for an accelerator: name that delegate with -o delegate=LIBRARY, use the vendor's runtime, "
                "or run it on the device and `xcheck import` its outputs."
            ) from None

    def _tensor_name(self, op: Mapping[str, Any]) -> str:
        names = self._interpreter._interpreter
        try:
            return str(names.TensorName(int(op["outputs"][0]), 0))
        except TypeError:  # tflite_runtime before subgraphs could be named
            return str(names.TensorName(int(op["outputs"][0])))
        except IndexError:
            return f"{op['op_name']}:{op['index']}"


def _replaced_ops(delegate_node: Mapping[str, Any], ops: list[dict[str, Any]]) -> set[int]:
    """The ops between a delegate node's inputs and its outputs."""
    producers = {int(tensor): op for op in ops for tensor in op["outputs"]}
    boundary = {int(tensor) for tensor in delegate_node["inputs"]}
    replaced: set[int] = set()
    pending = [int(tensor) for tensor in delegate_node["outputs"]]
    while pending:
        tensor = pending.pop()
        op = producers.get(tensor)
        if op is not None and tensor not in boundary and op["index"] not in replaced:
            replaced.add(op["index"])
            pending.extend(int(source) for source in op["inputs"])
    return replaced


def _specs(details: list[dict[str, Any]], role: str) -> tuple[TensorSpec, ...]:
    specs = []
    for name, detail in zip(distinct_names([detail["name"] for detail in details], role), details):
        quantization = detail["quantization_parameters"]
        dtype, shape = np.dtype(detail["dtype"]).name, detail["shape_signature"]
        specs.append(port_spec(name, dtype, shape, quantization["scales"], quantization["zero_points"]))
    return tuple(specs)
