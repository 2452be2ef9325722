"""ExecuTorch programs on its host runtime."""

from __future__ import annotations

import dataclasses
import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from xcheck.adapters.base import THREADS, Runtime
from xcheck.process.toolchains import Toolchain
from xcheck.records.errors import InputError, did_you_mean
from xcheck.records.options import Option
from xcheck.records.tensors import Tensors, TensorSpec
from xcheck.records.timing import OpSamples

EXECUTORCH = Toolchain("torch", {"executorch": "executorch", "torch": "torch"})
# By the numbers of ExecuTorch's ScalarType.
_DTYPES = dict(enumerate(("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"))) | {11: "bool"}
# A program writes to its buffers with an op that works in place, such as aten::copy_, or with one made for KV caches.
_WRITES_STATE = re.compile(rb"aten::\w+_\0|llama::")


class ExecuTorch(Runtime):
    """ExecuTorch programs, on portable kernels or XNNPACK."""

    formats = (".pte",)
    toolchain = EXECUTORCH
    options = (THREADS, Option("method", "The program's method to run.", default="forward", harmless=True))

    def __init__(self, model: Path, options: Mapping[str, Any]) -> None:
        from executorch.extension.pybindings import portable_lib

        portable_lib._unsafe_reset_threadpool(options["threads"])
        self._model, self._name = model, options["method"]
        self._program, self._method = self._load(timed=False)
        self._keeps_state = bool(_WRITES_STATE.search(model.read_bytes()))
        side_file = Path(f"{model}.json")
        described = json.loads(side_file.read_bytes()) if side_file.is_file() and self._name == "forward" else {}
        self._instructions: dict[str, dict[str, Any]] = described.get("instructions", {})
        meta = self._method.metadata
        self.inputs = _specs("input", map(meta.input_tensor_meta, range(meta.num_inputs())), described)
        self.outputs = _specs("output", map(meta.output_tensor_meta, range(meta.num_outputs())), described)

    @classmethod
    def side_files(cls, model: Path) -> list[str]:
        return [f"{model.name}.json"]

    @classmethod
    def version(cls) -> str:
        from importlib.metadata import version

        return version("executorch")

    def infer(self, feeds: Tensors) -> Tensors:
        results = self._method.execute(self._tensors(feeds))
        return {spec.name: np.array(result.numpy(), order="C") for spec, result in zip(self.outputs, results)}

    def reset(self) -> None:
        if self._keeps_state:
            self._program, self._method = self._load(timed=False)

    def placement(self) -> list[dict[str, Any]] | None:
        is_delegated = any(each["backend"] != "CPU" for each in self._instructions.values())
        placed = [
            {"name": name, "op_type": op_type, "backend": each["backend"]}
            | {"fallback": is_delegated and each["backend"] == "CPU"}
            for name, each in self._instructions.items()
            for op_type in each["op_types"]
        ]
        return placed or None

    def profile(self, feeds: list[Tensors], warmup: int, runs: int) -> list[OpSamples]:
        from xcheck.formats.etdump import read_ops

        program, method = self._load(timed=True)
        for run in range(warmup + runs):
            method.execute(self._tensors(feeds[run % len(feeds)]))
        with tempfile.TemporaryDirectory(prefix="xcheck-") as folder:
            dump = Path(folder, "run.etdp")
            program.write_etdump_result_to_file(str(dump), None)
            if not dump.is_file():
                raise InputError("This ExecuTorch writes no ETDump. Use 1.5.1 or later.")
            ops = read_ops(dump.read_bytes(), "ExecuTorch's ETDump")
        return [self._described(op, warmup) for op in ops]

    def _load(self, timed: bool) -> tuple[Any, Any]:
        from executorch.runtime import Runtime as Host

        program = Host.get().load_program(self._model, enable_etdump=timed)
        if self._name not in program.method_names:
            raise InputError(
                f"{self._model.name} has no method {self._name}.{did_you_mean(self._name, program.method_names)} "
                f"Choose with -o method= from: {', '.join(sorted(program.method_names))}."
            )
        return program, program.load_method(self._name)

    def _tensors(self, feeds: Tensors) -> list[Any]:
        import torch

        # The runtime ignores strides, so any other order would give wrong outputs silently.
        return [torch.from_numpy(np.array(feeds[spec.name], order="C")) for spec in self.inputs]

    def _described(self, op: OpSamples, warmup: int) -> OpSamples:
        if op.phase == "load":
            return op
        op = dataclasses.replace(op, samples=op.samples[warmup:])
        known = self._instructions.get(op.id.partition(":")[0])
        if known is None or known["backend"] == "CPU":
            return op
        op_types = op.op_types if op.delegated else tuple(dict.fromkeys(known["op_types"]))
        return dataclasses.replace(op, backend=known["backend"], op_types=op_types)


def _specs(role: str, infos: Any, described: Mapping[str, Any]) -> tuple[TensorSpec, ...]:
    """A program holds no names. The ones that `build` wrote beside it are used if their shapes are still right."""
    tensors = [(info.dtype(), tuple(info.sizes())) for info in infos]
    if any(dtype not in _DTYPES for dtype, _ in tensors):
        raise InputError(f"An {role} of the program has a type that numpy lacks. Export it with float32 there.")
    named = described.get(f"{role}s", [])
    names = [each["name"] for each in named]
    if [tuple(each["shape"]) for each in named] != [shape for _, shape in tensors]:
        names = [role] if len(tensors) == 1 else [f"{role}_{index}" for index in range(len(tensors))]
    return tuple(TensorSpec(name, _DTYPES[dtype], shape) for name, (dtype, shape) in zip(names, tensors))
