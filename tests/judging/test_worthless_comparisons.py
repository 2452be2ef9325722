"""A comparison that can tell nothing is inconclusive, and a rule looks at all that it is given."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import xcheck
from tests.tasks.oracle import softmax


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def verdict(*arguments, **options):
    result = xcheck.compare(*arguments, **options)
    return result.verdict, " ".join(result.reasons)


def labels_file(labels):
    np.save("labels.npy", labels)
    return "labels.npy"


def linear_model(path, weights, dropout=None):
    nodes = [
        helper.make_node("MatMul", ["d" if dropout else "x", "w"], ["z"]),
        helper.make_node("Softmax", ["z"], ["y"]),
    ]
    constants = {"w": np.float32(weights)}
    if dropout:
        nodes.insert(0, helper.make_node("Dropout", ["x", "ratio", "train"], ["d"]))
        constants |= {"ratio": np.float32(dropout), "train": np.array(True)}
    ports = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, size])] for name, size in zip("xy", weights.shape)
    ]
    graph = helper.make_graph(nodes, "g", *ports, [numpy_helper.from_array(v, k) for k, v in constants.items()])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), path)
    return path


@pytest.mark.parametrize(("right", "expected"), [(0.0, "inconclusive"), (0.3, "pass"), (0.9, "pass")])
def test_a_reference_at_chance_proves_nothing(store, rng, right, expected):
    scores = softmax(3 * rng.normal(size=(200, 10)))
    labels = np.where(rng.random(200) < right, scores.argmax(axis=1), rng.integers(10, size=200))
    found, why = verdict(store("a", scores, labels=labels_file(labels)), store("b", scores, like="a"))
    assert (found, "chance gives" in why) == (expected, expected != "pass")


def test_frames_of_one_class_are_not_taken_for_chance(store, rng):
    logits = rng.normal(size=(200, 10)) + 2 * np.eye(10)[3]
    store("a", softmax(logits), labels=labels_file(np.full(200, 3)))
    assert xcheck.compare("a", store("b", softmax(logits), like="a")).passed


@pytest.mark.parametrize("preprocess", ["raw", "unit,std=100"])
def test_a_reference_whose_input_is_spoiled_proves_nothing(models, drawings, preprocess):
    xcheck.run(models["int8.tflite"], drawings, preprocess=preprocess, limit=12, name="a")
    found, why = verdict("a", xcheck.run(models["int8.tflite"], like="a"))
    assert (found, "Its model's input" in why) == ("inconclusive", True)


@pytest.mark.parametrize("seen_by", ["calibrate", "repeat"])
def test_a_random_reference_excuses_nothing(rng, seen_by):
    weights = rng.normal(size=(32, 10))
    np.save("x.npy", np.float32(rng.normal(size=(100, 32))))
    xcheck.run(linear_model("a.onnx", weights, 0.05), "x.npy", name="a", repeat=2 if seen_by == "repeat" else 1)
    port, accepted = (xcheck.run(linear_model("b.onnx", weights), like="a") for _ in range(2))
    if seen_by == "calibrate":
        xcheck.calibrate("a")
    found, why = verdict("a", port, baseline=accepted)
    assert (found, "unlike itself" in why) == ("inconclusive", True)


def test_a_baseline_must_be_another_run_that_follows_the_reference(store, rng):
    logits = 3 * rng.normal(size=(100, 10))
    store("a", softmax(logits))
    port = store("b", softmax(logits + rng.normal(size=logits.shape)), like="a")
    ruined = store("ruined", softmax(3 * rng.normal(size=logits.shape)), like="a")
    for baseline, reason in ((port, "its own baseline"), (ruined, "answers to different frames")):
        found, why = verdict("a", port, baseline=baseline)
        assert (found, reason in why) == ("inconclusive", True)


@pytest.mark.parametrize("pinned", ["unit,crop=0.9", "unit,channels=bgr"])
def test_a_baseline_that_was_fed_otherwise_is_stale(models, drawings, pinned):
    xcheck.run(models["float.tflite"], drawings, preprocess="unit", name="a")
    baseline, port = (xcheck.run(models["int8.tflite"], like="a", preprocess=pinned) for _ in range(2))
    found, why = verdict("a", port, baseline=baseline)
    assert (found, "is stale" in why) == ("inconclusive", True)


def test_a_baseline_of_an_earlier_reference_is_stale(rng):
    weights = rng.normal(size=(32, 10))
    np.save("x.npy", np.float32(rng.normal(size=(100, 32))))

    def run(name, values, **options):
        return xcheck.run(linear_model(f"{name}.onnx", values), "x.npy", name=name, **options)

    run("old", weights)
    rounded = np.round(weights * 50) / 50
    run("accepted", rounded, like="old")
    run("retrained", weights + 0.1 * rng.normal(size=weights.shape))
    run("converted", weights * (1 + 1e-7) + 1e-7)
    found, why = verdict("retrained", run("port", rounded, like="retrained"), baseline="accepted")
    assert (found, "recorded against old" in why) == ("inconclusive", True)
    assert xcheck.compare("converted", "port", baseline="accepted").passed


def test_a_port_that_scores_below_its_baseline_fails_at_the_same_distance(store, rng):
    labels = rng.integers(10, size=600)
    truth, noise = np.eye(10)[labels], rng.normal(size=(600, 10))
    logits = noise + 1.5 * truth
    store("a", softmax(logits), labels=labels_file(labels))
    accepted, port = (store(name, softmax(logits + 0.4 * truth * sign), like="a") for name, sign in zip("gb", (1, -1)))
    result = xcheck.compare("a", port, baseline=accepted)
    assert {gate.name: gate.status for gate in result.gates}.items() >= {("typical", "pass"), ("accuracy", "fail")}
    assert result.noise.baseline.accuracy.top1 == np.mean((logits + 0.4 * truth).argmax(axis=1) == labels)


@pytest.mark.parametrize("other", [{"baseline": "g"}, {"policy": {"gates": {"max_changed_share": 0.5}}}])
def test_an_explicit_delta_decides(store, rng, other):
    logits = 3 * rng.normal(size=(300, 10))
    a, *_ = (
        store(name, softmax(logits + size * rng.normal(size=(300, 10)))) for name, size in zip("abg", (0, 0.3, 0.3))
    )
    verdicts = [xcheck.compare(a, "b", delta=delta, **other).verdict for delta in (None, 0.001, 0.9)]
    assert verdicts == ["pass", "fail", "pass"]


def test_a_tolerance_that_is_wider_than_the_signal_proves_nothing(store, rng):
    values = rng.normal(size=(40, 3, 3))
    found, why = verdict(store("a", values), store("b", values[::-1]), atol=100)
    assert (found, "wider than the signal" in why) == ("inconclusive", True)


@pytest.mark.parametrize("dtype", ["int32", "int64", "float32"])
def test_ids_are_exact(store, rng, dtype):
    ids = rng.integers(2000, 32000, (40, 20)).astype(dtype)
    pair = store("a", ids, task="tensor"), store("b", ids + 1, task="tensor")
    assert xcheck.compare(*pair).frames["flagged"] == 40
    assert xcheck.compare(*pair, atol=1).passed


def test_large_values_and_equal_infinities_pass(store, rng):
    x, w = np.float32(rng.normal(0, 30, (60, 256))), np.float32(rng.normal(size=(256, 256)))
    a, b = x @ w, np.float32(np.float64(x) @ w)
    a[:, 0] = b[:, 0] = -np.inf
    assert xcheck.compare(store("a", a, task="tensor"), store("b", b, like="a")).passed
    b[5, 0] = np.inf
    assert xcheck.compare("a", store("c", b, like="a")).frames["nonfinite"] == 1


def test_a_masks_constant_loosens_no_tolerance(store, rng):
    values = np.where(rng.random((40, 8, 8)) < 0.9, -1e9, rng.normal(size=(40, 8, 8)))
    assert xcheck.compare(store("a", values), store("b", values + 0.01)).verdict == "fail"


def test_logits_that_only_softmax_makes_equal_need_a_word(store, rng):
    logits = rng.normal(-6, 1, (60, 14))
    a, shifted = store("a", logits, scores="logits"), store("b", logits + 12, scores="logits")
    assert xcheck.compare(a, shifted).verdict == "inconclusive"
    assert xcheck.compare(a, shifted, task="classification").passed
    assert xcheck.compare(a, store("c", np.log(softmax(logits)), scores="logits")).passed


def test_the_larger_noise_of_active_logits_switches_no_label(store, rng):
    logits, noise = rng.normal(-15, 1, (60, 100)), rng.normal(0, 0.1, (60, 100))
    logits[:, 0], logits[:, 1:6], noise[:, :6] = 30, rng.normal(0, 1, (60, 5)), rng.normal(0, 2, (60, 6))
    a = store("a", logits, scores="logits")
    assert xcheck.compare(a, store("noisy", logits + noise, scores="logits")).passed
    only_first = np.where(logits == 30, 30, logits - 20)
    assert xcheck.compare(a, store("only-first", only_first, scores="logits")).verdict == "inconclusive"


@pytest.mark.slow
def test_a_real_detector_that_loses_or_gains_boxes_fails_its_baseline(shared, cli):
    folder, images = shared / "models/yolov5n", shared / "inputs/coco/images"
    xcheck.run(folder / "float.onnx", images, preprocess="unit,fit=letterbox,pad=114", postprocess="yolo", name="a")
    xcheck.run(folder / "int8.onnx", like="a", name="good")

    def failed(port):
        return [gate.name for gate in xcheck.compare("a", port, baseline="good").gates if gate.status != "pass"]

    assert failed(xcheck.run(folder / "int8.onnx", like="a", options={"optimization": "none"})) == []
    for setting, gate in (("conf=0.4", "missed"), ("max-det=5", "missed"), ("iou=0.7", "extra")):
        assert gate in failed(xcheck.run(folder / "float.onnx", like="a", postprocess=f"yolo,{setting}"))
    with xcheck.record("no cars", task="detection") as recorder:
        for frame in cli("export", "a", "--format", "json").json["frames"]:
            ((name, rows),) = frame["outputs"].items()
            rows = np.float32(rows).reshape(-1, 6)
            recorder.log(frame["frame"], {name: rows[rows[:, 5] != 2]})
    assert "lost_classes" in failed("no cars")
