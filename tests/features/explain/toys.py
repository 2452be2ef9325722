"""The demo model and its drawings, run without xcheck, so that tests can plant faults as a device would have them."""

import numpy as np
import onnx
from onnx import helper, numpy_helper
from PIL import Image

from scripts.faults.subjects import Device
from xcheck.samples import model_path


def load(folder, change=lambda image: image.resize((32, 32), Image.Resampling.BILINEAR)):
    files = sorted(folder.rglob("*.*"), key=lambda path: path.relative_to(folder).as_posix())
    return np.stack([np.asarray(change(Image.open(path).convert("RGB")), np.float32) for path in files])


def device(kind="float", kernels="AUTO"):
    return Device(model_path(f"{kind}.tflite"), kernels)


def save_model(path, nodes, inputs, outputs, **stored):
    """A float ONNX model. `inputs` maps names to shapes, and `nodes` are (type, inputs, output)."""
    graph = helper.make_graph(
        [helper.make_node(op_type, list(names), [output]) for op_type, names, output in nodes],
        "toy",
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in inputs.items()],
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(np.asarray(values, np.float32), name) for name, values in stored.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path)
    return path


def probabilities(frames, width=10, seed=0):
    powers = np.exp(np.random.default_rng(seed).normal(0, 2.5, (frames, width)))
    return (powers / powers.sum(axis=1, keepdims=True)).astype(np.float32)


def confirmed(result):
    return {finding.cause for finding in result.findings if finding.confirmed}
