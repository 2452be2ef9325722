"""Real ports, by their makers or by vendors' toolchains, with known answers."""

import onnx
import pytest

import xcheck
from scripts.faults import conversion
from scripts.faults.subjects import SUBJECTS
from scripts.faults.trials import Bench

pytestmark = pytest.mark.slow
REFERENCES = {
    "resnet8": ("resnet8/float.tflite", {"preprocess": "raw"}),
    "mobilenet": ("mobilenet-v1/float.tflite", {"preprocess": "inception,crop=0.875", "class_offset": 1}),
}


@pytest.fixture(scope="module")
def verified(shared, tmp_path_factory):
    """Verifies a dump from its outputs alone. The ports of a model share its simulations."""
    repo = tmp_path_factory.mktemp("vendors") / "xcheck.db"

    def verify(name, precision):
        family = name.partition("-")[0]
        model, options = REFERENCES[family]
        files = shared / "models" / model, shared / "results/ports" / f"{name}.npy"
        data = shared / "results/ports" / f"{family}.txt"
        return xcheck.verify(*files, data=data, precision=precision, common=True, repo=repo, **options)

    return verify


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        *(("resnet8-rknn-int8", "int8"), ("resnet8-mnn-8bit-weights", "int8"), ("mobilenet-rknn-int8", "int8")),
        *(("resnet8-rknn-fp16", None), ("resnet8-ncnn-fp16", None), ("mobilenet-mnn-8bit-weights", "int8")),
    ],
)
def test_a_sound_port_passes(verified, name, precision):
    assert verified(name, precision).verdict == "pass"


def test_the_defective_ports_fail(verified):
    pool = verified("resnet8-mnn-int8", "int8")
    assert (pool.verdict, pool.explanation.cause) == ("fail", "rounding-mode")
    assert verified("mobilenet-rknn-per-tensor", "int8").verdict == "fail"


@pytest.mark.parametrize(("name", "points"), [("mobilenet-mnn-int8", 9), ("mobilenet-qnn-int8", 12.5)])
def test_a_costly_port_is_reported_with_its_cost(verified, name, points):
    result = verified(name, "int8")
    assert result.accuracy["a"].top1 - result.accuracy["b"].top1 == pytest.approx(points / 100)
    assert not result.passed
    assert {gate.name: gate.status for gate in result.gates}["fault"] == "pass"


def test_googles_mobilenet_pair_passes(shared):
    models, images = shared / "models/mobilenet-v1", shared / "inputs/imagenet/images"
    assert xcheck.verify(
        models / "float.tflite", models / "uint8.tflite", data=images, preprocess="inception,crop=0.875"
    )


def test_a_sound_yolo_has_no_defect_and_one_with_a_shared_scale_fails(shared):
    models, coco = shared / "models/yolov5n", shared / "inputs/coco"
    options = {"preprocess": "unit,fit=letterbox,pad=114", "postprocess": "yolo", "labels": coco / "instances.json"}
    xcheck.run(models / "float.onnx", coco / "images", name="float", **options)
    precise = {"session.x64quantprecision": 1}
    sound = xcheck.verify("float", models / "int8.onnx", options=precise)
    assert {gate.name for gate in sound.gates if gate.status == "fail"} <= {"cost"}
    broken = xcheck.verify("float", models / "shared-scale.onnx", options=precise)
    assert broken.verdict == "fail"
    assert broken.explanation.cause in ("coarse-quantization", "clipping")


def test_errors_that_are_constant_over_alike_frames_are_no_bias(shared, tmp_path):
    bench = Bench(next(subject for subject in SUBJECTS if subject.name == "anomaly"), tmp_path, 0)
    model = conversion.to_onnx(bench.subject.model("float.tflite"))
    onnx.save(model, "float.onnx")
    onnx.save(conversion.quantized(model, bench.subject.values()), "int8.onnx")
    assert xcheck.verify(bench.run("float.onnx"), "int8.onnx", repo=bench.repo).verdict != "fail"
