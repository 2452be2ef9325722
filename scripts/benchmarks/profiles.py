"""Profiling: bounded cost on a long run and a large trace, and a slowdown gate that tells a change from noise."""

import json
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import xcheck as library

from .harness import Figure, cost, memory_under, xcheck

SHAPE = (16, 32, 32)
COMPARISONS = 20
FRAMES = 50_000
TRACE_BYTES = 200 * 10**6


def write_convolutions(path: Path, kernel_sizes: tuple[int, ...], shape: tuple[int, ...] = SHAPE) -> Path:
    """A chain of convolutions conv0, conv1, ..., each followed by a ReLU."""
    nodes, weights, random = [], [], np.random.default_rng(0)
    for n, size in enumerate(kernel_sizes):
        values = random.normal(0, 0.05, (shape[0], shape[0], size, size)).astype(np.float32)
        weights.append(numpy_helper.from_array(values, f"w{n}"))
        nodes.append(helper.make_node("Conv", [f"t{n}", f"w{n}"], [f"c{n}"], f"conv{n}", pads=[size // 2] * 4))
        nodes.append(helper.make_node("Relu", [f"c{n}"], [f"t{n + 1}"], f"relu{n}"))
    first, last = (helper.make_tensor_value_info(f"t{n}", TensorProto.FLOAT, (1, *shape)) for n in (0, len(weights)))
    graph = helper.make_graph(nodes, "chain", [first], [last], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path)
    return path


def measure(folder: Path) -> list[Figure]:
    return [*_gate(folder), *_long_run(folder), _large_trace(folder)]


def _gate(folder: Path) -> list[Figure]:
    repo, data = folder / "gate.db", folder / "frames.npy"
    np.save(data, np.random.default_rng(0).random((8, *SHAPE), np.float32))
    light = write_convolutions(folder / "light.onnx", (3, 3, 3, 3))
    heavy = write_convolutions(folder / "heavy.onnx", (3, 3, 9, 3))
    runs = [library.run(light, data, profile=True, repo=repo) for _ in range(COMPARISONS + 1)]
    verdicts = [library.profile(a, b, max_slowdown="10%", repo=repo).verdict for a, b in pairwise(runs)]
    slower = library.run(heavy, data, profile=True, repo=repo)
    results = [library.profile(a, slower, max_slowdown="10%", repo=repo) for a in runs[1:]]
    caught = sum(result.verdict == "fail" and result.ops[0].name == "conv2" for result in results)
    tripped = COMPARISONS - verdicts.count("pass")
    return [
        Figure(
            "A model against itself: the gate does not pass", f"{tripped} of {COMPARISONS}", "at most 1", tripped < 2
        ),
        Figure(
            "One convolution made 9x9: first, and fails", f"{caught} of {COMPARISONS}", "all", caught == COMPARISONS
        ),
    ]


def _long_run(folder: Path) -> list[Figure]:
    repo, data, shape = folder / "long.db", folder / "long.npy", (4, 4, 4)
    np.save(data, np.random.default_rng(0).random((FRAMES, *shape), np.float32))
    command = xcheck("run", write_convolutions(folder / "tiny.onnx", (3, 3), shape), "--data", data, "--repo", repo)
    short = cost([*command, "--profile", "--limit", FRAMES // 100])
    long = cost([*command, "--profile", "--name", "long"])
    samples = max(op.count or 0 for op in library.profile("long", repo=repo).ops)
    extra = long.megabytes - short.megabytes
    return [
        Figure(f"Samples per op, profiling {FRAMES:,} frames", str(samples), "at most 240", samples <= 240),
        Figure(
            f"Its memory beyond that of profiling {FRAMES // 100:,} frames",
            f"{extra:.0f} MB",
            "under 50 MB",
            extra < 50,
        ),
    ]


def _large_trace(folder: Path) -> Figure:
    facts = {"op_name": "Conv", "provider": "CPUExecutionProvider", "input_type_shape": [{"float": [1, 8, 8, 8]}] * 9}
    nodes = [{"cat": "Node", "name": f"n{n}_kernel_time", "ts": n, "dur": 300 + n, "args": facts} for n in range(100)]
    run = ",\n".join(map(json.dumps, [*nodes, {"cat": "Session", "name": "model_run", "ts": 0, "dur": 40_000}]))
    with (folder / "trace.json").open("w") as trace:
        trace.write("[\n")
        trace.writelines(f"{run},\n" for _ in range(TRACE_BYTES // len(run)))
        trace.write(f"{run}\n]\n")
    imported = cost(xcheck("import", folder / "trace.json", "--repo", folder / "trace.db"))
    return memory_under("Importing a 200 MB onnxruntime trace", imported, 300)
