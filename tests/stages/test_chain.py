"""The command line, and chains that are refused before they start."""

import sys
import venv
from pathlib import Path

import pytest

import xcheck
from xcheck import registry
from xcheck.features.build.chain import plan_chain


@pytest.fixture
def asked(cli, monkeypatch):
    """The arguments that a command line gives to xcheck.build."""

    def parse(line):
        seen = {}

        def capture(**arguments):
            seen.update(arguments)
            raise xcheck.InputError("enough")

        monkeypatch.setitem(vars(xcheck), "build", capture)
        cli("build", *line.split(), status=2)
        return seen

    return parse


def test_options_go_to_their_stage_or_to_the_command(asked):
    seen = asked("--data all s.py export --opset 17 --validate --python a quantize --data few --no-per-channel --check")
    assert seen["stages"] == [
        {"export": {"opset": "17", "validate": True, "python": "a"}},
        {"quantize": {"data": "few", "per-channel": False}},
    ]
    assert (seen["input"], seen["data"], seen["check"], seen["python"]) == ("s.py", "all", True, None)


def test_values_that_look_like_stages_and_script_arguments(asked):
    seen = asked("s.py export --validate false --save-model tvm quantize -o frames=3 --exclude tvm -- export --help")
    assert seen["stages"] == [{"export": {"validate": "false"}}, {"quantize": {"frames": "3", "exclude": "tvm"}}]
    assert (seen["save_model"], seen["script_args"]) == ("tvm", ["export", "--help"])


@pytest.mark.parametrize("name", registry.names("stage"))
def test_each_stage_has_help_and_docs_for_every_option(cli, name):
    shown = cli("build", "model.onnx", name, "--help").out
    docs = "".join((Path(__file__).parents[2] / "docs" / page).read_text() for page in ("building.md", "vendors.md"))
    assert name in cli("build", "--help").out
    assert shown == cli("build", name, "-h").out
    for option in registry.load("stage", name).options:
        assert option.name == "*" or (f"--{option.name}" in shown and f"{option.name}`" in docs.replace(" N`", "`"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m.onnx", "at least one stage"),
        ("m.onnx quantise", "Did you mean quantize?"),
        ("gone.onnx fp16", "does not exist"),
        ("m.onnx optimize xcore", "reads a .tflite file, but optimize gives an ONNX model"),
        ("s.py quantize", "Put export before it"),
        ("m.tflite xcore quantize", "xcore gives an XMOS build"),
        ("m.onnx optimize --levle basic", "Did you mean level?"),
        ("m.onnx optimize --level", "needs a value"),
        ("m.onnx tvm --layout-rewrite insert", "must be one of none, insert-stage, pre-transformed"),
        ("m.onnx tvm --shapes 1x3", "NAME=1x3x224x224"),
        ("--opset 17 s.py export", "follow its name"),
        ("s.py export --opset many", "whole number"),
        ("m.onnx optimize quantize", "Give --data"),
        ("m.onnx optimize quantize --data gone", "does not exist"),
        ("m.onnx quantize --mode dynamic --float-io", "does not apply"),
        ("m.tflite xcore --thread-count 6", "1 to 5"),
        ("m.tflite xcore --xcore-load-externally-if-larger=1", "Add --weights-file"),
        ("m.onnx fp16 --check", "--check needs frames"),
        ("m.onnx fp16 -- --size 3", "is no script"),
        ("m.onnx fp16 --save-model m.onnx", "would overwrite the input"),
        ("m.tflite xcore --weights-file m.tflite", "would overwrite the input"),
        ("m.onnx fp16 --output m.onnx", "Use --save-model"),
        ("m.onnx fp16 --save-model out.tflite", "--save-model out.onnx"),
        ("m.onnx fp16 --save-model s.py/out.onnx", "Cannot write"),
        ("m.onnx fp16 --timeout -1", "--timeout"),
    ],
)
def test_refused_before_anything_runs(cli, tmp_path, line, message):
    for name in ("m.onnx", "m.tflite", "s.py"):
        (tmp_path / name).touch()
    assert message in cli("build", "--cache-dir", "cache", *line.split(), status=2).err
    assert not (tmp_path / "cache").exists()


def test_a_missing_toolchain_stops_the_whole_chain(cli, models, tmp_path, monkeypatch):
    monkeypatch.setenv("XCHECK_TOOLCHAINS", str(tmp_path))
    venv.create(tmp_path / "bare", symlinks=True)
    for python in ([], ["--python", "bare"]):
        error = cli("build", "--cache-dir", "cache", *python, models["float.onnx"], "optimize", "tvm", status=2).err
        assert "needs apache-tvm" in error
        assert "xcheck toolchain tvm" in error
    assert not (tmp_path / "cache").exists()


def test_a_toolchains_version_is_read_without_starting_it(tmp_path, monkeypatch):
    from xcheck.adapters.xcore import XCORE

    monkeypatch.setenv("XCHECK_TOOLCHAINS", str(tmp_path))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    venv.create(tmp_path / "xcore", symlinks=True)
    assert XCORE.find() is None
    (tmp_path / "xcore/lib/python{}.{}/site-packages/xmos_ai_tools-9.1.dist-info".format(*sys.version_info)).mkdir()
    assert XCORE.version(XCORE.find()) == "xmos-ai-tools 9.1"


def test_python_spellings_of_a_chain_agree(models):
    chains = (
        {"optimize": None, "fp16": {"keep_io": False}},
        ["optimize", {"fp16": {"keep-io": "false"}}],
    )
    first, second = (plan_chain(models["float.onnx"], stages) for stages in chains)
    assert first == second
    with pytest.raises(xcheck.InputError, match="Cannot read the stage"):
        plan_chain(models["float.onnx"], {"optimize": "basic"})
