from pathlib import Path

import numpy as np
import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter
from onnx import helper

import xcheck
from scripts.faults.layer_dumps import onnx_layers, tflite_layers
from scripts.faults.layer_edits import open_model
from tests.features.layers.networks import convnet
from xcheck import InputError
from xcheck.engine.engine import Engine
from xcheck.engine.ranges import activation_ranges, overall
from xcheck.engine.session import Session
from xcheck.graphs import read_graph
from xcheck.graphs.precision import lowered, operands, precision_of

IMAGE = np.random.default_rng(0).random((1, 32, 32, 3), np.float32)


def infer(path, *inputs):
    with Engine.choose(path).opened() as runtime:
        return runtime.infer({spec.name: values for spec, values in zip(runtime.inputs, inputs)})


def test_both_formats_read_alike(models):
    graphs = [read_graph(Path(models[name])) for name in ("float.onnx", "float.tflite", "int8.onnx", "int8.tflite")]
    for graph in graphs:
        kinds = [op.kind for op in graph.ops if op.kind in ("conv", "add", "matmul", "softmax")]
        assert kinds == ["conv"] * 4 + ["add", "conv", "matmul", "softmax"]


def test_quantization_is_the_interpreters(models):
    graph = read_graph(Path(models["int8.tflite"]))
    for detail in Interpreter(str(models["int8.tflite"])).get_tensor_details():
        tensor, scales = graph.tensors[detail["name"]], detail["quantization_parameters"]["scales"]
        assert tensor.dtype == np.dtype(detail["dtype"]).name
        assert list(tensor.quantization.scale if tensor.quantization else []) == list(scales)


@pytest.mark.parametrize("name", ["float.onnx", "float.tflite"])
def test_exposed_and_cut_models_give_the_inner_tensors(models, name):
    graph, is_onnx = read_graph(Path(models[name])), name.endswith("onnx")
    truth = (onnx_layers if is_onnx else tflite_layers)(models[name], IMAGE)
    outputs = graph.expose(graph.activations(), Path(name))
    found = infer(name, IMAGE.transpose(0, 3, 1, 2) if is_onnx else IMAGE)
    assert list(found) == outputs
    for tensor, values in truth.items():
        np.testing.assert_allclose(found[tensor], values, atol=1e-4)
    graph.cut({"conv2": truth["conv2"]}, {"residual": truth["residual"]}, Path(name))
    assert [op.kind for op in read_graph(Path(name)).ops if op.kind != "activation"] == ["conv", "conv", "add"]
    np.testing.assert_allclose(infer(name, truth["conv2"])["residual"], truth["residual"], atol=1e-4)


def test_tflite_tensors_without_names_are_told_apart(models):
    model = open_model(Path(models["float.tflite"]))
    for tensor in model.graph.tensors:
        tensor.name = b""
    graph = read_graph(model.save(Path("bare.tflite")))
    graph.expose(graph.activations(), Path("exposed.tflite"))
    assert set(infer("exposed.tflite", IMAGE)) == set(graph.activations()) == {f"#{n}" for n in range(1, 10)}


def test_ops_are_sorted_and_cycles_refused():
    network = convnet()
    network.nodes[:-1] = network.nodes[-2::-1]
    seen = {"x"}
    for op in (graph := read_graph(network.save("reversed.onnx"))).ops:
        assert all(name in seen or graph.tensors[name].stored for name in op.inputs)
        seen.update(op.outputs)
    with pytest.raises(InputError, match="cycle"):
        read_graph(convnet({"sum": {"inputs": ["clip", "conv5"]}}).save("cycle.onnx"))


def test_a_branch_reads_from_outside():
    network, result = convnet(), helper.make_tensor_value_info("inner", onnx.TensorProto.FLOAT, None)
    body = helper.make_graph([helper.make_node("Neg", ["softmax"], ["inner"])], "body", [], [result])
    network.op("choice", "If", True, then_branch=body, else_branch=body)
    assert "softmax" in read_graph(network.save("if.onnx")).ops[-1].inputs


def test_weights_outside_the_folder_are_refused():
    model = onnx.load(convnet().save("model.onnx", save_as_external_data=True, location="w"), load_external_data=False)
    tensor = next(tensor for tensor in model.graph.initializer if tensor.external_data)
    tensor.external_data[0].value = "../w"
    Path("inner").mkdir()
    Path("inner/model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="not in its folder"):
        read_graph(Path("inner/model.onnx")).stored_values(tensor.name)


@pytest.mark.parametrize("name", ["int8.onnx", "int8.tflite"])
def test_damaged_files_are_named(models, name):
    content, rng, refused = Path(models[name]).read_bytes(), np.random.default_rng(0), 0
    for _ in range(25):
        damaged = bytearray(content[: rng.integers(len(content))] if rng.random() < 0.3 else content)
        for place in rng.integers(len(damaged), size=20) if damaged else ():
            damaged[place] = rng.integers(256)
        Path(name).write_bytes(damaged)
        try:
            read_graph(Path(name))
        except InputError as error:
            refused += name in str(error)
    assert refused >= 5


@pytest.mark.parametrize("kind", ["onnx", "tflite"])
def test_a_models_precision_is_read_and_can_be_lowered(models, drawings, kind, tmp_path):
    assert [precision_of(read_graph(models[f"{name}.{kind}"])) for name in ("float", "int8")] == ["float32", "int8"]
    reference = xcheck.run(models[f"float.{kind}"], drawings, preprocess="unit")
    graph, distances = read_graph(models[f"float.{kind}"]), []
    frames = np.float32(np.random.default_rng(0).random((4, 1, *reference.provenance.inputs[0].shape[1:])))
    with Session(Engine.choose(graph.path)) as session:
        ranges = activation_ranges(session, graph, operands(graph), [{session.inputs[0].name: x} for x in frames])
    wide = {name: (3 * low, 3 * high) for name, (low, high) in overall(ranges).items()}
    for precision in ("float16", "int8", "int4"):
        graph.write_edited(lowered(graph, precision, wide), tmp_path / f"{precision}.{kind}")
        port = xcheck.run(tmp_path / f"{precision}.{kind}", like=reference)
        distances.append(xcheck.compare(reference, port).metrics["mean_distance"])
    assert 0 < 5 * distances[0] < distances[1] < distances[2] / 2 < 0.25


@pytest.mark.parametrize(
    ("values", "declared", "expected"),
    [
        (lambda x: x, None, None),
        (lambda x: x, "int4", "int4"),
        (lambda x: np.rint(x * 30) / 30, None, "int8"),
        (lambda x: x.astype(np.float16), None, "float16"),
    ],
)
def test_an_imports_precision_is_declared_or_read_from_its_values(store, values, declared, expected):
    outputs = np.float32(values(np.random.default_rng(0).normal(size=(50, 4, 5))))
    assert store("a", outputs, precision=declared).precision == expected
