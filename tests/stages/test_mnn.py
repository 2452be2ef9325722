"""MNN's converter, quantizer and interpreter."""

import re
from pathlib import Path

import numpy as np
import pytest

import xcheck
from tests.adapters.support import frames, only_output, stored
from tests.stages.support import failed_build, run_onnx, two_way_model, unconvertible_model
from xcheck.testing import assert_conforms


@pytest.fixture(autouse=True)
def _installed(toolchain):
    toolchain("mnn")


def test_float32_agrees_with_onnxruntime_with_timings(cli, models):
    cli("build", "--save-model", "net.mnn", models["float.onnx"], "mnn")
    values = frames(3, (3, 32, 32))
    port = xcheck.run("net.mnn", "frames.npy", name="port", profile=True)
    expected = [run_onnx(models["float.onnx"], frame[None])[0][0] for frame in values]
    np.testing.assert_allclose(only_output(port), expected, atol=1e-3)  # its softmax approximates exp
    ops = cli("profile", "port", "--format", "json").json["ops"]
    assert next(op for op in ops if op["op_types"] == ["Convolution"])["p50"] > 0
    assert_conforms("net.mnn")


def test_tensors_keep_their_names_order_and_shapes():
    model, feeds = two_way_model()
    port = xcheck.run(xcheck.build(model, "mnn").model, "frames.npz")
    assert list(stored(port)) == ["z/sum", "a"]
    for found, expected in zip(stored(port).values(), run_onnx(model, *feeds)):
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "precision", "share"),
    [
        ({"precision": "float16"}, "float16", 0.6),
        ({"precision": "int8-weights"}, "int8", 0.4),
        ({"precision": "int8"}, "int8", 0.4),
    ],
)
def test_fewer_bits_keep_the_accuracy_and_no_telemetry_loads(models, drawings, options, precision, share, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")  # the worker then logs each module that it imports
    built = xcheck.build(models["float.onnx"], {"mnn": options}, data=drawings, preprocess="unit")
    imported = re.findall(r"import time:.*\| +(\S+)", Path(built.stages[0].log).read_text())
    assert {"MNN", "_tools"} <= set(imported) and not [name for name in imported if name.startswith("MNN.tools")]
    reference = xcheck.run(models["float.onnx"], drawings, preprocess="unit")
    port = xcheck.run(built.model, like=reference)
    assert port.precision == precision and port.accuracy.top1 > reference.accuracy.top1 - 0.05
    assert built.stages[0].bytes < share * models["float.onnx"].stat().st_size
    assert_conforms(built.model)


def test_layers_names_the_pool_that_floors(shared):
    data = {"data": shared / "inputs/cifar10/images", "preprocess": "raw"}
    model = shared / "models/resnet8/float.onnx"
    reference = xcheck.run(model, **data, limit=100)
    port = xcheck.run(xcheck.build(model, {"mnn": {"precision": "int8"}}, **data).model, like=reference)
    bad = xcheck.layers(reference, port).first_bad
    assert bad.op_type == "AveragePool" and "floors" in bad.reason


def test_an_op_that_it_lacks(cli):
    assert "ONNX::Hardmax" in failed_build(cli, unconvertible_model("Hardmax"), "mnn")


@pytest.mark.parametrize("size", [0, 50, 20_000])
def test_a_cut_model_is_bad_input(cli, models, size):
    frames()
    Path("cut.mnn").write_bytes(Path(xcheck.build(models["float.onnx"], "mnn").model).read_bytes()[:size])
    assert "cut.mnn" in cli("run", "cut.mnn", "--data", "frames.npy", status=2).err
