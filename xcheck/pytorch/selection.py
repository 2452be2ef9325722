"""The one model of a script that a build or a run is about."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path

from xcheck.pytorch.census import Census, Sighting, call_hash, module_digest
from xcheck.pytorch.flat_model import FlatModel
from xcheck.pytorch.script import Call, EnoughSeen, run_script
from xcheck.pytorch.state import Snapshot
from xcheck.pytorch.trees import named_inputs, with_tensors
from xcheck.records.errors import InputError, some


def select_model(script: Path, arguments: Sequence[str], selector: str | None) -> FlatModel:
    """The model whose hash starts with `selector`; without one, the only model that has weights."""
    return _by_hash(script, arguments, selector.lower()) if selector else _only_model(script, arguments)


def _by_hash(script: Path, arguments: Sequence[str], selector: str) -> FlatModel:
    census = Census(math.inf)
    found: list[tuple[Call, Sighting]] = []

    def listen(call: Call) -> None:
        sighting = None if found else census.add(call)
        if sighting and sighting.hash.startswith(selector):
            found.append((call, sighting))
        if found:
            raise EnoughSeen  # before the call, so that the weights are the ones that were hashed

    run_script(script, arguments, listen)
    if not found:
        outer = [sighting for sighting in census.sightings.values() if not sighting.depth]
        raise InputError(
            f"{script.name} calls no model with the hash {selector}; it calls {_listing(outer) or 'none at all'}. "
            "A hash changes with the weights and the input shapes: run `xcheck discover` with the same arguments."
        )
    return FlatModel(*found[0])


def _only_model(script: Path, arguments: Sequence[str]) -> FlatModel:
    census = Census(0)
    calls: dict[str, tuple[Call, Snapshot]] = {}

    def listen(call: Call) -> None:
        sighting = census.add(call)
        if sighting and sighting.calls == 1:
            for stale in calls.keys() - census.sightings.keys():
                del calls[stale]
            calls[sighting.hash] = (_frozen(call), Snapshot(call.module, call.args, call.kwargs))

    run_script(script, arguments, listen)
    every = list(census.sightings.values())
    candidates = [sighting for sighting in every if sighting.parameters] or every
    if not candidates:
        raise InputError(f"{script.name} calls no PyTorch model. Make it call one on an example input: model(x).")
    if len(candidates) > 1:
        raise InputError(f"{script.name} calls several models: {_listing(candidates)}. Choose: {script.name}::HASH.")
    sighting = candidates[0]
    call, before = calls[sighting.hash]
    before.restore()  # the script's own call fills caches, and moves the statistics of a batch norm that is training
    if call_hash(call, module_digest(call.module)) != sighting.hash:
        raise InputError(
            f"{script.name} changes {sighting.name} after its last call. Call it once more at the end, "
            f"or choose it as it was then: {script.name}::{sighting.hash}."
        )
    return FlatModel(call, sighting)


def _frozen(call: Call) -> Call:
    """With copies of its inputs, which the model or the script may go on to change."""
    copies = (tensor.detach().clone() for tensor in named_inputs(call.module, call.args, call.kwargs).values())
    args, kwargs = with_tensors((call.args, call.kwargs), copies)
    return dataclasses.replace(call, args=args, kwargs=kwargs)


def _listing(sightings: Sequence[Sighting]) -> str:
    return some((f"{each.hash} ({each.name}, {some(each.inputs, 2)})" for each in sightings), 8)
