"""Qualcomm's plug-in provider, which emulates its NPU on an x86-64 CPU."""

import numpy as np
import pytest
from onnx import helper

import xcheck
from tests.adapters.support import WEIGHTS, frames, matmul_onnx, only_output, save_onnx

HTP = ("-o", "providers=QNN", "-o", "provider.backend_type=htp")


@pytest.fixture
def python(toolchain):
    return toolchain("qnn")


@pytest.mark.parametrize("named_by", ["providers", "provider-library"])
def test_the_plugin_takes_the_whole_model(python, named_by):
    library = next(python.parents[1].rglob("libonnxruntime_providers_qnn.so"))
    values = frames()
    options = {named_by: "qnn" if named_by == "providers" else library, "provider.backend_type": "htp"}
    experiment = xcheck.run(matmul_onnx(1), "frames.npy", options=options, python=python, no_fallback=True)
    np.testing.assert_allclose(only_output(experiment), values @ WEIGHTS, atol=5e-3)  # the NPU computes in float16
    assert (experiment.provenance.accelerator, experiment.provenance.accelerated_ops) == ("QNNExecutionProvider", 1)
    assert experiment.provenance.details["placement"] == [
        {"name": "product", "op_type": "MatMul", "backend": "QNNExecutionProvider", "fallback": False}
    ]


def test_an_op_that_it_declines_is_a_fallback(cli, python):
    frames(2, (2, 2))
    nodes = [helper.make_node("Relu", ["x"], ["positive"]), helper.make_node("Det", ["positive"], ["y"])]
    run = ("run", save_onnx(nodes, {"x": [1, 2, 2]}, {"y": [1]}), "--data", "frames.npy", *HTP, "--python", python)
    assert "1 of 2 ops fell back to the CPU: 1 Det" in cli(*run).err
    assert "1 Det" in cli(*run, "--no-fallback", status=2).err


def test_a_device_that_it_does_not_offer_is_refused(cli, python):
    frames()
    run = ("run", matmul_onnx(), "--data", "frames.npy", *HTP, "--python", python)
    assert "offers QNNExecutionProvider on a" in cli(*run, "-o", "provider-device=gpu", status=2).err
