"""A captured call as a module that takes tensors and returns tensors, which is what exporters and runtimes want."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from xcheck.pytorch.census import Sighting
from xcheck.pytorch.script import Call
from xcheck.pytorch.state import Snapshot
from xcheck.pytorch.trees import named_inputs, named_outputs, with_tensors
from xcheck.records.errors import InputError, warn
from xcheck.records.tensors import Array, TensorSpec

_TRAINS_DIFFERENTLY = (torch.nn.modules.batchnorm._BatchNorm, torch.nn.modules.dropout._DropoutNd)


class FlatModel:
    """On the CPU and in evaluation mode. Arguments that are no tensors keep the values that the script gave."""

    def __init__(self, call: Call, sighting: Sighting) -> None:
        if any(part.training and isinstance(part, _TRAINS_DIFFERENTLY) for part in call.module.modules()):
            warn(f"The script calls {sighting.name} in training mode. It is used in evaluation mode, as after .eval().")
        inputs = named_inputs(call.module, call.args, call.kwargs)
        if not inputs:
            raise InputError(f"{sighting.name} is called without a tensor. Choose a submodule: discover --max-depth 1.")
        self.sighting = sighting
        self.example = tuple(tensor.detach().cpu().contiguous().clone() for tensor in inputs.values())
        self.module = _Flat(call).cpu().eval()
        self._start = Snapshot(call.module, call.args, call.kwargs, with_parameters=True)
        with torch.no_grad():
            outputs = self.module.named(*(tensor.clone() for tensor in self.example))
        if not outputs:
            raise InputError(f"{sighting.name} returns no tensor. Choose a submodule: discover --max-depth 1.")
        self.inputs = tuple(_spec(name, tensor) for name, tensor in zip(inputs, self.example))
        self.outputs = tuple(_spec(f"{name}_out" if name in inputs else name, value) for name, value in outputs.items())
        self._start.forget_unchanged_parameters()
        self.reset()

    def reset(self) -> None:
        """Undo what calls have done to caches, buffers and counters."""
        self._start.restore()

    def infer(self, arrays: Sequence[Array]) -> list[Array]:
        tensors = [torch.tensor(array, dtype=like.dtype) for array, like in zip(arrays, self.example)]
        with torch.no_grad():
            return [to_numpy(tensor) for tensor in self.module(*tensors)]

    def facts(self) -> dict[str, Any]:
        return {"model": f"{self.sighting.name} ({self.sighting.class_name})", "hash": self.sighting.hash}


def to_numpy(tensor: Any) -> Array:
    """A copy. numpy has no bfloat16, and float32 holds it exactly."""
    return np.array((tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().numpy(), order="C")


class _Flat(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, call: Call) -> None:
        super().__init__()
        self.model = call.module
        self._arguments: Callable[[Any], Any] = lambda tensors: with_tensors((call.args, call.kwargs), iter(tensors))

    def named(self, *tensors: Any) -> dict[str, Any]:
        args, kwargs = self._arguments(tensors)
        return named_outputs(self.model(*args, **kwargs))

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        return tuple(self.named(*tensors).values())


def _spec(name: str, tensor: Any) -> TensorSpec:
    return TensorSpec(name, to_numpy(tensor).dtype.name, tuple(tensor.shape))
