"""`discover` where it needs no PyTorch. tests/pytorch has the scripts."""

from collections import Counter

import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter

import xcheck
from xcheck.formats.files import file_hash


def test_an_onnx_file(cli, models):
    (found,) = cli("discover", models["float.onnx"], "--format", "json").json["models"]
    graph = onnx.load(models["float.onnx"]).graph
    assert found["ops"] == Counter(node.op_type for node in graph.node)
    assert [spec["name"] for spec in found["inputs"] + found["outputs"]] == [graph.input[0].name, graph.output[0].name]
    assert (found["hash"], found["quantization"]) == (file_hash(models["float.onnx"]), None)
    assert xcheck.discover(models["int8.onnx"]).models[0].quantization.weights["int8"] > 0


def test_a_quantized_tflite_file(cli, models):
    (found,) = xcheck.discover(models["int8.tflite"]).models
    (expected,) = Interpreter(str(models["int8.tflite"])).get_input_details()
    assert (found.inputs[0].scale, found.inputs[0].zero_point) == pytest.approx(expected["quantization"])
    assert "CONV_2D" in cli("discover", models["int8.tflite"]).out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("gone.py", "does not exist"),
        ("weights.pt", "write a script"),
        ("empty", "holds no .py script"),
        ("cut.onnx", "cut.onnx"),
        ("a.py --max-depth -1", "--max-depth"),
        (". --script-labels task::text", "They have: small, task::audio, task::vision"),
        ("a.py --script-labels small,task::audio", "xcheck toolchain torch"),
    ],
)
def test_bad_input(cli, tmp_path, monkeypatch, line, message):
    monkeypatch.setenv("XCHECK_TOOLCHAINS", str(tmp_path))
    (tmp_path / "empty").mkdir()
    (tmp_path / "weights.pt").touch()
    (tmp_path / "cut.onnx").write_bytes(b"\x08\x07\xff")
    (tmp_path / "a.py").write_bytes("\ufeff# Labels: small task::vision,audio\r\n".encode())
    assert message in cli("discover", *line.split(), status=2).err
