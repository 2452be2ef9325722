"""Published figures for real models, through the CLI."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import xcheck
from tests.tasks import oracle

IMAGENET = ("imagenet/images", "imagenet/val_map.txt", "--preprocess", "inception,crop=0.875", "--class-offset", 1)
CIFAR = ("cifar10/images", "cifar10/val_map.txt", "--preprocess", "raw")
KEYWORDS = ("kws/bin", "kws/y_labels.csv", "--preprocess", "dtype=int8,scale=0.5847029,zero-point=83")


@pytest.fixture
def run(cli, shared):
    def run(model, data, labels, *options):
        inputs = ("--data", shared / "inputs" / data, "--labels", shared / "inputs" / labels)
        return cli("run", shared / "models" / model, *inputs, *options, "--format", "json").json

    return run


@pytest.fixture(scope="module")
def cifar(shared):
    return [
        np.asarray(Image.open(path).convert("RGB"))
        for path in sorted((shared / "inputs/cifar10/images").rglob("*.jpg"))
    ]


def invoke_directly(model, images):
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(model))
    interpreter.allocate_tensors()
    [feed], [result] = interpreter.get_input_details(), interpreter.get_output_details()
    outputs = []
    for image in images:
        interpreter.set_tensor(feed["index"], (image.astype(int) + feed["quantization"][1]).astype(feed["dtype"])[None])
        interpreter.invoke()
        outputs.append(interpreter.get_tensor(result["index"])[0])
    scale, zero_point = result["quantization"]
    return (np.array(outputs, float) - zero_point) * (scale or 1)


@pytest.mark.parametrize(
    ("model", "data", "top1", "top5"),
    [("mobilenet-v1/float.tflite", IMAGENET, 57.0, 79.7), ("kws/float.tflite", KEYWORDS, 90.0, 99.2)],
)
def test_accuracy(run, model, data, top1, top5):
    accuracy = run(model, *data)["accuracy"]
    assert (round(accuracy["top1"] * 100, 1), round(accuracy["top5"] * 100, 1)) == (top1, top5)


def test_resnet_passes_as_onnx_and_fails_as_int8_with_the_independent_counts(run, cli, shared, cifar):
    models = shared / "models/resnet8"
    assert run("resnet8/float.tflite", *CIFAR, "--name", "float")["accuracy"] == {"top1": 0.751, "top5": 0.986}
    cli("run", models / "float.onnx", "--like", "float", "--name", "onnx")
    cli("run", models / "int8.tflite", "--like", "float", "--name", "int8")
    assert cli("compare", "float", "onnx", "--delta", 0.01).out.startswith("PASS")
    expected = oracle.flagged(*(invoke_directly(models / name, cifar) for name in ("float.tflite", "int8.tflite")))
    counts = Counter(kind for kinds in expected.values() for kind in kinds) + Counter(flagged=len(expected))
    result = cli("compare", "float", "int8", "--format", "json", status=1).json
    assert {kind: result["frames"][kind] for kind in counts} == counts
    assert len(result["flagged"]) == 20


def test_onnx_test_data_gives_the_published_outputs(shared, store):
    import onnx

    folder = shared / "models/mnist"
    reference = xcheck.run(folder / "model.onnx", folder)
    published = [onnx.numpy_helper.to_array(onnx.load_tensor(path)) for path in sorted(folder.glob("*/output_0.pb"))]
    assert xcheck.compare(reference, store("published", np.concatenate(published), like=reference), atol=2e-3, rtol=0)


@pytest.mark.slow
def test_yardsticks_pass_healthy_int8_ports_and_fail_broken_ones(shared, store, cifar):
    models, data = shared / "models/resnet8", shared / "inputs/cifar10/images"
    xcheck.run(models / "float.tflite", data, preprocess="raw", name="float")
    for kernels in ("reference", "builtin", "xnnpack"):
        xcheck.run(models / "int8.tflite", like="float", options={"kernels": kernels}, name=kernels)
    xcheck.run(models / "int8.tflite", like="float", preprocess="raw,channels=bgr", name="bgr")
    store(
        "shift", invoke_directly(models / "int8.tflite", [np.roll(image, 1, axis=1) for image in cifar]), like="float"
    )
    xcheck.calibrate("reference")
    for port, verdict in {"builtin": "pass", "xnnpack": "pass", "bgr": "fail", "shift": "fail"}.items():
        assert xcheck.compare("reference", port).verdict == "fail"
        assert xcheck.compare("reference", port, calibrated=True).verdict == verdict
        assert xcheck.compare("float", port, baseline="reference").verdict == verdict


@pytest.mark.toolchain
def test_runtimes_that_the_envelope_never_saw(shared, toolchain):
    pytest.importorskip("openvino", reason="needs the openvino extra")
    toolchain("armnn", program="/usr/bin/python3")
    model, frames = (
        shared / "models/resnet8/int8.tflite",
        sorted((shared / "inputs/cifar10/images").rglob("*.jpg"))[::8],
    )
    Path("frames.txt").write_text("\n".join(map(str, frames)))
    xcheck.run(model, "frames.txt", preprocess="raw", options={"kernels": "reference"}, name="reference")
    xcheck.calibrate("reference")
    xcheck.run(model, like="reference", runtime="armnn", python="/usr/bin/python3", name="armnn")
    xcheck.run(model, like="reference", runtime="openvino", name="default")
    xcheck.run(model, like="reference", runtime="openvino", options={"LP_TRANSFORMS_MODE": "NO"}, name="precise")
    assert xcheck.compare("reference", "armnn", calibrated=True).passed
    assert xcheck.compare("reference", "precise", calibrated=True).passed
    saturates = xcheck.compare("precise", "default").statistics.changed_rate > 0.15  # only on CPUs without VNNI
    assert xcheck.compare("reference", "default", calibrated=True).verdict == ("fail" if saturates else "pass")
