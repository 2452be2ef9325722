import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import xcheck
from scripts.faults import layers as benchmark
from scripts.faults.layer_edits import Fault, open_model
from tests.features.layers.networks import Network, convnet, random, record, scaled
from xcheck.adapters.onnxruntime import OnnxRuntime


@pytest.fixture
def run(models, drawings):
    def recorded(name, model, preprocess="unit", **options):
        return xcheck.run(models.get(model, model), drawings, preprocess=preprocess, limit=4, name=name, **options)

    return recorded


def faulty(source, layer=2):
    """A copy with noise in one convolution's weights, and the name of that op's output."""
    model = open_model(Path(source))
    model.plant(model.layers()[layer], Fault("noise", 0.1, np.random.default_rng(0)))
    return model.save(Path(f"faulty{model.suffix}")), model.output_of(model.layers()[layer])


@pytest.mark.parametrize("port", ["float.tflite", "int8.tflite", "int8.onnx"])
def test_a_sound_port_has_no_bad_layer(cli, run, port):
    run("a", "float.onnx"), run("b", port, options={"session.x64quantprecision": 1} if "onnx" in port else {})
    found = cli("layers", "a", "b", "--format", "json", "--extract", "out").json
    assert (found["schema"], found["verdict"], found["first_bad"]) == (1, "sound", None)
    assert sorted(layer["rank"] for layer in found["layers"]) == list(range(1, len(found["layers"]) + 1))
    assert len(found["layers"]) >= 9
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("reference", "port", "op_type"),
    [
        ("float.tflite", "float.onnx", "Conv"),
        ("float.onnx", "int8.tflite", "CONV_2D"),
        ("float.tflite", "int8.onnx", "Conv"),
    ],
)
def test_extracts_an_op_that_reproduces_the_fault(cli, run, models, reference, port, op_type, monkeypatch):
    model, tensor = faulty(models[port])
    run("a", reference), run("b", model, options={"session.x64quantprecision": 1} if port == "int8.onnx" else {})
    bad = cli("layers", "a", "b", "--format", "json", "--extract", "out").json["first_bad"]
    assert (bad["b"], bad["op_type"]) == (tensor, op_type)
    monkeypatch.chdir("out")
    (script,) = re.findall(r"```python\n(.*?)```", Path("README.md").read_text(), re.DOTALL)
    exec(script, names := {})
    (actual,) = np.load("actual.npz").values()
    off_actual, off_expected = (np.abs(names["outputs"] - v.astype(float)).mean() for v in (actual, names["expected"]))
    assert off_actual < 0.1 * off_expected


@pytest.mark.parametrize("factor", [0.5, 2])
def test_a_wrong_output_scale_in_one_quantized_model(run, models, factor):
    model = open_model(Path(models["int8.tflite"]))
    output = model.graph.tensors[model.layers()[3].outputs[0]]
    output.quantization.scale = [factor * output.quantization.scale[0]]
    bad = xcheck.layers(run("a", "int8.tflite"), run("b", model.save(Path("b.tflite")))).first_bad
    assert (bad.b, bad.op_type) == ("conv4", "CONV_2D")


def test_extract_keeps_the_users_files(cli, run):
    run("a", "float.onnx")
    Path("model.onnx").write_text("mine")
    assert "would overwrite model.onnx" in cli("layers", "a", "a", "--extract", ".", status=2).err
    assert "not a writable folder" in cli("layers", "a", "a", "--extract", "model.onnx/out", status=2).err
    assert Path("model.onnx").read_text() == "mine"


def test_says_that_the_inputs_differ(cli, run):
    run("a", "float.onnx"), run("b", "int8.tflite", "unit,channels=bgr")
    out = cli("layers", "a", "b").out
    assert "The inputs differ" in out
    assert "channels reversed" in out
    assert "Next: xcheck explain a b" in out


def test_prints_the_layer_and_its_neighbors(cli):
    record("a", convnet()), record("b", convnet({"conv4": {"attributes": {"pads": [2, 2, 0, 0]}}}))
    out = cli("layers", "a", "b").out
    assert "First bad layer: Conv conv4" in out.splitlines()[0]
    assert "pads is [2, 2, 0, 0], and [1, 1, 1, 1] in the reference" in out
    assert cli("layers", "a", "b", "--format", "csv").out.startswith("a,b,op_type,status,error,inherited,added")


def test_finds_moved_files_by_their_hash(cli):
    record("a", convnet()), record("b", convnet({"conv2": scaled(1, 2)}))
    Path("moved").mkdir()
    options = []
    for file, flag in (("a.onnx", "--model"), ("b.onnx", "--port-model"), ("frames.npy", "--data")):
        shutil.move(file, "moved")
        assert f"with {flag}." in cli("layers", "a", "b", *options, status=2).err
        options += [flag, f"moved/{file}"]
    assert "Conv conv2" in cli("layers", "a", "b", *options).out
    assert "hash differs" in cli("layers", "a", "b", *options, "--port-model", "moved/a.onnx", status=2).err


def test_weights_beside_the_model():
    external = {"save_as_external_data": True, "size_threshold": 0, "location": "weights.bin"}
    for name, changes in (("a", {}), ("b", {"conv3": scaled(1, 1.01)})):
        Path(name).mkdir()
        record(name, convnet(changes).save(f"{name}/model.onnx", **external))
    assert xcheck.layers("a", "b", extract="out").first_bad.b == "conv3"
    assert xcheck.run("out/model.onnx", "out/inputs.npz").frames == 1


def test_final_outputs_alone_are_not_enough(cli, store):
    record("a", convnet()), store("b", np.ones((4, 6), np.float32))
    assert "b holds no inner tensors" in cli("layers", "a", "b", status=2).err
    assert "--frames must be" in cli("layers", "a", "a", "--frames", "0", status=2).err


@pytest.mark.usefixtures("no_worker")
def test_a_runtime_that_hides_inner_tensors(cli, monkeypatch):
    record("a", convnet())
    infer = OnnxRuntime.infer
    monkeypatch.setattr(OnnxRuntime, "infer", lambda self, feeds: {"softmax": infer(self, feeds)["softmax"]})
    assert "onnxruntime does not expose the inner tensors of a" in cli("layers", "a", "a", status=2).err


@pytest.mark.usefixtures("no_worker")
def test_a_fault_that_does_not_happen_again_is_not_called_sound(monkeypatch):
    record("a", convnet())
    with monkeypatch.context() as patch:
        patch.setattr(OnnxRuntime, "infer", lambda self, feeds: {"softmax": np.ones((1, 6), np.float32)})
        record("b", convnet())
    report = xcheck.layers("a", "b")
    assert report.verdict == "unknown"
    assert "b does not give the outputs on record" in report.notes[0]


@pytest.mark.slow
def test_two_quantizations_that_share_their_relu6_ranges(shared):
    folder, data = shared / "models" / "mobilenet-v1", shared / "inputs" / "imagenet" / "images"
    a, b = (xcheck.run(folder / name, data, preprocess="inception", limit=2) for name in ("qdq.onnx", "uint8.tflite"))
    assert xcheck.layers(a, b).first_bad is None


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["resnet8 | float.onnx | qdq", "resnet8 | int8", "kws", "anomaly"])
def test_planted_faults_in_real_models(shared, pattern):
    assert benchmark.main("7", pattern) == 0


def two_heads(changes=None, prefix=""):
    model = onnx.load(convnet(changes, prefix).save("heads.onnx"))
    for name in ("clip", "leaky"):
        model.graph.output.append(onnx.helper.make_tensor_value_info(prefix + name, onnx.TensorProto.FLOAT, None))
    onnx.save(model, f"{prefix}heads.onnx")
    return f"{prefix}heads.onnx"


def test_only_the_ops_that_the_chosen_outputs_depend_on_count(cli):
    record("b", two_heads({"conv3": scaled(1, 1.1)}, "port_")), record("a", two_heads())
    clean = xcheck.layers("a", "b", outputs="clip", pair={"clip": "port_clip"})
    assert (clean.verdict, [layer.a for layer in clean.layers]) == ("sound", ["conv1", "relu1", "clip"])
    assert "Conv port_conv3" in cli("layers", "a", "b", "--outputs", "leaky", "--pair", "leaky=port_leaky").out
    assert "--pair leaky=NAME" in cli("layers", "a", "b", "--outputs", "leaky", status=2).err
    assert "no such output" in cli("layers", "a", "b", "--outputs", "nothing", status=2).err


def test_padded_positions_do_not_count():
    """The port's second layer gives other values where the mask is 0."""
    np.savez("text.npz", x=random("text", 4, 6, 16).astype("f"), mask=np.tril(np.ones((4, 6), "f"), 2))
    for name, filler in (("a", 1.0), ("b", 3.0)):
        net = Network([1, 6, 16])
        kept = net.op("kept", "Unsqueeze", "mask", [2])
        padding = net.op("padding", "Mul", net.op("inverse", "Sub", 1.0, kept), filler)
        net.dense("down", net.op("filled", "Add", net.dense("up", "x", 16, 8), padding), 8, 4)
        model = onnx.load(net.save(f"{name}.onnx"))
        model.graph.input.append(onnx.helper.make_tensor_value_info("mask", onnx.TensorProto.FLOAT, [1, 6]))
        onnx.save(model, f"{name}.onnx")
        xcheck.run(f"{name}.onnx", "text.npz", name=name, task="tensor")
    steps = []
    assert xcheck.layers("a", "b").first_bad.b == "padding"
    report = xcheck.layers("a", "b", mask="mask", progress=lambda *step: steps.append(step))
    assert (report.verdict, report.layers[-1].error) == ("sound", 0)
    assert steps[-1] == (len(report.layers), len(report.layers))
