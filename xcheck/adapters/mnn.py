"""Alibaba's MNN, on the CPU.

`MNN.tools` and the package's console scripts install a further package and upload usage, so nothing here touches them.
"""

from __future__ import annotations

import re
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from xcheck.adapters.base import THREADS, Runtime
from xcheck.formats.files import mapped
from xcheck.formats.flatbuffer import FlatTable
from xcheck.process.toolchains import Toolchain
from xcheck.records.errors import InputError, ToolError
from xcheck.records.options import Option
from xcheck.records.tensors import Array, Tensors, TensorSpec
from xcheck.records.timing import OpSamples

TOOLCHAIN = Toolchain("mnn", {"mnn": "MNN"})
_TYPES = {"float32": "Float", "int32": "Int", "uint8": "Uint8"}  # it keeps int64 and bool as int32
_NET_OPS, _NET_OUTPUTS = 3, 4  # field numbers in its schema
# Ops that it adds to change a layout or a type. Their tensors repeat others, and no model has their names.
_ADDED = re.compile(r"_raster_\d+$|___tr4")
_OpVisitor = Callable[[Sequence[Any], Any], object]


class MNN(Runtime):
    """MNN's .mnn models, on the CPU."""

    formats = (".mnn",)
    toolchain = TOOLCHAIN
    options = (
        THREADS,
        Option("mode", "What MNN calls precision; low allows float16.", str, "high", ("high", "normal", "low")),
    )

    def __init__(self, model: Path, options: Mapping[str, Any]) -> None:
        import MNN

        order = _output_names(model)
        self._library, self._net = MNN, MNN.Interpreter(str(model))
        self._session = self._net.createSession({"numThread": options["threads"], "precision": options["mode"]})
        self._sources = self._net.getSessionInputAll(self._session)
        self.inputs = tuple(self._spec(name, tensor) for name, tensor in self._sources.items())
        is_free = any(None in spec.shape for spec in self.inputs)
        sinks = self._net.getSessionOutputAll(self._session)
        self._sinks = {name: sinks[name] for name in (*order, *sinks) if name in sinks}
        self.outputs = tuple(self._spec(name, tensor, is_known=not is_free) for name, tensor in self._sinks.items())
        if not self.inputs or not self.outputs:
            raise InputError(f"MNN finds no inputs or no outputs in {model}. Convert it again.")

    @classmethod
    def version(cls) -> str:
        import MNN

        return str(MNN.version())

    @classmethod
    def side_files(cls, model: Path) -> list[str]:
        return [f"{model.name}.weight"]

    def infer(self, feeds: Tensors) -> Tensors:
        self._feed(feeds)
        _check(self._net.runSession(self._session))
        return self._results()

    def layers(self, feeds: Tensors) -> Tensors:
        found: Tensors = {}

        def keep(tensors: Sequence[Any], op: Any) -> None:
            for place, tensor in enumerate(() if _ADDED.search(op.getName()) else tensors):
                found[f"{op.getName()}:{place}" if place else op.getName()] = self._read(tensor)

        self._visit(feeds, lambda *_: None, keep)
        return found | self._results()

    def profile(self, feeds: list[Tensors], warmup: int, runs: int) -> list[OpSamples]:
        samples: dict[tuple[str, str, int], list[float]] = {}
        seen: Counter[str] = Counter()
        began = 0

        def begin(*_: object) -> None:
            nonlocal began
            began = time.perf_counter_ns()

        def end(_tensors: object, op: Any) -> None:
            microseconds, name = (time.perf_counter_ns() - began) / 1000, op.getName()
            seen[name] += 1
            samples.setdefault((name, op.getType().split()[0], seen[name]), []).append(microseconds)

        for run in range(warmup + runs):
            seen.clear()
            self._visit(feeds[run % len(feeds)], begin, end)
        return [
            OpSamples(name if turn == 1 else f"{name} #{turn}", name, tuple(times[warmup:]), (kind,), backend="CPU")
            for (name, kind, turn), times in samples.items()
        ]

    @classmethod
    def is_parallel(cls, options: Mapping[str, Any]) -> bool:
        return True

    def _visit(self, feeds: Tensors, before: _OpVisitor, after: _OpVisitor) -> None:
        def going_on(visitor: _OpVisitor) -> _OpVisitor:
            return lambda tensors, op: visitor(tensors, op) or True

        self._feed(feeds)
        _check(self._net.runSessionWithCallBackInfo(self._session, going_on(before), going_on(after)))

    def _feed(self, feeds: Tensors) -> None:
        """Before every run, since later ops reuse the inputs' memory."""
        resized = [name for name, tensor in self._sources.items() if tuple(tensor.getShape()) != feeds[name].shape]
        for name in resized:
            self._net.resizeTensor(self._sources[name], feeds[name].shape)
        if resized:
            self._net.resizeSession(self._session)
        for spec in self.inputs:
            tensor = self._sources[spec.name]
            tensor.copyFrom(self._on_host(tensor, np.asarray(feeds[spec.name], spec.dtype, order="C")))

    def _results(self) -> Tensors:
        return {name: self._read(tensor) for name, tensor in self._sinks.items()}

    def _read(self, tensor: Any) -> Array:
        """In plain order and as real values: on its side, channels are packed in fours and may be int8."""
        host = self._on_host(tensor, np.zeros(tensor.getShape(), self._dtype(tensor)))
        tensor.copyToHostTensor(host)
        return np.array(host.getNumpyData()).reshape(tensor.getShape())

    def _on_host(self, tensor: Any, values: Array) -> Any:
        library = self._library
        is_channels_last = tensor.getDimensionType() == library.Tensor_DimensionType_Tensorflow
        layout = library.Tensor_DimensionType_Tensorflow if is_channels_last else library.Tensor_DimensionType_Caffe
        return library.Tensor(
            values.shape, getattr(library, f"Halide_Type_{_TYPES[values.dtype.name]}"), values, layout
        )

    def _dtype(self, tensor: Any) -> str:
        for dtype, name in _TYPES.items():
            if tensor.getDataType() == getattr(self._library, f"Halide_Type_{name}"):
                return dtype
        raise InputError(f"A tensor of the model is none of {', '.join(_TYPES)}. Convert it with float32 tensors.")

    def _spec(self, name: str, tensor: Any, *, is_known: bool = True) -> TensorSpec:
        shape = tuple(size if size > 0 and is_known else None for size in tensor.getShape())
        return TensorSpec(name, self._dtype(tensor), shape)


def _output_names(model: Path) -> list[str]:
    """In the model's order, where a session sorts them. This also refuses most damage, on which MNN would crash."""
    try:
        with mapped(model) as content:
            net = FlatTable(content)
            if not list(net.elements(_NET_OPS)):
                raise ValueError("it holds no ops")
            return net.texts(_NET_OUTPUTS)
    except ValueError as error:
        raise InputError(f"{model} is not a whole MNN model ({error}). Copy or convert it again.") from None


def _check(status: int) -> None:
    if status:
        raise ToolError(f"MNN failed to run the model (error code {status}).")
