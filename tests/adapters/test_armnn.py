import subprocess

import numpy as np
import pytest

import xcheck
from tests.adapters.support import frames, litert_directly, only_output
from xcheck.testing import assert_conforms


@pytest.fixture(scope="module")
def debian_python(toolchain):
    python = toolchain("armnn", program="/usr/bin/python3")
    if subprocess.run([python, "-c", "import pyarmnn"], capture_output=True).returncode:
        pytest.skip("needs `scripts/toolchain armnn`")
    return python


def test_without_an_interpreter_the_message_names_one(cli, models):
    frames()
    outcome = cli("run", models["float.tflite"], "--data", "frames.npy", "--runtime", "armnn", status=2)
    assert "--python /usr/bin/python3" in outcome.err


def test_a_float_model_agrees_with_litert(debian_python, models):
    values, model = frames(3, (32, 32, 3)), models["float.tflite"]
    experiment = xcheck.run(model, "frames.npy", runtime="armnn", python=debian_python, no_fallback=True)
    np.testing.assert_allclose(only_output(experiment), litert_directly(model, values), atol=1e-5)
    placement = experiment.provenance.details["placement"]
    assert ("Convolution2d", "CpuRef") in {(op["op_type"], op["backend"]) for op in placement}


def test_a_quantized_model_keeps_its_scales_and_its_answers(debian_python, shared):
    model = shared / "models/resnet8/int8.tflite"
    reference = xcheck.run(model, shared / "inputs/cifar10", preprocess="raw", limit=4)
    port = xcheck.run(model, like=reference, runtime="armnn", python=debian_python)
    assert port.outputs == reference.outputs
    np.testing.assert_array_equal(only_output(port).argmax(axis=1), only_output(reference).argmax(axis=1))


def test_a_missing_back_end_never_runs_on_another(cli, debian_python, models):
    frames()
    options = ("--runtime", "armnn", "--python", debian_python, "-o", "backends=EthosNAcc,CpuRef")
    assert "no back end EthosNAcc" in cli("run", models["float.tflite"], "--data", "frames.npy", *options, status=2).err


def test_it_conforms(debian_python, models):
    assert_conforms(models["float.tflite"], "armnn", python=debian_python)
