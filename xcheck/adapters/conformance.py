"""Holds a runtime to its protocol. It runs where the runtime does, since a pipe's copies would hide shared buffers."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from xcheck.adapters.base import Runtime, hands_over_layers
from xcheck.adapters.hosting import open_here
from xcheck.records.errors import InputError
from xcheck.records.options import parse_options
from xcheck.records.tensors import DTYPES, Array, Tensors, TensorSpec, fits, format_shape

_WARMUP, _RUNS = 1, 2
_SAME = 1e-4  # of a tensor's largest value: threads and batches may sum in another order
_PLACEMENT_KEYS = {"name", "op_type", "backend", "fallback"}


def breaches(adapter: Sequence[str], model: str, options: Mapping[str, Any], feeds: Sequence[Tensors]) -> list[str]:
    """Each rule that it breaks. `adapter` is its module, class and name; `feeds` two batches, or none."""
    module, class_name, name = adapter

    def opened() -> closing[Runtime]:
        return closing(open_here(module, class_name, name, model, options))

    with opened() as runtime:
        if found := [*_declarations(runtime, Path(model), options), *_ports(runtime)]:
            return found
        batches = list(feeds) or [_random_batch(runtime.inputs, seed) for seed in range(2)]
        expected = _copied(runtime.timed_infer(_copied(batches[0]))[0])
        if found := list(_outputs(runtime.outputs, expected)):
            return found

        def is_steady() -> bool:
            return _agree(runtime.timed_infer(_copied(batches[0]))[0], expected)

        found += _calls(runtime, batches)
        if not is_steady():
            return [*found, "The same inputs give other outputs in a later call. Implement reset()."]
        for check in (_batches, _facts, _timings, _layers):
            found += check(runtime, batches, expected)
        if not is_steady():
            found.append("After profile() or layers(), infer() gives other outputs.")
    with opened() as again:
        if not _agree(again.timed_infer(batches[0])[0], expected):
            found.append("Loaded a second time, the model gives other outputs.")
    return found


def _declarations(runtime: Runtime, model: Path, options: Mapping[str, Any]) -> Iterator[str]:
    if not isinstance(version := runtime.version(), str) or not version:
        yield f"version() must return text, not {version!r}."
    if isinstance(runtime.formats, str) or any(each[:1] != "." or each != each.lower() for each in runtime.formats):
        yield f"formats must be a tuple of suffixes in lower case, such as ('.onnx',), not {runtime.formats!r}."
    if any(Path(name).is_absolute() or ".." in name for name in runtime.side_files(model)):
        yield "side_files() must return names of files beside the model, not paths that lead elsewhere."
    for changes in (*runtime.equivalents(options), *runtime.remedies(options).values()):
        try:
            parse_options(runtime.options, changes, "The runtime")
        except InputError as error:
            yield f"equivalents() or remedies() returns {changes}, which it refuses itself. {error}"


def _ports(runtime: Runtime) -> Iterator[str]:
    for role in ("inputs", "outputs"):
        specs = getattr(runtime, role, ())
        if not specs or not all(isinstance(spec, TensorSpec) for spec in specs):
            yield f"__init__ must set {role} to a tuple of TensorSpec."
        elif len({spec.name for spec in specs}) < len(specs):
            yield f"Two of its {role} share a name."
        else:
            for spec in specs:
                if spec.dtype not in DTYPES or not isinstance(spec.dtype, str):
                    yield f"The dtype of {spec.name} must be a name such as 'float32', not {spec.dtype!r}."
                if any(size is not None and size < 0 for size in spec.shape):
                    yield f"The shape of {spec.name} must have None for a free axis, not {spec.shape}."


def _outputs(specs: Sequence[TensorSpec], outputs: Tensors) -> Iterator[str]:
    if set(outputs) != {spec.name for spec in specs}:
        yield f"infer() returns {list(outputs)}, but outputs declares {[spec.name for spec in specs]}."
        return
    for spec in specs:
        values = outputs[spec.name]
        # No axes at all also stand for a rank that the model does not state.
        if values.dtype.name != spec.dtype or (spec.shape and not fits(values.shape, spec.shape)):
            yield f"infer() returns {spec.name} as {values.dtype} {format_shape(values.shape)}, but declares {spec}."


def _calls(runtime: Runtime, batches: list[Tensors]) -> Iterator[str]:
    fed = _copied(batches[0])
    held, seconds = runtime.timed_infer(fed)
    returned = _copied(held)
    if not _agree(fed, batches[0]):
        yield "infer() changes the arrays that it is fed. Copy them first."
    if not 0 <= seconds < math.inf:
        yield f"timed_infer() reports {seconds} seconds."
    other = _copied(runtime.timed_infer(_copied(batches[1]))[0])
    if not _agree(held, returned):
        yield "The next call overwrites what infer() has returned. Return copies."
    if all(np.array_equal(other[name], returned[name]) for name in returned):
        yield "infer() gives the same outputs for other inputs. If the model does so on noise, give real feeds."


def _batches(runtime: Runtime, batches: list[Tensors], expected: Tensors) -> Iterator[str]:
    first, second = batches[:2]
    is_free = all(spec.shape[:1] == (None,) for spec in (*runtime.inputs, *runtime.outputs))
    if is_free and all(first[name].shape == second[name].shape for name in first):
        both = runtime.timed_infer({name: np.concatenate([second[name], first[name]]) for name in first})[0]
        if not _agree({name: np.asarray(rows)[len(expected[name]) :] for name, rows in both.items()}, expected):
            yield "Its batch axis is free, but a frame gives other outputs as the second of a batch."


def _facts(runtime: Runtime, batches: list[Tensors], _expected: Tensors) -> Iterator[str]:
    placement = runtime.placement()
    try:
        json.dumps([dict(runtime.details()), placement, runtime.acceleration(_copied(batches[0]))], allow_nan=False)
    except (TypeError, ValueError) as error:
        yield f"details(), placement() and acceleration() must return plain values ({error})."
    if any(not op.keys() >= _PLACEMENT_KEYS for op in placement or ()):
        yield f"Each op of placement() needs the keys {', '.join(sorted(_PLACEMENT_KEYS))}."


def _timings(runtime: Runtime, batches: list[Tensors], _expected: Tensors) -> Iterator[str]:
    ops = runtime.profile([_copied(batch) for batch in batches], _WARMUP, _RUNS)
    ids = {op.id for op in ops}
    if len(ids) < len(ops):
        yield "Two ops of profile() share an id."
    if any(op.parent is not None and op.parent not in ids for op in ops):
        yield "An op of profile() has a parent that is not among them."
    if any(not 0 <= sample < math.inf for op in ops for sample in op.samples):
        yield "A time in profile() is negative or not finite."
    if any(op.phase == "execute" and not op.statistics and len(op.samples) != _RUNS for op in ops):
        yield "profile() must give each op one sample for each of `runs`, without the warm-up."


def _layers(runtime: Runtime, batches: list[Tensors], expected: Tensors) -> Iterator[str]:
    if not hands_over_layers(type(runtime)):
        return
    held = runtime.layers(_copied(batches[0]))
    returned = _copied(held)
    if list(runtime.layers(_copied(batches[1]))) != list(returned):
        yield "layers() must give the same names in the same order for every frame."
    if not _agree(held, returned):
        yield "The next call overwrites what layers() has returned. Return copies."
    if not _agree({name: returned[name] for name in expected if name in returned}, expected):
        yield "layers() must include the model's outputs, with the names and values that infer() gives them."


def _random_batch(specs: Sequence[TensorSpec], seed: int) -> Tensors:
    random, batch = np.random.default_rng(seed), {}
    for spec in specs:
        shape = [size or 1 for size in spec.shape]
        low, high = (spec.real_range() if spec.scale else None) or (0, 1)  # plain integers may be indices
        batch[spec.name] = spec.quantize(random.uniform(low, high, shape))
    return batch


def _copied(tensors: Tensors) -> Tensors:
    return {name: np.array(values) for name, values in tensors.items()}


def _agree(found: Tensors, expected: Tensors) -> bool:
    return found.keys() == expected.keys() and all(_is_same(np.asarray(found[key]), expected[key]) for key in found)


def _is_same(found: Array, expected: Array) -> bool:
    if found.shape != expected.shape or expected.dtype.kind != "f":
        return np.array_equal(found, expected)
    largest = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    return np.allclose(found, expected, rtol=0, atol=_SAME * largest, equal_nan=True)
