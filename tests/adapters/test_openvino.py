from pathlib import Path

import numpy as np
import pytest
from onnx import helper

import xcheck
from tests.adapters.support import (
    WEIGHTS,
    frames,
    litert_directly,
    matmul_onnx,
    only_output,
    save_onnx,
    stored,
    two_way_onnx,
)
from xcheck.engine.engine import Engine

pytestmark = pytest.mark.toolchain


@pytest.fixture(autouse=True)
def openvino():
    return pytest.importorskip("openvino")


def test_a_float_tflite_agrees_with_litert_in_batches(models):
    values = frames(5, (32, 32, 3))
    experiment = xcheck.run(models["float.tflite"], "frames.npy", runtime="openvino", batch_size=2, no_fallback=True)
    np.testing.assert_allclose(only_output(experiment), litert_directly(models["float.tflite"], values), atol=1e-5)
    details = experiment.provenance.details
    assert (details["devices"], details["precision"]) == (["CPU"], "f32")
    assert ("Convolution", "CPU") in {(op["op_type"], op["backend"]) for op in details["placement"]}


def test_a_quantized_tflite_gets_its_scales_from_the_file(models, drawings):
    reference = xcheck.run(models["int8.tflite"], drawings, preprocess="unit", limit=30)
    port = xcheck.run(models["int8.tflite"], like=reference, runtime="openvino", options={"LP_TRANSFORMS_MODE": "NO"})
    assert (port.provenance.inputs, port.outputs) == (reference.provenance.inputs, reference.outputs)
    assert np.abs(only_output(port).astype(int) - only_output(reference)).mean() < 1


def test_defaults_are_openvinos_own_and_the_remedy_cures_saturation(openvino, shared):
    model = shared / "models/resnet8/int8.tflite"
    reference = xcheck.run(model, shared / "inputs/cifar10", preprocess="raw", limit=100)
    engine = Engine.choose(model, "openvino")
    feed = np.random.default_rng(0).integers(-128, 128, (1, 32, 32, 3), dtype=np.int8)
    with engine.opened() as runtime:
        own = openvino.Core().compile_model(str(model), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(feed)[0]
        np.testing.assert_array_equal(runtime.infer({"input_1_int8": feed})["Identity_int8"], own)
    for change in (engine.adapter.remedies(engine.options)["saturation"], *engine.adapter.equivalents(engine.options)):
        port = xcheck.run(model, like=reference, runtime="openvino", options=change, jobs=1)
        assert (only_output(port).argmax(axis=1) == only_output(reference).argmax(axis=1)).mean() >= 0.9


def test_tensors_keep_the_models_names():
    first, second = frames(3), frames(6)[3:]
    np.savez("both.npz", a=second, **{"z:0": first})
    outputs = stored(xcheck.run(two_way_onnx(), "both.npz", runtime="openvino"))
    np.testing.assert_array_equal(outputs["net/sub:0"], first - second)
    nodes = [helper.make_node("Relu", ["x"], ["a_inner"]), helper.make_node("Identity", ["a_inner"], ["result"])]
    model = save_onnx(nodes, {"x": [1, 4]}, {"result": [1, 4]})
    assert list(stored(xcheck.run(model, "frames.npy", runtime="openvino"))) == ["result"]


def test_an_ir_model_goes_to_openvino_by_default(openvino):
    values = frames()
    openvino.save_model(openvino.Core().read_model(str(matmul_onnx())), "model.xml", compress_to_fp16=False)
    np.testing.assert_allclose(only_output(xcheck.run("model.xml", "frames.npy")), values @ WEIGHTS, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"NUM_STREAM": 1}, "Did you mean NUM_STREAMS"),
        ({"thread": 1}, "Did you mean threads"),
        ({"NUM_STREAMS": "many"}, "NUM_STREAMS=many"),
        ({"device": "TPU"}, "no device TPU here"),
        ({"device": "AUTO:TPU,CPU"}, "no device TPU here"),
        ({"device": "AUTO", "COLOUR": "red"}, "no property COLOUR"),
    ],
)
def test_unknown_properties_and_devices_are_refused(options, message):
    frames()
    with pytest.raises(xcheck.InputError, match=message) as caught:
        xcheck.run(matmul_onnx(), "frames.npy", runtime="openvino", options=options)
    assert ".cpp" not in str(caught.value)


def test_placement_is_known_for_hetero_but_not_for_auto():
    frames()
    settings = {"data": "frames.npy", "runtime": "openvino", "no_fallback": True}
    placement = xcheck.run(matmul_onnx(), options={"device": "HETERO:CPU"}, **settings).provenance.details["placement"]
    assert [(op["op_type"], op["backend"]) for op in placement] == [("MatMul", "CPU")]
    with pytest.raises(xcheck.InputError, match="does not say where its ops run"):
        xcheck.run(matmul_onnx(), options={"device": "AUTO"}, **settings)


@pytest.mark.parametrize("name", ["bad.onnx", "bad.tflite", "bad.xml"])
def test_a_corrupt_model_is_bad_input(cli, name):
    frames()
    Path(name).write_bytes(b"not a model at all")
    assert name in cli("run", name, "--data", "frames.npy", "--runtime", "openvino", status=2).err


@pytest.mark.parametrize("device", ["AUTO", "HETERO:CPU", "MULTI:CPU", "BATCH:CPU(2)"])
def test_a_virtual_device_gives_the_cpu_the_same_defaults(no_worker, device):
    with Engine.choose(matmul_onnx(1), "openvino", {"device": device, "threads": 1}).opened() as runtime:
        assert runtime.details()["precision"] == "f32"
        assert runtime.acceleration({}) == (None, None)
        assert runtime._compiled.get_property("DEVICE_PROPERTIES")["CPU"]["INFERENCE_NUM_THREADS"] == 1


def test_state_does_not_pass_from_frame_to_frame(openvino):
    from openvino import opset13 as ops

    x = ops.parameter([1, 4], np.float32, name="x")
    state = ops.read_value(ops.constant(np.ones((1, 4), np.float32)), "sum", np.float32, [1, 4])
    total = ops.add(x, state)
    model = openvino.Model(results=[ops.result(total)], sinks=[ops.assign(total, "sum")], parameters=[x])
    openvino.save_model(model, "sum.xml")
    values = frames()
    np.testing.assert_array_equal(only_output(xcheck.run("sum.xml", "frames.npy")), values + 1)
