"""Small models and stand-in compilers for the tests of `build`."""

import sys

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
