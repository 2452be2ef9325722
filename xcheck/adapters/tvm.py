"""Libraries that the `tvm` stage compiled, on TVM's virtual machine."""

from __future__ import annotations

import os
import re
import time
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from xcheck.adapters.base import THREADS, Runtime
from xcheck.adapters.signature import built_beside, read_signature, signature_file
from xcheck.process.toolchains import Toolchain
from xcheck.records.tensors import Tensors
from xcheck.records.timing import OpSamples

TOOLCHAIN = Toolchain("tvm", {"apache-tvm": "tvm"}, helpers=("apache-tvm-ffi",))
# Words that belong to their neighbor in the name of an op, such as max_pool2d.
_OP_WORD = re.compile(r"(?:(?:adaptive|avg|max|layer|batch|strided|expand|leaky|tir|log|permute)_)*[a-z][a-z0-9]*")


class TVM(Runtime):
    """Models compiled by `xcheck build ... tvm`, on the CPU."""

    formats = (".so",)
    toolchain = TOOLCHAIN
    model_is_code = True
    options = (THREADS,)

    def __init__(self, model: Path, options: Mapping[str, Any]) -> None:
        signature, weights_file = read_signature(model), built_beside(model, Path(f"{model}.npz"))
        os.environ.update(TVM_NUM_THREADS=str(options["threads"]), TVM_BIND_THREADS="0")
        import tvm

        self.inputs, self.outputs = signature.inputs, signature.outputs
        self._tensor = tvm.runtime.tensor
        with np.load(weights_file, allow_pickle=False) as weights:
            self._weights = [self._tensor(weights[f"arr_{index}"]) for index in range(len(weights.files))]
        self._library = tvm.runtime.load_module(str(model))
        self._machine = self._new_machine()
        self._main = self._machine["main"]

    @classmethod
    def side_files(cls, model: Path) -> list[str]:
        return [signature_file(model).name, f"{model.name}.npz"]

    @classmethod
    def version(cls) -> str:
        import tvm

        return str(tvm.__version__)

    def infer(self, feeds: Tensors) -> Tensors:
        results = self._main(*self._arguments(feeds))
        return {
            spec.name: result.numpy() if hasattr(result, "numpy") else np.array(result, spec.dtype)
            for spec, result in zip(self.outputs, results if len(self.outputs) > 1 else [results])
        }

    def profile(self, feeds: list[Tensors], warmup: int, runs: int) -> list[OpSamples]:
        from tvm import relax

        machine = self._new_machine()
        calls: list[tuple[str, float]] = []
        began = 0

        def instrument(_function: object, name: str, is_before: bool, *_: object) -> Any:
            nonlocal began
            if not is_before and not name.startswith("vm.builtin"):
                calls.append((str(name), (time.perf_counter_ns() - began) / 1000))
            began = time.perf_counter_ns()
            return relax.VMInstrumentReturnKind.NO_OP

        machine.set_instrument(instrument)
        # By place as well as name: layers of one shape share a kernel.
        samples: dict[tuple[int, str], list[float]] = defaultdict(list)
        for run in range(warmup + runs):
            calls.clear()
            machine["main"](*self._arguments(feeds[run % len(feeds)]))
            if run >= warmup:
                for place, (name, microseconds) in enumerate(calls):
                    samples[place, name].append(microseconds)
        return [
            OpSamples(f"{place}:{name}", name, tuple(times), _op_types(name), backend="CPU")
            for (place, name), times in samples.items()
        ]

    def _new_machine(self) -> Any:
        import tvm
        from tvm import relax

        return relax.VirtualMachine(self._library, tvm.cpu())

    def _arguments(self, feeds: Tensors) -> list[Any]:
        return [*(self._tensor(feeds[spec.name]) for spec in self.inputs), *self._weights]


def _op_types(kernel: str) -> tuple[str, ...]:
    """`fused_conv2d1_add3_relu1` holds conv2d, add and relu."""
    if kernel.endswith("_weight_prepack"):
        return ("layout_rewrite",)
    words = _OP_WORD.findall(kernel.removeprefix("fused_").removesuffix("_prepacked"))
    return tuple(word.rstrip("0123456789").removeprefix("tir_") for word in words)
