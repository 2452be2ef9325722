"""TensorFlow Lite Micro on the host."""

from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import xcheck
from tests.adapters.support import chain_tflite, frames, litert_directly, only_output, running_sum_tflite, softmax
from xcheck.engine.engine import Engine
from xcheck.testing import assert_conforms


@pytest.fixture(autouse=True)
def _installed(toolchain):
    toolchain("tflm")


@pytest.mark.parametrize("model", ["float.tflite", "int8.tflite"])
def test_it_conforms(models, model):
    assert_conforms(models[model], "tflm")


def test_a_float_model_agrees_with_litert(models):
    values = frames(3, (32, 32, 3))
    experiment = xcheck.run(models["float.tflite"], "frames.npy", runtime="tflm")
    np.testing.assert_allclose(only_output(experiment), litert_directly(models["float.tflite"], values), atol=1e-5)


def test_a_free_batch_axis_is_one_frame_and_state_starts_afresh():
    values = frames()
    free = xcheck.run(chain_tflite("ABS", "SOFTMAX"), "frames.npy", runtime="tflm")
    np.testing.assert_allclose(only_output(free), softmax(values), atol=1e-6)
    np.testing.assert_array_equal(
        only_output(xcheck.run(running_sum_tflite(), "frames.npy", runtime="tflm")), values + 1
    )


def test_the_arena_that_it_reports_is_what_the_model_needs(cli, shared):
    frames(1, (32, 32, 3))
    run = ("run", shared / "models/resnet8/int8.tflite", "--data", "frames.npy", "--runtime", "tflm")
    details = cli(*run, "--format", "json").json["provenance"]["details"]
    assert details["arena_activation_bytes"] == 3 * 32 * 32 * 16  # a residual block holds three tensors at once
    cli(*run, "-o", f"arena={details['arena_bytes'] + 1024}")
    error = cli(*run, "-o", f"arena={details['arena_bytes'] - 1024}", status=2).err
    assert f"it keeps {details['arena_bytes']:,}" in error


def test_its_layers_are_those_of_litert(models):
    reference = Interpreter(
        str(models["float.tflite"]),
        experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
        experimental_preserve_all_tensors=True,
    )
    reference.allocate_tensors()
    (source,), values = reference.get_input_details(), frames(1, (32, 32, 3))
    reference.set_tensor(source["index"], values)
    reference.invoke()
    indices = {tensor["name"]: tensor["index"] for tensor in reference.get_tensor_details()}
    with Engine.choose(models["float.tflite"], "tflm").opened() as runtime:
        handed = runtime.layers({source["name"]: values})
    assert len(handed) == len(reference._get_ops_details())
    for name, found in handed.items():
        np.testing.assert_allclose(found, reference.get_tensor(indices[name]), atol=1e-4)


def test_layers_edits_no_model(models, drawings, monkeypatch):
    from xcheck.graphs.tflite_graph import TfliteGraph

    xcheck.run(models["float.onnx"], drawings, preprocess="unit", limit=8, name="reference")
    xcheck.run(models["int8.tflite"], like="reference", runtime="tflm", name="port")
    monkeypatch.delattr(TfliteGraph, "expose")
    assert xcheck.layers("reference", "port").verdict == "sound"


@pytest.mark.parametrize(
    ("model", "reason"),
    [("kws/float.tflite", "Hybrid models are not supported"), ("edgetpu/mobilenet.tflite", "CUSTOM")],
)
def test_a_model_that_it_refuses_gets_its_own_reason(cli, shared, model, reason, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    frames()
    assert reason in cli("run", shared / "models" / model, "--data", "frames.npy", "--runtime", "tflm", status=2).err


def test_a_cut_model_is_bad_input(cli, models):
    frames()
    Path("cut.tflite").write_bytes(models["int8.tflite"].read_bytes()[:2000])
    cli("run", "cut.tflite", "--data", "frames.npy", "--runtime", "tflm", status=2)
