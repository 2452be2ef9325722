"""Causes that take a run of the reference, or of the port."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from PIL import Image

import xcheck
from scripts.faults import causes, conversion, edits
from scripts.faults.subjects import SUBJECTS, Device
from tests.features.explain.toys import confirmed, device, load, save_model


@pytest.fixture(scope="module")
def pixels(drawings):
    return load(drawings)


@pytest.fixture
def reference(models, drawings):
    return xcheck.run(models["float.onnx"], drawings, preprocess="unit", name="a")


FAULTS = {
    "channel-order": lambda x: x[..., ::-1] / 255,
    "orientation": lambda x: x[:, ::-1] / 255,
    "normalization": lambda x: x / 127.5 - 1,
    "input-dtype": lambda x: (x.astype(np.uint8) ^ 128) / 255,
}


@pytest.mark.parametrize("cause", FAULTS)
@pytest.mark.slow
def test_an_input_fault_is_named_through_int8_noise(reference, store, pixels, cause):
    result = xcheck.explain(reference, store("b", device("int8")(FAULTS[cause](pixels)), like="a"))
    assert (result.cause, confirmed(result)) == (cause, {cause})
    assert result.findings[0].reproduced > result.findings[0].reproduced_without


@pytest.mark.slow
def test_layout_is_confirmed_only_where_no_rival_gives_the_same_dull_answer(reference, store, pixels):
    planar = pixels.transpose(0, 3, 1, 2).reshape(pixels.shape) / 255
    assert confirmed(xcheck.explain(reference, store("b", device()(planar), like="a"))) == {"layout"}
    through_noise = xcheck.explain(reference, store("c", device("int8")(planar), like="a"))
    assert through_noise.cause == "layout"
    assert confirmed(through_noise) <= {"layout"}


@pytest.mark.slow
@pytest.mark.parametrize("frames", [1, 2])
@pytest.mark.parametrize(("change", "cause"), [("channels=bgr", "channel-order"), ("crop=0.8", "resize")])
def test_a_frame_or_two_confirm_nothing_wrong(shared, frames, change, cause):
    model = shared / "models/resnet8"
    xcheck.run(model / "float.tflite", shared / "inputs/cifar10/images", preprocess="raw", limit=frames, name="a")
    port = xcheck.run(model / "int8.tflite", like="a", preprocess=f"raw,{change}")
    assert confirmed(xcheck.explain("a", port)) <= {cause}


def test_any_mean_and_scale_are_fitted(reference, store, pixels):
    result = xcheck.explain(reference, store("b", device()((pixels - 31) / 177), like="a"))
    fitted = result.findings[0].parameters
    assert confirmed(result) == {"normalization"}
    assert np.allclose(fitted["gain"], 1 / 177, rtol=0.02)
    assert np.allclose(fitted["offset"], -31 / 177, atol=0.01)


@pytest.mark.slow
def test_an_input_range_is_fitted(reference, store, pixels):
    result = xcheck.explain(reference, store("b", device()(np.minimum(pixels / 255, 0.43)), like="a"))
    assert (confirmed(result), result.findings[0].parameters["high"]) == ({"clipping"}, pytest.approx(0.43, abs=0.01))


def test_another_interpolation(reference, store, drawings):
    nearest = load(drawings, lambda image: image.resize((32, 32), Image.Resampling.NEAREST))
    result = xcheck.explain(reference, store("b", device()(nearest / 255), like="a"))
    assert (confirmed(result), result.findings[0].parameters["resize"]) == ({"resize"}, "nearest")


@pytest.mark.slow
def test_two_input_faults(reference, store, pixels):
    result = xcheck.explain(reference, store("b", device()(pixels[:, ::-1, :, ::-1] / 255), like="a"))
    assert confirmed(result) == {"channel-order", "orientation"}


@pytest.mark.slow
def test_class_ids_alone(reference, store, pixels):
    port = store("b", device("int8")(pixels[..., ::-1] / 255).argmax(axis=1), like="a")
    assert confirmed(xcheck.explain(reference, port)) == {"channel-order"}


def test_a_hook_gets_the_tensor_hypotheses(models, drawings, store, pixels, tmp_path):
    (tmp_path / "hook.py").write_text(
        "import numpy as np\nfrom PIL import Image\n"
        "def load(path):\n    return np.asarray(Image.open(path).convert('RGB').resize((32, 32), 2), 'f') / 255\n"
    )
    xcheck.run(models["float.tflite"], drawings, preprocess="hook.py:load", name="a")
    result = xcheck.explain("a", store("b", device()(pixels[..., ::-1] / 255), like="a"))
    assert confirmed(result) == {"channel-order"}


@pytest.mark.slow
def test_sound_ports_are_not_accused(reference, models):
    own = xcheck.run(models["int8.tflite"], like="a")
    other_kernels = xcheck.run(models["int8.tflite"], like="a", options={"kernels": "reference"})
    assert confirmed(xcheck.explain(reference, own)) == {"quantization"}
    assert confirmed(xcheck.explain(other_kernels, own)) <= {"rounding", "none"}
    assert xcheck.explain(reference, xcheck.run(models["float.tflite"], like="a")).cause == "none"


@pytest.mark.slow
def test_a_wrong_layer_is_located_only_where_the_port_can_run(reference, models, store, pixels):
    model = edits.with_wrong_weights(models["float.onnx"], np.random.default_rng(0))
    onnx.save(model, "edited.onnx")
    result = xcheck.explain(reference, xcheck.run("edited.onnx", like="a"))
    assert (confirmed(result), result.findings[0].parameters["op_type"]) == ({"layer"}, "Conv")
    result = xcheck.explain(reference, store("b", *edits.run_directly(model, pixels / 255).values(), like="a"))
    assert (result.cause, confirmed(result)) == ("unknown", set())
    assert "xcheck layers" in result.fix


@pytest.mark.parametrize("repeat", [1, 2])
def test_a_port_that_differs_from_itself(reference, models, repeat):
    onnx.save(edits.with_random_noise(models["float.onnx"], np.random.default_rng(0)), "noisy.onnx")
    assert confirmed(xcheck.explain(reference, xcheck.run("noisy.onnx", like="a", repeat=repeat))) == {"nondeterminism"}


def test_a_wrong_optimization(models, drawings):
    onnx.save(edits.with_two_roundings(models["float.onnx"], np.random.default_rng(0)), "fusable.onnx")
    xcheck.run("fusable.onnx", drawings, preprocess="unit", options={"optimization": "none"}, name="a")
    result = xcheck.explain("a", xcheck.run("fusable.onnx", like="a"))
    assert confirmed(result) == {"fusion"}
    assert "-o optimization=none" in result.fix


def test_overflow_is_confirmed_by_the_references_activations(store, tmp_path):
    data = np.random.default_rng(0).normal(0, 30, (60, 8)).astype(np.float32)
    np.save("data.npy", data)
    nodes = [("Mul", ("x", "gain"), "large"), ("Div", ("large", "gain"), "y")]
    xcheck.run(save_model(tmp_path / "m.onnx", nodes, {"x": [1, 8]}, ["y"], gain=1200), "data.npy", name="a")
    with np.errstate(over="ignore"):
        result = xcheck.explain("a", store("b", (data * 1200).astype(np.float16).astype("f") / 1200, like="a"))
    assert (confirmed(result), result.findings[0].parameters["tensor"]) == ({"overflow"}, "large")


@pytest.mark.parametrize("swapped", ["inputs", "outputs"])
def test_tensors_in_another_order(tmp_path, swapped):
    x, y = np.random.default_rng(0).uniform(1, 2, (2, 40, 6)).astype(np.float32)
    np.savez("data.npz", x=x, y=y)
    nodes = [("Sub", "xy", "p"), ("Div", "xy", "q")]
    xcheck.run(save_model(tmp_path / "m.onnx", nodes, {"x": [1, 6], "y": [1, 6]}, "pq"), "data.npz", name="a")
    np.savez("b.npz", **({"p": y - x, "q": y / x} if swapped == "inputs" else {"p": x / y, "q": x - y}))
    assert confirmed(xcheck.explain("a", xcheck.import_results("b.npz", like="a"))) == {"output-order"}


@pytest.mark.toolchain
def test_openvino_saturation_is_named_with_its_cure(shared):
    models, data = shared / "models/resnet8", shared / "inputs/cifar10/images"
    xcheck.run(models / "float.tflite", data, preprocess="raw", limit=200, name="a")
    result = xcheck.explain("a", xcheck.run(models / "int8.tflite", like="a", runtime="openvino"))
    assert confirmed(result) == {"saturation" if edits.cpu_saturates() else "quantization"}
    assert ("LP_TRANSFORMS_MODE=NO" in result.fix) == edits.cpu_saturates()


@pytest.mark.toolchain
def test_saturation_is_named_on_a_cpu_that_is_held_to_avx2(shared):
    def command(*arguments):
        line = [sys.executable, "-m", "xcheck", *map(str, arguments), "--format", "json"]
        return json.loads(subprocess.check_output(line, env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}))

    models, data = shared / "models/resnet8", shared / "inputs/cifar10/images"
    xcheck.run(models / "float.tflite", data, preprocess="raw", limit=200, name="a")
    command("run", models / "int8.tflite", "--like", "a", "--runtime", "openvino", "--name", "b")
    saturates = xcheck.compare("a", "b").statistics.changed_rate > 0.15
    assert command("explain", "a", "b")["cause"] == ("saturation" if saturates else "quantization")


@pytest.mark.slow
def test_a_fault_that_few_frames_cannot_confirm_is_still_named(shared):
    models, images = shared / "models/mobilenet-v1", shared / "inputs/imagenet/images"
    xcheck.run(models / "float.tflite", images, preprocess="inception,crop=0.875", limit=30, name="a")
    assert xcheck.explain("a", xcheck.run(models / "uint8.tflite", like="a", preprocess="inception")).cause == "resize"


@pytest.mark.slow
def test_a_port_that_gives_one_class_is_not_given_an_offset(shared, store):
    levels = np.stack([np.fromfile(path, np.int8) for path in sorted((shared / "inputs/kws/bin").iterdir())[:40]])
    real = [(np.float32(x).reshape(-1, 49, 10, 1) - 83) * 0.5847029 for x in (levels, levels ^ np.int8(-128))]
    np.save("data.npy", real[0])
    xcheck.run(shared / "models/kws/float.tflite", "data.npy", name="a")
    port = store("b", Device(shared / "models/kws/int8.tflite")(real[1]), like="a")
    assert confirmed(xcheck.explain("a", port)) <= {"input-dtype"}


@pytest.mark.slow
def test_the_fault_benchmark_meets_its_targets_on_resnet8(shared):
    assert causes.main(["--models", "resnet8", "--seed", "2"]) == 0


@pytest.mark.slow
def test_the_demos_own_fault_is_confirmed(cli):
    """There, BGR looks much like a class offset, and like a shift of the frames."""
    cli("demo", "--folder", ".", status=None)
    assert confirmed(xcheck.explain("reference", "bgr")) == {"channel-order"}


@pytest.mark.slow
def test_a_fit_does_not_stand_in_for_a_wrong_layer(reference, models):
    model = onnx.load(models["float.onnx"])
    name = [node for node in model.graph.node if node.op_type == "Conv"][2].input[1]
    weights = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    weights.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weights) * np.float32(1.05), name))
    onnx.save(model, "scaled.onnx")
    assert confirmed(xcheck.explain(reference, xcheck.run("scaled.onnx", like="a"))) == {"layer"}


@pytest.mark.parametrize("preprocess", ["unit", "torchvision"])
@pytest.mark.slow
def test_a_preset_that_drives_an_int8_port_to_one_answer_is_confirmed(shared, preprocess):
    model = shared / "models/resnet8"
    xcheck.run(model / "float.onnx", shared / "inputs/cifar10/images", preprocess="raw", limit=120, name="a")
    port = xcheck.run(model / "int8.tflite", like="a", preprocess=preprocess)
    assert confirmed(xcheck.explain("a", port)) == {"normalization"}


@pytest.mark.slow
def test_bgr_and_a_mean_are_found_though_neither_helps_much_alone(shared):
    model = shared / "models/resnet8/float.onnx"
    xcheck.run(model, shared / "inputs/cifar10/images", preprocess="raw", limit=120, name="a")
    port = xcheck.run(model, like="a", preprocess="caffe")
    assert confirmed(xcheck.explain("a", port)) == {"normalization", "channel-order"}


@pytest.mark.parametrize("subject", SUBJECTS[2:5], ids=lambda subject: subject.name)
@pytest.mark.slow
def test_the_benchmarks_onnx_forms_match_their_originals(shared, subject):
    path, frames = subject.model(subject.reference), subject.values()[:8]
    (converted,) = edits.run_directly(conversion.to_onnx(path), frames).values()
    # LiteRT quantizes the activations of the keyword model on the fly, since its weights are int8.
    assert np.allclose(converted, Device(path)(frames), atol=0.05 if subject.name == "kws" else 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "row", "seed"),
    [("kws", "fusion", 11), ("vww", "softmax", 20), ("kws", "unknown", 21), ("mobilenet-v1", "normalization", 24)],
)
def test_a_fault_near_an_8_bit_ports_own_noise_confirms_nothing_wrong(shared, tmp_path, model, row, seed):
    subject = next(subject for subject in SUBJECTS if subject.name == model)
    causes.plant(subject, tmp_path / model, seed, [row])
    trials = list(causes.explain_all(subject, tmp_path / model))
    assert trials
    assert not any(trial.is_wrong for trial in trials)


@pytest.mark.slow
def test_saturation_and_swapped_outputs_are_not_taken_for_other_faults(shared):
    assert causes.main(["--models", "kws", "vww", "--rows", "saturation", "output-order"]) == 0


@pytest.mark.slow
def test_one_class_id_for_nearly_every_frame_confirms_no_wrong_cause(shared, tmp_path):
    subject = next(subject for subject in SUBJECTS if subject.name == "kws")
    causes.plant(subject, tmp_path / "kws", 10, ["class ids only"])
    outcomes = list(causes.explain_all(subject, tmp_path / "kws"))
    assert outcomes
    assert not any(outcome.is_wrong for outcome in outcomes)
