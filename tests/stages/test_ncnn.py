"""pnnx and ncnn."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from onnx.helper import make_node

import xcheck
from tests.adapters.support import copying_program, frames, only_output, stored
from tests.stages.support import failed_build, run_onnx, save_onnx, two_way_model, unconvertible_model
from xcheck.testing import assert_conforms


@pytest.fixture(autouse=True)
def _installed(toolchain):
    toolchain("ncnn")


@pytest.fixture
def built(models):
    return xcheck.build(models["float.onnx"], {"ncnn": {"weights": "float32"}}, save_model="net.param")


def test_float32_agrees_with_onnxruntime_and_conforms(built, models):
    assert {Path(file).name for file in built.files} == {"net.param", "net.bin", "net.param.json"}
    values = frames(3, (3, 32, 32))
    port = xcheck.run("net.param", "frames.npy")
    expected = [run_onnx(models["float.onnx"], frame[None])[0][0] for frame in values]
    np.testing.assert_allclose(only_output(port), expected, atol=1e-5)
    assert port.precision == "float32"
    assert_conforms("net.param")


def test_tensors_keep_their_names_order_and_shapes():
    model, feeds = two_way_model()
    port = xcheck.run(xcheck.build(model, {"ncnn": {"weights": "float32"}}).model, "frames.npz")
    assert list(stored(port)) == ["z/sum", "a"]
    for found, expected in zip(stored(port).values(), run_onnx(model, *feeds)):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_model_without_a_convolution():
    values, weights = frames(), np.float32(np.arange(12).reshape(4, 3))
    model = save_onnx(
        "m.onnx", [make_node("MatMul", ["x", "w"], ["y"])], {"x": ["n", 4]}, {"y": ["n", 3]}, {"w": weights}
    )
    np.testing.assert_allclose(
        only_output(xcheck.run(xcheck.build(model, "ncnn").model, "frames.npy")), values @ weights, rtol=1e-5
    )


def test_layers_finds_float16_weights_sound_and_a_changed_layer_bad(cli, models, drawings):
    xcheck.run(models["float.onnx"], drawings, preprocess="unit", limit=8, name="reference")
    cli("build", "--save-model", "net.param", models["float.onnx"], "ncnn")
    assert xcheck.run("net.param", like="reference", name="port").precision == "float16"
    assert "weights are float16" in cli("layers", "reference", "port").out
    Path("net.param").write_text(re.sub(r"(?m)^(Pooling .*) 0=1", r"\1 0=0", Path("net.param").read_text()))
    xcheck.run("net.param", like="reference", name="maximum")
    bad = xcheck.layers("reference", "maximum").first_bad
    # pnnx renames the pool, and its values no longer tell which tensor it is.
    assert (bad.b, bad.exact, "AveragePool" in bad.reason) == ("linear_15", False, True)


def test_a_model_from_elsewhere_takes_its_inputs_from_like(cli, built, models, drawings):
    xcheck.run(models["float.onnx"], drawings, preprocess="unit", limit=4, name="reference")
    Path("net.param.json").unlink()
    assert "--like" in cli("run", "net.param", "--data", drawings, status=2).err
    cli("run", "net.param", "--like", "reference", "--name", "port")
    cli("compare", "reference", "port", "--delta", 1e-5)
    Path("net.bin").write_bytes(Path("net.bin").read_bytes()[:100])
    assert "cannot read" in cli("run", "net.param", "--like", "reference", status=2).err
    Path("net.bin").unlink()
    assert "net.bin, which is missing" in cli("run", "net.param", "--like", "reference", status=2).err


def test_the_weights_are_part_of_the_hash_under_a_command_too(built):
    frames(1, (3, 32, 32))
    copying_program()
    ports = {"inputs": "x=float32,1x3x32x32", "outputs": "y=float32,1x3x32x32"}
    ways = ({}, {"command": "./copy {input_list} {output_dir}", **ports})
    before = {xcheck.run("net.param", "frames.npy", options=way).provenance.model_hash for way in ways}
    shutil.copyfile("net.bin", "old.bin")
    Path("net.bin").write_bytes(Path("old.bin").read_bytes()[:-4] + bytes(4))
    after = {xcheck.run("net.param", "frames.npy", options=way).provenance.model_hash for way in ways}
    assert len(before) == len(after) == 1 and before != after


def test_an_op_that_it_lacks(cli):
    assert "Det" in failed_build(cli, unconvertible_model(), "ncnn")
