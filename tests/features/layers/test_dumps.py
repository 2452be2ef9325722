"""Layers that a device dumped."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import xcheck
from scripts.faults.layer_dumps import onnx_layers, tflite_layers, write_results
from scripts.faults.layer_edits import Fault, open_model
from tests.features.layers.networks import convnet, frames, random, record, scaled

FRAMES = frames([1, 3, 8, 8]).transpose(0, 2, 3, 1)
FUSED_AWAY = ("conv1", "conv2", "conv3", "conv4", "dense", "flat")


def dumped(changes=None, inputs=FRAMES):
    return onnx_layers(convnet(changes).save("device.onnx"), np.ascontiguousarray(inputs))


def imported(name, layers, **options):
    np.savez(f"{name}.npz", **layers)
    return xcheck.import_results(f"{name}.npz", name=name, task="tensor", **options)


def disguised(layers):
    """Channel-last, flat, in another order, and named by nothing that the model knows. Also gives the new names."""
    names = dict(zip(layers, (f"blob{n}" for n in np.random.default_rng(3).permutation(len(layers)))))
    flat = {names[name]: np.moveaxis(values, 1, -1).reshape(4, -1) for name, values in layers.items()}
    return dict(sorted(flat.items())), names


@pytest.mark.parametrize("change", [None, scaled(1, 1.01), {"edit": {1: lambda w: random("other", *w.shape) / 6}}])
@pytest.mark.parametrize("is_fused", [pytest.param(False, marks=pytest.mark.slow), True])
def test_pairs_a_disguised_dump_by_value(change, is_fused):
    layers = dumped({"conv4": change} if change else {})
    layers, names = disguised({name: v for name, v in layers.items() if not (is_fused and name in FUSED_AWAY)})
    report = xcheck.layers(record("a", convnet()), imported("b", layers))
    assert {layer.a: layer.b for layer in report.layers}.items() >= {n: names[n] for n in ("relu1", "conv5")}.items()
    if change:
        bad = report.first_bad
        assert (bad.a, bad.b, bad.op_type) == ("conv4", names["relu4" if is_fused else "conv4"], "Conv")
    else:
        assert report.verdict == "sound"


def test_a_fused_op_may_carry_the_name_of_its_first_part():
    layers = dumped()
    layers["conv4"] = layers.pop("relu4")
    report = xcheck.layers(record("a", convnet()), imported("b", layers))
    assert report.verdict == "sound"
    assert ("relu4", "conv4") in [(layer.a, layer.b) for layer in report.layers]


def test_raw_files_with_sanitized_names():
    layers = {f"_net_{name}": values for name, values in dumped({"conv3": scaled(2, 1.1)}).items()}
    port = xcheck.import_results(write_results(layers, Path("dump")), options={"dtype": "float32"}, task="tensor")
    bad = xcheck.layers(record("a", convnet(prefix="/net/")), port).first_bad
    assert (bad.a, bad.b) == ("/net/conv3", "_net_conv3")


def test_float16_weights_are_no_fault_and_hide_none():
    half = {"edit": dict.fromkeys((1, 2), lambda values: values.astype(np.float16))}
    rounded = dict.fromkeys(("conv1", "conv2", "conv3", "conv4", "conv5", "dense"), half)
    assert xcheck.layers(record("a", convnet()), imported("b", dumped(rounded))).verdict == "sound"
    assert xcheck.layers("a", imported("c", dumped(rounded | {"conv4": scaled(1, 1.01)}))).first_bad.b == "conv4"


def test_a_dump_that_was_fed_bgr_is_not_blamed_on_its_first_layer():
    report = xcheck.layers(record("a", convnet()), imported("b", dumped(inputs=FRAMES[..., ::-1])))
    assert (report.verdict, report.first_bad) == ("inputs-differ", None)
    assert "BGR" in report.input_differences[0].how


def test_a_sparse_dump_names_a_span():
    layers = dumped({"conv4": scaled(1, 1.1)})
    report = xcheck.layers(record("a", convnet()), imported("b", {n: layers[n] for n in ("sum", "pool", "softmax")}))
    assert (report.first_bad.b, report.first_bad.exact) == ("pool", False)
    assert "any op since the last paired tensor: Conv, Relu, Conv, MaxPool" in str(report)


def test_the_reference_may_be_the_dump():
    layers, names = disguised(dumped())
    bad = xcheck.layers(imported("a", layers), record("b", convnet({"conv5": scaled(1, 1.01)}))).first_bad
    assert (bad.a, bad.b, bad.op_type) == (names["conv5"], "conv5", "Conv")


def test_two_dumps_are_judged_by_growth_or_by_a_named_model():
    reference = imported("a", dumped())
    assert xcheck.layers(reference, imported("same", dumped())).verdict == "sound"
    port = imported("b", dumped({"conv4": scaled(1, 1.05)}))
    bad = xcheck.layers(reference, port).first_bad
    assert (bad.b, bad.op_type) == ("conv4", None)
    bad = xcheck.layers(reference, port, model=convnet().save("a.onnx")).first_bad
    assert (bad.b, bad.op_type) == ("conv4", "Conv")


@pytest.mark.parametrize("reference", ["float.tflite", pytest.param("int8.tflite", marks=pytest.mark.slow)])
@pytest.mark.parametrize("dequantize", [True, False])
def test_int8_dumps_of_numbered_frames(models, drawings, reference, dequantize):
    a = xcheck.run(models[reference], drawings, preprocess="unit", limit=6, jobs=1)
    files = sorted(path for path in drawings.rglob("*") if path.is_file())[:6]
    images = np.stack(
        [
            np.asarray(Image.open(path).convert("RGB").resize((32, 32), Image.Resampling.BILINEAR), np.float32) / 255
            for path in files
        ]
    )
    report = xcheck.layers(a, imported("b", tflite_layers(models["int8.tflite"], images, dequantize=dequantize)))
    assert report.verdict == "sound"
    assert any("joined by number" in note for note in report.notes)
    model = open_model(Path(models["int8.tflite"]))
    model.plant(model.layers()[2], Fault("noise", 0.5, np.random.default_rng(0)))
    faulty = tflite_layers(model.save(Path("faulty.tflite")), images, dequantize=dequantize)
    assert xcheck.layers(a, imported("c", faulty)).first_bad.b == "conv3"


def test_values_in_float16_are_no_fault_and_hide_none():
    def halved(changes):
        return {name: values.astype(np.float16) for name, values in dumped(changes).items()}

    assert xcheck.layers(record("a", convnet()), imported("b", halved({}))).verdict == "sound"
    assert xcheck.layers("a", imported("c", halved({"conv3": scaled(1, 1.02)}))).first_bad.b == "conv3"


@pytest.mark.slow
@pytest.mark.parametrize("reference", ["float.onnx", "int8.onnx"])
def test_a_qdq_model_dumped_before_and_after_each_quantization(models, reference):
    images = np.random.default_rng(0).random((4, 4, 4, 3), np.float32).repeat(8, 1).repeat(8, 2)
    np.save("images.npy", images.transpose(0, 3, 1, 2))
    a = xcheck.run(models[reference], "images.npy", options={"session.x64quantprecision": 1})
    model = open_model(Path(models["int8.onnx"]))
    assert xcheck.layers(a, imported("b", onnx_layers(model.save("sound.onnx"), images))).verdict == "sound"
    model.plant(model.layers()[3], Fault("noise", 0.5, np.random.default_rng(0)))
    bad = xcheck.layers(a, imported("c", onnx_layers(model.save("faulty.onnx"), images))).first_bad
    assert (bad.op_type, bad.b[:5]) == ("Conv", "conv4")


def test_two_flat_dumps_in_different_layouts():
    def flat(layers, axis):
        return {name: np.moveaxis(values, 1, axis).reshape(4, -1) for name, values in layers.items()}

    reference = imported("a", flat(dumped(), 1))
    assert xcheck.layers(reference, imported("b", flat(dumped(), -1))).verdict == "sound"
    assert xcheck.layers("a", imported("c", flat(dumped({"conv3": scaled(1, 1.1)}), -1))).first_bad.b == "conv3"


def test_a_name_counts_only_where_the_values_agree():
    layers = {name: values for name, values in dumped().items() if name not in FUSED_AWAY}
    layers["clip"], layers["relu4"] = layers["relu4"], layers["clip"]
    report = xcheck.layers(record("a", convnet()), imported("b", layers))
    assert report.verdict == "sound"
    assert {("relu4", "clip"), ("clip", "relu4")} <= {(layer.a, layer.b) for layer in report.layers}
