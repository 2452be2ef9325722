from pathlib import Path

import numpy as np
import pytest
from onnx.helper import make_node

import xcheck
from tests.stages.support import save_onnx
from xcheck.testing import assert_conforms


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """Convolutions and dense layers that fit no tile: prime, 1, grouped, dilated, strided and one-dimensional."""
    random = np.random.default_rng(0)
    shapes = {"a": (34, 3, 3, 2), "bias": (34,), "b": (34, 1, 3, 3), "c": (6, 17, 1, 1), "d": (19, 6, 3)}
    shapes |= {"e": (18, 48), "f": (7, 19 * 48), "g": (7, 1)}
    weights = {name: random.standard_normal(shape, np.float32) / 4 for name, shape in shapes.items()}
    nodes = [
        make_node("Conv", ["x:0", "a", "bias"], ["1"], pads=[1, 0, 1, 1]),
        make_node("Relu", ["1"], ["2"]),
        make_node("Conv", ["2", "b"], ["3"], group=34, strides=[2, 2], dilations=[2, 1]),
        make_node("Conv", ["3", "c"], ["4"], group=2),
        make_node("Reshape", ["4", "flat"], ["5"]),
        make_node("Conv", ["5", "d"], ["6"]),
        make_node("MatMul", ["6", "e"], ["7"]),
        make_node("Flatten", ["7"], ["8"]),
        make_node("Gemm", ["8", "f"], ["y"], transB=1),
        make_node("MatMul", ["y", "g"], ["z"]),
    ]
    path = tmp_path_factory.mktemp("tvm") / "awkward.onnx"
    outputs = {"y": ["n", 7], "z": ["n", 1]}
    return save_onnx(path, nodes, {"x:0": ["n", 3, 11, "w"]}, outputs, weights | {"flat": [1, 6, 20]})


@pytest.mark.parametrize("layout", ["none", "insert-stage", "pre-transformed"])
def test_each_layout_matches_onnxruntime_with_timings(cli, toolchain, awkward, layout):
    toolchain("tvm")
    np.save("frames.npy", np.random.default_rng(1).standard_normal((4, 3, 11, 12), np.float32))
    cli("build", "--save-model", "m.so", awkward, "tvm", "--layout-rewrite", layout, "--shapes", "x:0=1x3x11x12")
    xcheck.run(awkward, "frames.npy", name="reference")
    port = xcheck.run("m.so", like="reference", name="port", profile=True)
    cli("compare", "reference", "port", "--atol", 1e-4)
    facts = port.provenance.lineage[0]["facts"]
    assert facts["scheduled_kernels"] == 7
    assert (facts["rewritten_kernels"] >= 5) == (layout != "none")
    assert ("34x3x3x2" in facts["weight_shapes"]) == (layout != "pre-transformed")
    ops = cli("profile", "port", "--format", "json").json["ops"]
    assert any(op["op_types"] == ["layout_rewrite"] for op in ops) == (layout == "insert-stage")
    assert next(op for op in ops if op["op_types"] == ["conv2d", "add", "relu"])["p50"] > 0
    assert_conforms("m.so")
    Path("m.so.npz").unlink()
    assert "needs m.so.npz" in cli("run", "m.so", "--like", "reference", status=2).err


def test_a_free_axis_needs_a_size(cli, toolchain, awkward):
    toolchain("tvm")
    assert "--shapes x:0=" in cli("build", awkward, "tvm", status=2).err
