"""Qualcomm's settings for the quantizer, and its emulated HTP."""

import numpy as np
import onnx
import pytest

import xcheck
from tests.adapters.support import only_output
from tests.stages.support import op_types
from xcheck.testing import assert_conforms


@pytest.mark.parametrize("activations", ["uint8", "uint16"])
def test_the_htp_takes_every_op_and_agrees_with_the_cpu(cli, toolchain, models, drawings, activations):
    toolchain("qnn")
    data = ("--data", drawings, "--preprocess", "unit")
    built = cli("build", "--save-model", "htp.onnx", models["float.onnx"], "qnn", "--activations", activations, *data)
    assert "--runtime qnn" in built.out and "QuantizeLinear" in op_types("htp.onnx")
    assert activations.upper() in {
        onnx.TensorProto.DataType.Name(t.data_type) for t in onnx.load("htp.onnx").graph.initializer
    }
    cpu = xcheck.run("htp.onnx", drawings, preprocess="unit", limit=8, options={"optimization": "none"})
    port = xcheck.run("htp.onnx", like=cpu, runtime="qnn", no_fallback=True)
    assert port.provenance.details["simulated"] and port.provenance.accelerator == "QNNExecutionProvider"
    np.testing.assert_array_equal(only_output(port).argmax(axis=1), only_output(cpu).argmax(axis=1))
    if activations == "uint8":  # in 16 bits, one of the emulator's convolutions is 0.45% off the CPU's
        assert xcheck.layers(cpu, port, frames=2).verdict == "sound"


def test_it_conforms_and_counts_each_ops_cycles(cli, toolchain, models, drawings):
    toolchain("qnn")
    model = xcheck.build(models["float.onnx"], "qnn", data=drawings, preprocess="unit").model
    assert_conforms(model, "qnn")
    xcheck.run(model, drawings, preprocess="unit", limit=2, runtime="qnn", profile=True, name="port")
    ops = cli("profile", "port", "--show", "all", "--format", "json").json["ops"]
    convolutions = [op for op in ops if "Conv" in op["op_types"]]
    assert len(convolutions) == sum(node.op_type == "Conv" for node in onnx.load(model).graph.node)
    assert all(op["unit"] == "cycles" and op["min"] > 0 for op in convolutions)
