"""The distinct models among a script's calls."""

from __future__ import annotations

import hashlib
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from xcheck.pytorch.patching import is_library
from xcheck.pytorch.script import Call, run_script
from xcheck.pytorch.trees import dtype_name, named_inputs
from xcheck.records.errors import warn
from xcheck.records.tensors import TensorSpec

HASH_LENGTH = 12
_SETTINGS = (bool, int, float)
_MOST_VARIANTS = 20  # of one module: text generation calls it with a new shape for every token


def call_hash(call: Call, module_digest: str) -> str:
    inputs = named_inputs(call.module, call.args, call.kwargs)
    shapes = [(name, str(tensor.dtype), tuple(tensor.shape)) for name, tensor in inputs.items()]
    arguments = (*enumerate(call.args), *sorted(call.kwargs.items()))
    settings = [(key, value) for key, value in arguments if isinstance(value, (*_SETTINGS, str))]
    return hashlib.sha256(repr((module_digest, shapes, settings)).encode()).hexdigest()[:HASH_LENGTH]


def module_digest(module: Any) -> str:
    digest = hashlib.sha256(re.sub("0x[0-9a-f]+", "", repr(module)).encode())  # without addresses
    for name, value in _state(module):
        if isinstance(value, torch.Tensor):
            digest.update(repr((name, str(value.dtype), tuple(value.shape))).encode())
            digest.update(_content(value))
        else:
            digest.update(repr((name, value)).encode())
    return digest.hexdigest()


def revision(module: Any) -> list[Any]:
    """Changes when the weights do, at a fraction of the cost of hashing them."""
    return [
        (id(value), 0 if value.is_inference() else value._version) if isinstance(value, torch.Tensor) else value
        for _, value in _state(module)
    ]


def _state(module: Any) -> Iterator[tuple[str, Any]]:
    """Parameters and buffers, and also the tensors and numbers that modules keep as plain attributes."""
    for path, part in module.named_modules():
        own = {name: value for name, value in vars(part).items() if name != "training" and not name.startswith("_")}
        for name, value in (*part.named_parameters(recurse=False), *part.named_buffers(recurse=False), *own.items()):
            if isinstance(value, (torch.Tensor, *_SETTINGS)) and not torch.nn.parameter.is_lazy(value):
                yield f"{path}.{name}", value
        if hasattr(part, "_weight_bias"):  # quantized modules hide their weights in a packed object
            yield from ((f"{path}.packed", value) for value in part._weight_bias() if value is not None)


def _content(tensor: Any) -> Any:
    if tensor.is_meta:
        return b""
    values = tensor.detach().dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    return values.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


@dataclass
class Sighting:
    """One module, with one set of weights, called with one set of shapes."""

    hash: str
    name: str
    class_name: str
    parameters: int
    inputs: list[TensorSpec]
    depth: int
    parent: str | None
    calls: int = 0


class Census:
    def __init__(self, max_depth: float) -> None:
        self.sightings: dict[str, Sighting] = {}
        self.crowded: set[str] = set()  # modules with more variants than are listed
        self._max_depth = max_depth
        # By id. Each entry holds its module, so that no other can take the id.
        self._digests: dict[int, tuple[Any, list[Any], str]] = {}
        self._latest: dict[int, Sighting] = {}
        self._variants: Counter[int] = Counter()
        self._unsettled: set[str] = set()  # seen only in training mode, or with weights yet to be made

    def add(self, call: Call) -> Sighting | None:
        if len(call.callers) > self._max_depth:
            return None
        key, digest = id(call.module), call_hash(call, self._digest(call.module))
        if digest not in self.sightings:
            sighting = self._describe(call, digest)
            if self._variants[key] >= _MOST_VARIANTS:
                self.crowded.add(sighting.name)
                return sighting
            self.sightings[digest] = sighting
            self._variants[key] += 1
            self._unsettled.add(digest)
        if not call.module.training and not any(map(torch.nn.parameter.is_lazy, call.module.parameters())):
            self._unsettled.discard(digest)
        self._latest[key] = self.sightings[digest]
        self.sightings[digest].calls += 1
        return self.sightings[digest]

    def _digest(self, module: Any) -> str:
        key, now = id(module), revision(module)
        if key not in self._digests or self._digests[key][1] != now:
            # Every step of training is another model, and only the last one is of interest.
            step = self._latest.pop(key, None)
            if step and step.hash in self._unsettled and self.sightings.pop(step.hash, None):
                self._variants[key] -= 1
            self._digests[key] = (module, now, module_digest(module))
        return self._digests[key][2]

    def _describe(self, call: Call, digest: str) -> Sighting:
        module = call.module
        parent = self._latest.get(id(call.callers[-1])) if call.callers else None
        name = _variable_name(module) or type(module).__name__
        if parent:
            path = next((path for path, part in call.callers[-1].named_modules() if part is module), name)
            name = f"{parent.name}.{path}"
        inputs = named_inputs(module, call.args, call.kwargs)
        return Sighting(
            digest,
            name,
            getattr(module, "original_name", type(module).__name__),
            sum(weight.numel() for weight in module.parameters() if not torch.nn.parameter.is_lazy(weight)),
            [TensorSpec(name, dtype_name(tensor), tuple(tensor.shape)) for name, tensor in inputs.items()],
            len(call.callers),
            parent.hash if parent else None,
        )


def list_models(script: str, arguments: Sequence[str], max_depth: int) -> list[Sighting]:
    """What `discover` asks of its worker."""
    census = Census(max_depth)
    run_script(Path(script), arguments, census.add)
    for name in sorted(census.crowded):
        warn(f"{name} is called with more than {_MOST_VARIANTS} sets of shapes or weights. The first are listed.")
    return list(census.sightings.values())


def _variable_name(module: Any) -> str | None:
    """What the user's code calls it, in the outermost function that has it."""
    frame: Any = sys._getframe()
    found = None
    while frame:
        if not is_library(frame.f_code.co_filename):
            names = (name for name, value in frame.f_locals.items() if value is module and name != "self")
            found = next(names, found)
        frame = frame.f_back
    return found
