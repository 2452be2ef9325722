"""Per-op timings from LiteRT's profiler, kept only if the model gives the interpreter's outputs under it."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from xcheck.adapters.litert_c_api import Event, ProfiledModel
from xcheck.records.errors import InputError
from xcheck.records.tensors import Array, Tensors
from xcheck.records.timing import OpSamples

# The C API changes between releases, and a wrong guess at it would crash the process.
_KERNELS_BY_RELEASE = {"2.3": ("builtin", "xnnpack"), "2.4": ("reference", "builtin", "xnnpack")}
_LIBRARIES = ("libLiteRt.so", "libLiteRt.dylib")
_SCOPE, _OP, _XNNPACK_KERNEL = 1, 2, 8
_WHOLE_RUN = "Invoke"
_WEIGHTED_OPS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED")
_WEIGHTED_KERNELS = ("Convolution", "Deconvolution", "Fully Connected")
_INSTEAD = "Import the op profile of LiteRT's benchmark_model instead."


def profile(runtime: Any, feeds: list[Tensors], warmup: int, runs: int) -> list[OpSamples]:
    library, kernels = _library(runtime), runtime.settings["kernels"]
    mode = "delegate" if kernels == "xnnpack" else kernels
    options = f'kernel_mode = "{mode}"\nnum_threads = {runtime.settings["threads"]}\n'
    with ExitStack() as handles:
        model = ProfiledModel(library, runtime.model, options, handles)
        inputs, outputs = _in_order(model, "Input", runtime.inputs), _in_order(model, "Output", runtime.outputs)
        batches = [[frame[name] for name in inputs] for frame in feeds]
        by_name = runtime.timed_infer(feeds[0])[0]
        expected = [by_name[name] for name in outputs]
        model.allocate(batches[0], expected)
        model.run(batches[0])
        if not all(map(_agree, expected, model.outputs(expected))):
            raise InputError(
                f"Under LiteRT's profiler the model gives other outputs than it did in the run. {_INSTEAD}"
            )
        traces = [model.run(batches[run % len(batches)]) for run in range(warmup + runs)][warmup:]
    ops = _series(traces, runtime.placement())
    if len(ops) < 2 or ops[0].id != _WHOLE_RUN:
        raise InputError(f"LiteRT's profiler did not report a whole inference of this model. {_INSTEAD}")
    return ops


def _library(runtime: Any) -> Path:
    if runtime.settings["delegate"]:
        raise InputError(f"LiteRT's profiler cannot load an external delegate. {_INSTEAD}")
    version, kernels = runtime.version(), runtime.settings["kernels"]
    releases = [release for release, known in _KERNELS_BY_RELEASE.items() if kernels in known]
    if runtime.details()["package"] != "ai_edge_litert" or ".".join(version.split(".")[:2]) not in releases:
        raise InputError(
            f"Timing the {kernels} kernels needs ai-edge-litert {' or '.join(releases)}, and this is "
            f"{runtime.details()['package']} {version}. Install that, here or in the interpreter of --python."
        )
    import ai_edge_litert

    for path in (Path(ai_edge_litert.__file__).with_name(name) for name in _LIBRARIES):
        if path.is_file():
            return path
    raise InputError(f"This build of ai-edge-litert has no {_LIBRARIES[0]}. {_INSTEAD}")


def _in_order(model: ProfiledModel, role: str, specs: Sequence[Any]) -> list[str]:
    """The interpreter's names, in the order of the model's signature."""
    names, own = model.names(role), [spec.name for spec in specs]
    if len(names) != len(own):
        raise InputError(f"The model's first signature is not its main graph. {_INSTEAD}")
    return names if set(names) == set(own) else own


def _agree(expected: Array, found: Array) -> bool:
    if expected.dtype.kind != "f":
        return bool(np.array_equal(expected, found))
    scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    return bool(np.allclose(expected, found, rtol=1e-5, atol=1e-6 * scale, equal_nan=True))


def _series(traces: Sequence[Sequence[Event]], graph: Sequence[Mapping[str, Any]]) -> list[OpSamples]:
    ops: dict[str, OpSamples] = {}
    samples: dict[str, list[float]] = {}
    for run, trace in enumerate(traces):
        for op in _ops(trace, graph):
            ops.setdefault(op.id, op)
            samples.setdefault(op.id, [0.0] * len(traces))[run] += op.samples[0]
    return _named_after_graph([replace(op, samples=tuple(samples[op.id])) for op in ops.values()], graph)


def _ops(trace: Sequence[Event], graph: Sequence[Mapping[str, Any]]) -> Iterator[OpSamples]:
    """An op of a subgraph is a detail: its time is within that of the WHILE or IF that called it."""
    scopes = [event for event in trace if event.kind == _SCOPE and event.tag == _WHOLE_RUN]
    if scopes:
        yield OpSamples(_WHOLE_RUN, _WHOLE_RUN, (max(event.microseconds for event in scopes),))
    kernel_numbers = itertools.count()
    for event in trace:
        if event.kind not in (_OP, _XNNPACK_KERNEL):
            continue
        nested = event.subgraph != 0
        op = OpSamples(f"{event.subgraph}.{event.node}:{event.tag}", event.tag, (event.microseconds,), detail=nested)
        op = replace(op, op_types=(re.sub(r" \(.*", "", event.tag),), parent=_WHOLE_RUN, backend="CPU")
        if event.kind == _XNNPACK_KERNEL:
            identifier = op.id if nested else f"xnnpack.{next(kernel_numbers)}"
            yield replace(op, id=identifier, delegated=True, backend="XNNPACK")
        elif nested:
            yield op
        elif event.node < len(graph):
            yield replace(op, id=str(event.node), name=graph[event.node]["name"] or event.tag)
        else:  # a delegate that does not time its kernels
            yield replace(op, op_types=(), delegated=True, backend="XNNPACK")


def _named_after_graph(ops: list[OpSamples], graph: Sequence[Mapping[str, Any]]) -> list[OpSamples]:
    """XNNPACK names a kernel by its type alone. Those with weights are neither merged nor reordered, so where there
    are as many as the graph has, the nth is the graph's nth."""
    nodes = [node for node in graph if node["backend"] == "XNNPACK" and node["op_type"] in _WEIGHTED_OPS]
    kernels = [op for op in ops if op.id.startswith("xnnpack.") and op.op_types[0] in _WEIGHTED_KERNELS]
    if len(nodes) != len(kernels):
        return ops
    named = {
        op.id: replace(op, name=node["name"] or op.name, op_types=(node["op_type"],))
        for op, node in zip(kernels, nodes)
    }
    return [named.get(op.id, op) for op in ops]
