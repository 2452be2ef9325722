"""Small models and stand-in compilers for the tests of `build`."""

import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper


def save_onnx(path, nodes, inputs, outputs, weights, **settings):
    def values(shapes):
        return [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in shapes.items()]

    stored = [numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "test", values(inputs), values(outputs), stored)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path, **settings)
    return path


def dense_model(path, weights, batch=1, **settings):
    rows, columns = weights.shape
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    return save_onnx(path, nodes, {"x": [batch, rows]}, {"y": [batch, columns]}, {"w": weights}, **settings)


def run_onnx(path, *arrays):
    session = onnxruntime.InferenceSession(str(path))
    return session.run(None, {tensor.name: array for tensor, array in zip(session.get_inputs(), arrays)})


def op_types(path):
    return {node.op_type for node in onnx.load(path).graph.node}


def fake_compiler(path, body):
    """An xcore-opt that runs `body`, with `target` set. Each call to compile adds a line to PATH.calls."""
    path.write_text(
        f"#!{sys.executable} -S\n"
        "import os, shutil, sys, time\n"
        "if sys.argv[1] == '--help-hidden': sys.exit()\n"
        "source, target = sys.argv[1], sys.argv[3]\n"
        "print(*sys.argv[4:], file=open(sys.argv[0] + '.calls', 'a'), flush=True)\n"
        f"{body}\n"
    )
    path.chmod(0o755)
    return path


def logged(error):
    """The text of the log that an error names."""
    with open(next(word.rstrip(".") for word in error.split() if word.endswith(".log."))) as log:  # noqa: PTH123
        return log.read()


def two_way_model():
    """Neither side's names are in alphabetical order, nor its outputs in that of their ops. Writes frames.npz."""
    random = np.random.default_rng(0)
    feeds = {"z:0": random.random((1, 3, 5, 6), np.float32), "b": random.random((1, 2, 5, 6), np.float32)}
    np.savez("frames.npz", **feeds)
    nodes = [helper.make_node("Conv", ["z:0", "w"], ["conv"]), helper.make_node("Sigmoid", ["conv"], ["a"])]
    nodes.append(helper.make_node("Sub", ["conv", "b"], ["z/sum"]))
    inputs, outputs = {name: v.shape for name, v in feeds.items()}, {"z/sum": [1, 2, 5, 6], "a": [1, 2, 5, 6]}
    weights = {"w": random.standard_normal((2, 3, 1, 1), np.float32)}
    return save_onnx("two way.onnx", nodes, inputs, outputs, weights), list(feeds.values())


def unconvertible_model(op="Det"):
    nodes = [helper.make_node("Relu", ["x"], ["positive"]), helper.make_node(op, ["positive"], ["y"])]
    return save_onnx("odd.onnx", nodes, {"x": [1, 2, 3, 3]}, {"y": [1, 2] if op == "Det" else [1, 2, 3, 3]}, {})


def failed_build(cli, model, *stage):
    """The first line of the error. It must name a log, and leave nothing in the cache or at the destination."""
    error = cli("build", "--cache-dir", "cache", "--save-model", "saved/", model, *stage, status=4).err
    assert logged(error) and not list(Path("cache").rglob("*.*")) and not Path("saved").exists()
    return next(line for line in error.splitlines() if line.startswith("Error"))
