"""The distinct models among a script's calls."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from xcheck.pytorch.hashing import call_hash, module_digest, revision
from xcheck.pytorch.patching import is_library
from xcheck.pytorch.script import Call, run_script
from xcheck.pytorch.trees import dtype_name, named_inputs
from xcheck.records.errors import warn
from xcheck.records.tensors import TensorSpec

_MOST_VARIANTS = 20  # of one module: text generation calls it with a new shape for every token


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
