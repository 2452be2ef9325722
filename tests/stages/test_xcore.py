"""XMOS's compiler and interpreter, and the TFLite quantizer that feeds them."""

import shutil

import pytest

import xcheck
from xcheck.testing import assert_conforms


@pytest.fixture
def wake_word(toolchain, shared):
    toolchain("xcore")
    return shared / "models/vww/int8.tflite"


def test_the_defaults_are_healthy_and_multiplier_factor_2_fails(cli, wake_word, shared):
    data = ("--data", shared / "inputs/imagenet", "--preprocess", "unit")
    cli("run", wake_word, *data, "-o", "kernels=reference", "--name", "reference")
    cli("calibrate", "reference")
    for name, options, status in (("sound", (), 0), ("clamped", ("--conv-multiplier-factor", 2), 1)):
        cli("build", "--save-model", f"{name}.tflite", "--check", *data, wake_word, "xcore", *options, status=status)
        cli("run", f"{name}.tflite", "--like", "reference", "--name", name)
        cli("compare", "reference", name, "--calibrated", status=status)
    assert "conv-multiplier-factor" in cli("compare", "sound", "clamped", status=1).out


@pytest.mark.parametrize(("threshold", "left", "arena"), [(0.1, 8, 87_728), (0.25, 3, 81_664), (0.5, 0, 79_152)])
def test_arena_and_unoptimized_ops_are_as_the_compiler_prints_them(wake_word, threshold, left, arena):
    facts = xcheck.build(wake_word, {"xcore": {"conv_err_threshold": threshold}}).stages[0].facts
    assert (len(facts["unoptimized_ops"]), facts["arena_bytes"]) == (left, arena)
    assert all("Quantization error" in op["reason"] and op["name"] for op in facts["unoptimized_ops"])


def test_the_runtime_conforms(toolchain, models):
    toolchain("xcore")
    assert_conforms(xcheck.build(models["int8.tflite"], "xcore").model)


def test_a_model_of_its_own_ops_alone_is_still_int8(toolchain, models, drawings):
    toolchain("xcore")
    built = xcheck.build(models["int8.tflite"], "xcore")
    assert not built.stages[0].facts["unoptimized_ops"]
    assert xcheck.run(built.model, drawings, preprocess="unit", limit=2).precision == "int8"


def test_weights_apart_give_the_same_outputs(cli, wake_word, shared):
    whole = xcheck.build(wake_word, "xcore").model
    xcheck.run(whole, shared / "inputs/imagenet", preprocess="unit", limit=8, name="whole")
    options = ("--weights-file", "flash.bin", "--load-externally-if-larger", 200, "--thread-count", 5, "--keep-names")
    cli("build", "--save-model", "apart.tflite", wake_word, "xcore", *options, "--naming-prefix=wake_")
    apart = xcheck.run("apart.tflite", like="whole", name="apart")
    cli("compare", "whole", "apart", "--delta", 0)
    assert apart.outputs[0].name == xcheck.discover(wake_word).models[0].outputs[0].name
    shutil.copy("apart.tflite", "alone.tflite")
    assert "keeps its weights apart" in cli("run", "alone.tflite", "--like", "whole", status=2).err
    cli("run", "alone.tflite", "--like", "whole", "-o", "weights-file=flash.bin", "--name", "named")
    cli("compare", "whole", "named", "--delta", 0)


@pytest.mark.parametrize(
    ("option", "message"), [("--reduce-memory", "reduce-memory"), ("--conv-debugg", "conv-debug?")]
)
def test_options_that_this_compiler_lacks(cli, wake_word, option, message):
    error = cli("build", wake_word, "xcore", option, status=2).err
    assert "installed xcore-opt has no option" in error
    assert message in error


def test_one_chain_spans_two_toolchains(toolchain, shared):
    toolchain("quantizer")
    data = {"data": shared / "inputs/cifar10/images", "preprocess": "raw"}
    model = shared / "models/resnet8/float.tflite"
    built = xcheck.build(model, ["quantize", "xcore"], python=toolchain("xcore"), check=True, **data)
    assert built.verdict == "pass"
    quantized = xcheck.run(built.stages[0].model, labels=shared / "inputs/cifar10/val_map.txt", **data)
    assert quantized.outputs[0].dtype == "int8"
    assert quantized.accuracy.top1 == pytest.approx(0.751, abs=0.02)  # the float model's


@pytest.mark.parametrize(
    ("model", "data", "preprocess"),
    [("anomaly", "anomaly", "dtype=float32"), ("kws", "kws/bin", "dtype=int8,scale=0.5847029,zero-point=83")],
    ids=["old op codes", "int8 weights"],
)
def test_tflite_files_of_older_converters(toolchain, shared, model, data, preprocess):
    toolchain("quantizer")
    frames = {"data": shared / "inputs" / data, "preprocess": preprocess}
    built = xcheck.build(shared / "models" / model / "float.tflite", "quantize", check=True, **frames)
    assert built.verdict == "pass"
    assert xcheck.discover(built.model).models[0].quantization.weights["int32"] > 0


def test_tflite_can_keep_float_inputs_and_outputs(toolchain, models, drawings):
    toolchain("quantizer")
    stages = {"quantize": {"float_io": True, "exclude": "SOFTMAX"}}
    built = xcheck.build(models["float.tflite"], stages, data=drawings, preprocess="unit", check=True)
    (found,) = xcheck.discover(built.model).models
    assert (built.verdict, found.inputs[0].dtype, found.outputs[0].dtype) == ("pass", "float32", "float32")
    assert found.quantization.activations["int8"] > 0
