"""Rockchip's compiler and simulator."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import xcheck
from tests.adapters.support import frames, stored
from tests.stages.support import failed_build, run_onnx, two_way_model, unconvertible_model
from xcheck.testing import assert_conforms


@pytest.fixture(scope="module")
def built(toolchain, models, drawings, tmp_path_factory):
    toolchain("rknn")
    saved = tmp_path_factory.mktemp("rknn") / "net.rknn"
    return xcheck.build(models["float.onnx"], "rknn", data=drawings, preprocess="unit", save_model=saved)


def test_int8_keeps_the_accuracy_and_says_where_it_ran(cli, built, models, drawings):
    reference = xcheck.run(models["float.onnx"], drawings, preprocess="unit")
    port = xcheck.run(built.model, like=reference, name="port")
    assert port.precision == "int8" and port.accuracy.top1 > reference.accuracy.top1 - 0.05
    facts, made = built.stages[0].facts, port.provenance
    assert made.details["simulated"] and made.accelerated_ops == facts["npu_ops"] > 0
    assert [op["op_type"] for op in made.details["placement"] if op["fallback"]] == ["Reshape"]
    printed = re.findall(r" \d+/\d+/(\d+) ", Path(built.stages[0].log).read_text())
    assert facts["estimated_npu_cycles"] == sum(map(int, printed)) > 0
    cli("import", built.estimates, "--attach", "port")
    assert cli("profile", "port", "--no-fallback", "--format", "json", status=1).json["estimated"]


def test_it_conforms(built):
    assert_conforms(built.model)


def test_in_float16_tensors_keep_their_names_order_and_shapes(toolchain):
    toolchain("rknn")
    model, feeds = two_way_model()
    port = xcheck.run(xcheck.build(model, {"rknn": {"precision": "float16"}}).model, "frames.npz")
    assert list(stored(port)) == ["z/sum", "a"] and port.precision == "float16"
    for found, expected in zip(stored(port).values(), run_onnx(model, *feeds)):
        np.testing.assert_allclose(found, expected, atol=4e-3)  # two steps of float16, for values below 4


def test_an_op_that_it_lacks(cli, toolchain):
    toolchain("rknn")
    stage = ("rknn", "--precision", "float16")
    assert "Unheard" in failed_build(cli, unconvertible_model("Unheard"), *stage)
    assert "to the CPU: 1 Det" in cli("build", unconvertible_model(), *stage, "--no-fallback", status=2).err


def test_a_refusal_that_it_only_prints(cli, toolchain, models):
    toolchain("rknn")
    error = failed_build(cli, models["float.onnx"], "rknn", "--precision", "float16", "--target", "rv1106")
    assert "not support do_quantization" in error


def edit_signature(change):
    signature = json.loads(Path("net.rknn.json").read_text())
    change(signature["extras"])
    Path("net.rknn.json").write_text(json.dumps(signature))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda: Path("net.rknn.json").unlink(), "runs only what `xcheck build"),
        (lambda: Path("net.rknn.zip").unlink(), "needs net.rknn.zip beside it"),
        (lambda: Path("net.rknn").write_text("another model"), "net.rknn changed"),
        (lambda: edit_signature(lambda built: built.update(version="1.6.0")), "built with rknn-toolkit2 1.6.0"),
        (lambda: edit_signature(lambda built: built["config"].update(std_values=[[9] * 3])), "gives other outputs"),
    ],
)
def test_the_simulator_never_stands_in_for_another_model(cli, built, damage, cause):
    shutil.copytree(Path(built.model).parent, ".", dirs_exist_ok=True)
    damage()
    frames(2, (3, 32, 32))
    assert cause in cli("run", "net.rknn", "--data", "frames.npy", status=2).err


def test_float16_refuses_the_options_of_int8(cli, models):
    outcome = cli("build", models["float.onnx"], "rknn", "--precision", "float16", "--no-per-channel", status=2)
    assert "quantizes nothing" in outcome.err
