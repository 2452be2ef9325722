"""Tencent's ncnn, on the CPU."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from xcheck.adapters.base import THREADS, Runtime, other_thread_count
from xcheck.adapters.command_files import SYNTAX, format_ports, parse_ports
from xcheck.adapters.signature import ModelSignature, read_signature, signature_file
from xcheck.process.toolchains import Toolchain
from xcheck.records.errors import InputError, ToolError
from xcheck.records.options import Option
from xcheck.records.tensors import Array, Tensors, TensorSpec

NCNN = Toolchain("ncnn", {"ncnn": "ncnn"})
# A .bin starts with the tag of its first weights.
_PRECISIONS = {0: "float32", 0x01306B47: "float16", 0x000D4B38: "int8"}
_COPIES = ("Input", "Split")


class Ncnn(Runtime):
    """ncnn's .param models, with their .bin, on the CPU."""

    formats = (".param",)
    toolchain = NCNN
    options = (
        THREADS,
        Option("storage", "The type of tensors between layers.", str, "float32", ("float32", "float16", "bfloat16")),
        Option("winograd", "Allow Winograd's algorithm for convolutions.", bool, True),
        Option("inputs", f"For a model that xcheck did not build: its inputs in order, as {SYNTAX}.", harmless=True),
    )

    def __init__(self, model: Path, options: Mapping[str, Any]) -> None:
        self._weights, self._storage = model.with_suffix(".bin"), options["storage"]
        if not self._weights.is_file():
            raise InputError(f"{model.name} keeps its weights in {self._weights.name}, which is missing. Copy it too.")
        self._net = _load(model, self._weights, options)
        self._sources, self._sinks = _in_order(self._net.input_names()), _in_order(self._net.output_names())
        signature = _signature(model, options)
        if len(signature.inputs) != len(self._sources):
            raise InputError(f"{model.name} reads {', '.join(self._sources)}. Describe each of those in -o inputs.")
        self.inputs = signature.inputs
        # A blob has no batch axis. The signature says which axis of each tensor that is, if any.
        self._batch_axes: dict[str, int | None] = signature.extras.get("batch_axes", {})
        self._names = dict(zip(self._sinks, [spec.name for spec in signature.outputs] or self._sinks))
        try:
            found = self.infer({spec.name: np.zeros([n or 1 for n in spec.shape], spec.dtype) for spec in self.inputs})
        except ToolError as error:
            raise InputError(f"{error} Check the shapes of the inputs: {format_ports(self.inputs)}.") from None
        self.outputs = tuple(TensorSpec(name, values.dtype.name, values.shape) for name, values in found.items())

    @classmethod
    def version(cls) -> str:
        import ncnn

        return str(ncnn.__version__)

    @classmethod
    def side_files(cls, model: Path) -> list[str]:
        return [model.with_suffix(".bin").name, signature_file(model).name]

    def infer(self, feeds: Tensors) -> Tensors:
        with self._fed(feeds) as extractor:
            return {self._names[blob]: self._extract(extractor, blob) for blob in self._sinks}

    def layers(self, feeds: Tensors) -> Tensors:
        blobs, found = self._net.blobs(), {}
        with self._fed(feeds) as extractor:
            extractor.set_light_mode(False)  # or a blob is dropped, or overwritten, once it has been read
            for layer in self._net.layers():
                for place, index in enumerate(() if layer.type in _COPIES else layer.tops):
                    name = f"{layer.name}:{place}" if place else layer.name  # pnnx only numbers its blobs
                    found[self._names.get(blobs[index].name, name)] = self._extract(extractor, blobs[index].name)
            return found | {name: self._extract(extractor, blob) for blob, name in self._names.items()}

    def details(self) -> dict[str, Any]:
        with self._weights.open("rb") as file:
            weights = _PRECISIONS.get(int.from_bytes(file.read(4), "little"))
        return {"precision": weights if self._storage == "float32" or weights == "int8" else self._storage}

    @classmethod
    def options_like(
        cls, model: Path, options: Mapping[str, Any], inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
    ) -> dict[str, Any]:
        if options["inputs"] or not inputs or signature_file(model).is_file():
            return {}
        return {"inputs": format_ports([dataclasses.replace(spec, shape=(1, *spec.shape[1:])) for spec in inputs])}

    @classmethod
    def is_parallel(cls, options: Mapping[str, Any]) -> bool:
        return True

    @classmethod
    def equivalents(cls, options: Mapping[str, Any]) -> list[dict[str, Any]]:
        return [other_thread_count(options), {"winograd": not options["winograd"]}]

    @contextmanager
    def _fed(self, feeds: Tensors) -> Iterator[Any]:
        import ncnn

        with self._net.create_extractor() as extractor:
            for blob, spec in zip(self._sources, self.inputs):
                values = np.ascontiguousarray(feeds[spec.name], np.float32 if "float" in spec.dtype else np.int32)
                axis = self._batch_axes.get(blob, 0)
                mat = ncnn.Mat(values) if axis is None else ncnn.Mat(values, batch_index=axis)
                extractor.input(blob, mat.clone())
            yield extractor

    def _extract(self, extractor: Any, blob: str) -> Array:
        status, mat = extractor.extract(blob)
        if status or mat.empty():
            raise ToolError(f"ncnn failed to compute the blob {blob} (status {status}).")
        axis = self._batch_axes.get(blob, 0)
        return np.array(mat.numpy() if axis is None else mat.numpy(batch_index=axis))


def _load(model: Path, weights: Path, options: Mapping[str, Any]) -> Any:
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads, net.opt.use_winograd_convolution = options["threads"], options["winograd"]
    # Its own default is float16 on the CPUs that have it, so that results would depend on the machine.
    is_half = options["storage"] == "float16"
    net.opt.use_fp16_storage = net.opt.use_fp16_packed = net.opt.use_fp16_arithmetic = is_half
    net.opt.use_bf16_storage = options["storage"] == "bfloat16"
    if net.load_param(str(model)):
        raise InputError(f"ncnn cannot read {model}. Check that it is a whole .param, of layers that ncnn has.")
    if net.load_model(str(weights)):
        raise InputError(f"ncnn cannot read {weights}. Check that it is whole, and belongs to {model.name}.")
    return net


def _signature(model: Path, options: Mapping[str, Any]) -> ModelSignature:
    if options["inputs"]:
        return ModelSignature(parse_ports(options["inputs"], "inputs"), ())
    if signature_file(model).is_file():
        return read_signature(model)
    raise InputError(
        f"{model.name} does not say what its inputs are. Give --like REFERENCE, or -o inputs=x=float32,1x3x224x224."
    )


def _in_order(blobs: Sequence[str]) -> list[str]:
    """pnnx numbers them as in its source, and ncnn lists them as they are computed."""
    is_numbered = all(re.fullmatch(r"(in|out)\d+", blob) for blob in blobs)
    return sorted(blobs, key=lambda blob: (len(blob), blob)) if is_numbered else list(blobs)
