"""Two models: which op is named, and which differences are no fault."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16

import xcheck
from tests.features.layers.networks import convnet, frames, layers, random, record, scaled, transformer
from xcheck.adapters.onnxruntime import OnnxRuntime


def located(report):
    return report.first_bad and (report.first_bad.a, report.first_bad.b, report.first_bad.op_type)


@pytest.mark.parametrize(
    ("name", "op_type", "change"),
    [
        ("conv1", "Conv", scaled(1, 1.001)),
        ("conv2", "Conv", {"edit": {1: lambda weights: random("other", *weights.shape)}}),
        ("conv3", "Conv", {"edit": {2: lambda bias: bias + 0.002 * (np.arange(8) == 3)}}),
        ("conv4", "Conv", {"edit": {1: lambda weights: weights.swapaxes(2, 3)}}),
        ("conv5", "Conv", {"attributes": {"strides": [2, 2]}}),
        ("conv5", "Conv", scaled(1, np.nan)),
        ("clip", "Clip", scaled(2, 0.5)),
        ("leaky", "LeakyRelu", {"attributes": {"alpha": 0.11}}),
        ("relu4", "Sigmoid", {"type": "Sigmoid"}),
        ("relu4", "Identity", {"type": "Identity"}),
        ("sum", "Sub", {"type": "Sub"}),
        ("sum", "Add", {"inputs": ["clip", "relu1"]}),
        ("pool", "AveragePool", {"type": "AveragePool"}),
        ("dense_bias", "Add", scaled(1, 0)),
        ("softmax", "Softmax", {"attributes": {"axis": 0}}),
    ],
)
def test_names_the_changed_op_under_other_names(name, op_type, change):
    assert located(layers(convnet(), convnet({name: change}, "port_"))) == (name, f"port_{name}", op_type)


def test_another_activation_in_place_of_gelu():
    port = transformer({"gelu": {"type": "Relu"}}, "port_", fused=True)
    assert located(layers(transformer(fused=True), port)) == ("gelu", "port_gelu", "Relu")


def test_separates_added_from_inherited_error():
    report = layers(convnet(), convnet({"conv4": scaled(1, 1.5), "dense": scaled(1, 1.1)}))
    rows = {layer.a: layer for layer in report.layers}
    assert [name for name, layer in rows.items() if layer.status == "bad"] == ["conv4", "dense"]
    assert rows["dense"].added == pytest.approx(0.1, rel=1e-3)
    assert rows["conv5"].added < 1e-5 < 0.1 < rows["conv5"].inherited == pytest.approx(rows["conv5"].error)
    assert "weights differ from the reference's by 50%" in report.first_bad.reason


def test_names_an_op_that_only_the_port_has():
    report = layers(convnet(), convnet(after_conv2=lambda net, x: net.op("extra", "Mul", x, 1.02)))
    assert (report.first_bad.b, report.first_bad.op_type) == ("extra", "Mul")
    assert ("b", "extra") in [(tensor.side, tensor.tensor) for tensor in report.unpaired]


def test_rescaled_and_reordered_channels_are_no_fault():
    order, gain = np.roll(np.arange(8), 3), np.linspace(0.5, 2, 8)
    changes = {
        "conv4": {"edit": {1: lambda w: (w * gain[:, None, None, None])[order], 2: lambda b: (b * gain)[order]}},
        "conv5": {"edit": {1: lambda w: (w / gain[:, None, None])[:, order]}},
    }
    report = layers(convnet(), convnet(changes))
    assert report.verdict == "sound"
    assert {tensor.tensor for tensor in report.unpaired} == {"conv4", "relu4"}


def test_preprocessing_that_is_folded_into_the_port_is_no_difference():
    reference = record("a", convnet())
    np.save("doubled.npy", 2 * frames([1, 3, 8, 8]))
    port = xcheck.run(convnet({"conv1": scaled(1, 0.5)}).save("b.onnx"), "doubled.npy")
    assert xcheck.layers(reference, port).verdict == "sound"


def test_inputs_of_another_size_accuse_no_layer():
    reference, port = record("a", convnet()), convnet()
    port.shape = [1, 3, 12, 12]
    np.save("larger.npy", frames(port.shape))
    report = xcheck.layers(reference, xcheck.run(port.save("b.onnx"), "larger.npy"))
    assert (report.verdict, report.first_bad) == ("inputs-differ", None)
    assert "the shape 1x3x12x12 instead of 1x3x8x8" in str(report)


@pytest.mark.parametrize("fused", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("name", "change"),
    [(None, None), ("key", scaled(1, -1)), ("attention", {"attributes": {"axis": 1}}), ("down", scaled(1, 1.01))],
)
def test_pairs_fused_ops_with_their_parts(name, change, fused):
    report = layers(transformer(fused=not fused), transformer({name: change}, "port_", fused=fused))
    assert (report.first_bad and report.first_bad.b) == (name and f"port_{name}")


def test_models_with_other_batch_sizes():
    assert located(layers(convnet(batch=3), convnet({"conv3": scaled(1, 1.01)}))) == ("conv3", "conv3", "Conv")
    assert xcheck.layers("b", record("c", convnet({"conv3": scaled(1, 1.01)}, batch=2))).verdict == "sound"


def test_an_output_without_a_partner_is_not_called_sound():
    port = convnet()
    port.op("again", "Softmax", "softmax")
    report = layers(convnet(), port)
    assert (report.verdict, report.first_bad) == ("unknown", None)
    assert "again has no partner" in report.notes[0]


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = iter([{"x": frame[None]} for frame in frames([1, 3, 8, 8])])

    def get_next(self):
        return next(self.feeds, None)


def lowered(precision, changes):
    source = convnet(changes).save("source.onnx")
    if precision == "float16":
        onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), "port.onnx")
    elif precision == "dynamic":
        quantization.quantize_dynamic(source, "port.onnx", weight_type=quantization.QuantType.QUInt8)
    else:
        form, unsigned = quantization.QuantFormat[precision], quantization.QuantType.QUInt8
        options = {"quant_format": form, "activation_type": unsigned, "weight_type": unsigned}
        quantization.quantize_static(source, "port.onnx", Calibration(), **options)
    return "port.onnx"


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float16", "dynamic", "QDQ", "QOperator"])
def test_lower_precision_is_no_fault_and_hides_none(precision):
    assert layers(convnet(), lowered(precision, {})).verdict == "sound"
    assert xcheck.layers("b", "a").verdict == "sound"
    bad = xcheck.layers("a", record("c", lowered(precision, {"conv5": scaled(1, 1.2)}))).first_bad
    assert bad.a == "conv5"
    assert bad.b.startswith("conv5")
    assert "Conv" in bad.op_type


def test_names_the_op_that_overflows_float16():
    changes = {"conv4": scaled(1, 4e4), "conv5": scaled(1, 1e-4)}
    report = layers(convnet(changes), lowered("float16", changes))
    assert report.first_bad.a == "conv4"
    assert "NaN or infinity" in report.first_bad.reason
    assert report.layers[report.first_bad.layer + 1].status == "unchecked"


def test_ranks_layers_by_what_they_do_to_the_output():
    """The last layer costs just what it adds, and independent errors add up in squares."""
    report = layers(convnet(), lowered("QDQ", {}))
    costs = [layer.cost for layer in report.costliest()]
    assert costs == sorted(costs, reverse=True)
    last = report.layers[-1]
    assert last.cost == pytest.approx(last.added, rel=0.05)
    assert np.linalg.norm(costs) == pytest.approx(last.error, rel=0.7)


@pytest.fixture
def faulty_fusion(no_worker, monkeypatch):
    """Makes onnxruntime's optimizer get conv4 wrong, unless its output is exposed and so cannot be fused away."""
    start = OnnxRuntime.__init__

    def optimizing(self, model, options):
        loaded = onnx.load(model)
        if options["optimization"] != "none" and "conv4" not in [output.name for output in loaded.graph.output]:
            del next(node for node in loaded.graph.node if node.output == ["conv4"]).input[2]
            onnx.save(loaded, model := "optimized.onnx")
        start(self, model, options)

    monkeypatch.setattr(OnnxRuntime, "__init__", optimizing)


def test_bisects_a_fault_that_exposing_tensors_cures(faulty_fusion):
    report = xcheck.layers(record("a", convnet(), options={"optimization": "none"}), record("b", convnet()))
    assert report.exposure_changed_outputs
    assert (report.first_bad.b, report.first_bad.op_type, report.first_bad.fused) == ("conv4", "Conv", True)
    assert "Conv + Relu" in str(report)


@pytest.mark.parametrize("prefix", ["", "port_"])
@pytest.mark.parametrize("size", [1e-2, 1e-4])
def test_a_bias_that_inherited_noise_drowns_keeps_its_partner(size, prefix):
    """Dynamic quantization splits a dense layer up, so that its tensors are paired by value."""
    faint = {f"{name}_bias": scaled(1, size) for name in ("embed", "query", "key", "value", "up", "down")}
    quantization.quantize_dynamic(transformer(faint, prefix).save("source.onnx"), "port.onnx")
    report = xcheck.layers(record("a", transformer(faint)), xcheck.run("port.onnx", "frames.npy", name="b", jobs=1))
    assert {layer.a: layer.b for layer in report.layers if layer.a in faint} == {name: prefix + name for name in faint}
    assert report.verdict == "sound"
