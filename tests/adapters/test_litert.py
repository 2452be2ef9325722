from pathlib import Path

import numpy as np
import pytest

import xcheck
from tests.adapters.support import chain_tflite, frames, litert_directly, only_output, running_sum_tflite, softmax

IMAGE = (32, 32, 3)


@pytest.mark.parametrize("model", ["float.tflite", "int8.tflite"])
@pytest.mark.parametrize(
    ("kernels", "resolver", "backend"),
    [
        ("reference", "BUILTIN_REF", "CPU"),
        ("builtin", "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "CPU"),
        ("xnnpack", "AUTO", "XNNPACK"),
    ],
)
def test_each_kernel_set_gives_what_the_interpreter_gives(models, model, kernels, resolver, backend):
    values = frames(5, IMAGE)
    experiment = xcheck.run(models[model], "frames.npy", options={"kernels": kernels}, jobs=1)
    np.testing.assert_array_equal(only_output(experiment), litert_directly(models[model], values, resolver))
    assert experiment.provenance.details["placement"][0]["backend"] == backend
    assert (experiment.provenance.accelerator, experiment.provenance.accelerated_ops) == (None, None)


def test_the_alias_threads_and_quantization_are_recorded(models):
    frames(2, IMAGE)
    experiment = xcheck.run(models["int8.tflite"], "frames.npy", runtime="tflite", options={"threads": "2"})
    assert experiment.provenance.runtime == "litert"
    assert experiment.provenance.options == {"kernels": "xnnpack", "threads": 2}
    assert (experiment.outputs[0].scale, experiment.outputs[0].zero_point) == (1 / 256, -128)


@pytest.mark.parametrize(("batch", "batch_size"), [(-1, 3), (3, None)])
def test_a_short_last_batch_loses_and_adds_no_frame(batch, batch_size):
    values = frames(7)
    experiment = xcheck.run(chain_tflite("SOFTMAX", batch=batch), "frames.npy", batch_size=batch_size)
    assert experiment.provenance.batch_size == 3
    np.testing.assert_allclose(only_output(experiment), softmax(values), atol=1e-6)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("kernel=builtin", "Did you mean kernels?"),
        ("kernels=gpu", "reference, builtin, xnnpack"),
        ("threads=0", "1 or more"),
        ("delegate=libabsent.so", "Cannot load the delegate libabsent.so"),
        ("delegate.backend=htp", "-o delegate=LIBRARY"),
    ],
)
def test_a_bad_option_is_named(cli, option, message):
    frames()
    outcome = cli("run", chain_tflite("NEG"), "--data", "frames.npy", "-o", option, status=2)
    assert message in outcome.err
    assert "Traceback" not in outcome.err


@pytest.mark.parametrize("kept", [0, 6, 3000])
def test_a_truncated_model_is_bad_input(cli, models, kept):
    frames(1, IMAGE)
    Path("cut.tflite").write_bytes(models["float.tflite"].read_bytes()[:kept])
    assert "cut.tflite" in cli("run", "cut.tflite", "--data", "frames.npy", status=2).err
    assert not xcheck.list()


def test_a_model_for_the_edge_tpu_names_its_op_and_the_cure(cli, shared, drawings):
    outcome = cli("run", shared / "models/edgetpu/mobilenet.tflite", "--data", drawings, status=2)
    assert "edgetpu-custom-op" in outcome.err
    assert "-o delegate=" in outcome.err


def test_tflite_runtime_on_numpy_1_stands_in_for_litert(toolchain, models):
    values, python = frames(5, IMAGE), toolchain("tflite-runtime")
    experiment = xcheck.run(models["float.tflite"], "frames.npy", python=python.parents[1], batch_size=2)
    assert experiment.provenance.details["package"] == "tflite_runtime"
    assert experiment.provenance.runtime_version == "2.14.0"
    np.testing.assert_allclose(only_output(experiment), litert_directly(models["float.tflite"], values), atol=1e-5)


def test_tflite_runtime_runs_a_quantized_model(toolchain, shared):
    model, data = shared / "models/kws/int8.tflite", shared / "inputs/kws/bin"
    settings = {"limit": 20, "options": {"kernels": "reference"}}
    here = xcheck.run(model, data, **settings)
    there = xcheck.run(model, data, python=toolchain("tflite-runtime"), **settings)
    assert there.outputs == here.outputs
    np.testing.assert_array_equal(only_output(there).argmax(axis=1), only_output(here).argmax(axis=1))


@pytest.mark.parametrize("kernels", ["reference", "builtin", "xnnpack"])
def test_a_resource_variable_starts_afresh_for_each_frame(kernels):
    values = frames(20)
    experiment = xcheck.run(running_sum_tflite(), "frames.npy", options={"kernels": kernels})
    np.testing.assert_array_equal(only_output(experiment), values + 1)
