import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import xcheck
from tests.stages.support import dense_model, op_types, run_onnx, save_onnx
from xcheck.features.build.step import BuildData

RANDOM = np.random.default_rng(0)


def test_quantize_keeps_accuracy_and_cannot_saturate(cli, models, drawings):
    data = ("--data", drawings, "--preprocess", "unit")
    built = cli(
        "build", models["float.onnx"], "quantize", *data, "--save-model", "q.onnx", "--check", "--format", "json"
    )
    assert built.json["verdict"] == "pass"
    stored = [numpy_helper.to_array(tensor) for tensor in onnx.load("q.onnx").graph.initializer]
    largest = max(np.abs(array.astype(int)).max() for array in stored if array.dtype == np.int8 and array.ndim > 1)
    assert largest * 255 * 2 <= 32767  # two products must fit the 16 bits of AVX2's multiply-add
    reference = xcheck.run(models["float.onnx"], drawings, preprocess="unit")
    port = xcheck.run("q.onnx", like=reference)
    assert port.accuracy.top1 >= reference.accuracy.top1 - 0.02
    assert [(stage["stage"], stage["options"]["preprocess"]) for stage in port.provenance.lineage] == [
        ("quantize", "unit")
    ]


def test_check_names_the_first_stage_that_hurts(cli, models, drawings):
    chain = ("optimize", "quantize", "--preprocess", "raw", "--frames", 10)  # calibrated on the wrong range
    result = cli("build", "--check", "--data", drawings, "--preprocess", "unit", models["float.onnx"], *chain, status=1)
    assert "quantize is the first stage that hurts" in result.out


def test_compare_shows_the_stage_options_that_differ(cli, models, drawings):
    for level in ("basic", "extended"):
        model = xcheck.build(models["float.onnx"], {"optimize": {"level": level}}).model
        xcheck.run(model, drawings, preprocess="unit", name=f"port-{level[0]}", limit=8)
    lines = cli("compare", "port-b", "port-e").out.splitlines()
    assert any("level" in line and "basic" in line and "extended" in line for line in lines)


def test_optimize_folds_constants_and_reads_external_weights(tmp_path):
    weights = RANDOM.random((40, 40), np.float32)
    nodes = [helper.make_node("Transpose", ["w"], ["t"]), helper.make_node("MatMul", ["x", "t"], ["y"])]
    model = save_onnx(
        tmp_path / "m.onnx",
        nodes,
        {"x": [1, 40]},
        {"y": [1, 40]},
        {"w": weights},
        save_as_external_data=True,
        location="w",
    )
    built = xcheck.build(model, ["optimize"])
    x = RANDOM.random((1, 40), np.float32)
    assert op_types(built.model) == {"MatMul"}
    np.testing.assert_allclose(run_onnx(built.model, x)[0], x @ weights.T, rtol=1e-5)
    (tmp_path / "w").write_bytes((2 * weights).tobytes())
    np.testing.assert_allclose(run_onnx(xcheck.build(model, ["optimize"]).model, x)[0], 2 * x @ weights.T, rtol=1e-5)


def test_fp16_warns_of_clipped_weights_even_from_the_cache(tmp_path):
    model = dense_model(tmp_path / "m.onnx", np.array([[1e6, 1 / 3]], np.float32))
    for is_cached in (False, True):
        with pytest.warns(xcheck.XcheckWarning, match="clipped the weights w"):
            built = xcheck.build(model, "fp16")
        assert built.cached == is_cached
    (stored,) = onnx.load(built.model).graph.initializer
    np.testing.assert_array_equal(numpy_helper.to_array(stored), np.array([[65504, 1 / 3]], np.float16))


def test_fp16_warns_of_a_clipped_constant_and_refuses_its_own_result(tmp_path):
    constant = helper.make_node("Constant", [], ["k"], value=numpy_helper.from_array(np.float32([1e6])))
    nodes = [constant, helper.make_node("Div", ["x", "k"], ["y"])]
    model = save_onnx(tmp_path / "m.onnx", nodes, {"x": [1]}, {"y": [1]}, {})
    with pytest.warns(xcheck.XcheckWarning, match="clipped the weights k"):
        built = xcheck.build(model, "fp16")
    with pytest.raises(xcheck.InputError, match="float16 already"):
        xcheck.build(built.model, "fp16")


def test_calibration_follows_what_its_hook_imports(tmp_path):
    np.save("frames.npy", np.ones((2, 4), np.float32))
    (tmp_path / "hook.py").write_text("from ranges import TOP\ndef feed(x): return x * TOP")

    def digest(top):
        (tmp_path / "ranges.py").write_text(f"TOP = {top}")
        return BuildData("frames.npy", f"{tmp_path}/hook.py:feed", 2).digest()

    assert digest(1) == digest(1) != digest(8)


def test_calibration_fills_a_fixed_batch_and_follows_the_data(tmp_path):
    model = dense_model(tmp_path / "m.onnx", RANDOM.random((4, 3), np.float32), batch=2)
    for top in (1.0, 8.0):
        np.save("frames.npy", np.linspace(0, top, 12, dtype=np.float32).reshape(3, 4))
        built = xcheck.build(model, "quantize", data="frames.npy")
        scale = next(tensor for tensor in onnx.load(built.model).graph.initializer if tensor.name == "x_scale")
        assert numpy_helper.to_array(scale) == pytest.approx(top / 255)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "op_type"),
    [
        ({"mode": "dynamic"}, "DynamicQuantizeLinear"),
        ({"form": "qoperator", "activations": "uint8", "calibration": "percentile"}, "QLinearConv"),
        ({"activations": "int16", "exclude": "Softmax"}, "QuantizeLinear"),
    ],
)
def test_other_schemes_are_sound(shared, options, op_type):
    data = {"data": shared / "inputs/cifar10", "preprocess": "raw"}
    built = xcheck.build(shared / "models/resnet8/float.onnx", {"quantize": options}, check=True, **data)
    assert op_type in op_types(built.model)
    assert built.verdict == "pass"


@pytest.mark.slow
def test_a_model_of_opset_8_whose_weights_are_inputs(shared):
    folder = shared / "models/mnist"
    assert xcheck.build(folder / "model.onnx", "quantize", data=folder, check=True).verdict == "pass"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "stage", "message"),
    [
        ("int8.onnx", ["quantize", "--mode", "dynamic"], "quantized already"),
        ("int8.onnx", ["fp16"], "quantized already"),
        ("float.onnx", ["fp16", "--exclude", "conv"], "Did you mean Conv?"),
        (None, ["optimize"], "Cannot read"),
    ],
)
def test_models_that_a_stage_cannot_take(cli, models, tmp_path, model, stage, message):
    (tmp_path / "cut.onnx").write_bytes(models["float.onnx"].read_bytes()[:999])
    assert message in cli("build", models.get(model, "cut.onnx"), *stage, status=2).err
