import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

import xcheck
from tests.checks.frames import figures
from xcheck.checks.detection.yolo import Decoder
from xcheck.records.errors import InputError


def head(seed, count=210, classes=3):
    """Rows of a v8 head, crowded enough for suppression to matter."""
    rng = np.random.default_rng(seed)
    places = [rng.uniform(20, 80, (count, 2)), rng.uniform(20, 40, (count, 2))]
    return np.hstack([*places, rng.random((count, classes)) ** 4]).astype(np.float32)


def suppressed_by_onnxruntime(rows, conf, iou):
    node = helper.make_node(
        "NonMaxSuppression", ["boxes", "scores", "most", "iou", "conf"], ["kept"], center_point_box=1
    )
    scores = np.where(rows[:, 4:] == rows[:, 4:].max(axis=1, keepdims=True), rows[:, 4:], 0)
    feeds = {"boxes": rows[None, :, :4], "scores": scores.T[None], "most": np.int64([300])}
    feeds |= {"iou": np.float32([iou]), "conf": np.float32([conf])}
    inputs = [
        helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape) for k, v in feeds.items()
    ]
    graph = helper.make_graph([node], "nms", inputs, [helper.make_tensor_value_info("kept", TensorProto.INT64, None)])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    (kept,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    found = [
        [x - w / 2, y - h / 2, x + w / 2, y + h / 2, scores[i, c], c]
        for _, c, i in kept
        for x, y, w, h in [rows[i, :4]]
    ]
    return np.array(sorted(found, key=lambda row: -row[4]))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("spec", "conf", "iou"), [("yolo", 0.25, 0.45), ("yolo,conf=0.6,iou=0.2", 0.6, 0.2)])
def test_v8_equals_onnxruntimes_suppression(transposed, spec, conf, iou):
    rows = head(0)
    found = Decoder(spec)({"head": rows.T[None] if transposed else rows})["detections"]
    np.testing.assert_allclose(found, suppressed_by_onnxruntime(rows, conf, iou), atol=1e-4)
    assert 5 < len(found) < np.count_nonzero(rows[:, 4:].max(axis=1) > conf)


@pytest.mark.parametrize(("spec", "transposed"), [("yolo", False), ("yolo,version=v5", True)])
def test_v5_multiplies_by_objectness(spec, transposed):
    rows = head(1, count=252)
    objectness = np.random.default_rng(2).random((252, 1), np.float32)
    v5 = np.hstack([rows[:, :4], objectness, rows[:, 4:]])
    rows[:, 4:] *= objectness
    found = Decoder(spec)({"head": v5.T if transposed else v5})["detections"]
    np.testing.assert_allclose(found, suppressed_by_onnxruntime(rows, 0.25, 0.45), atol=1e-4)


def test_agnostic_and_max_det():
    rows = np.float32([[50, 50, 20, 20, 0.9, 0], [51, 50, 20, 20, 0, 0.8], [9, 9, 4, 4, 0.7, 0]])
    for keys, scores in (("", [0.9, 0.8, 0.7]), ("agnostic=true", [0.9, 0.7]), ("max_det=1", [0.9])):
        found = Decoder(f"yolo,version=8,layout=rows,{keys}")({"head": rows})["detections"]
        assert found[:, 4].tolist() == pytest.approx(scores)


def test_the_recorded_text_reads_back_as_itself():
    spec = Decoder("YOLO, iou=.5, confidence=0.30, agnostic=yes").spec
    assert spec == Decoder(spec).spec == "yolo,conf=0.3,iou=0.5,max-det=300,agnostic=True"


@pytest.mark.parametrize("keys", ["conf", "conf=2", "conf=nan", "iuo=0.5", "version=3", "max-det=0", "=", "output=x"])
def test_bad_settings_are_refused(keys):
    with pytest.raises(InputError, match="yolo"):
        Decoder(f"yolo,{keys}")({"head": head(0)})


@pytest.mark.parametrize("shape", [(), (7,), (9, 9), (100, 4), (3, 8, 8, 85), (0, 0)])
def test_other_shapes_are_refused(shape):
    with pytest.raises(InputError, match="head"):
        Decoder("yolo")({"head": np.zeros(shape)})


def test_heads_are_compared_as_boxes(store):
    heads = np.stack([head(seed).T for seed in range(5)])
    heads[0, 4:], heads[1, 4:, 1:], heads[1, 4, 0] = 0, 0, 0.9  # no box, and one box
    broken, zeroed = heads.copy(), heads.copy()
    broken[3, 5, 7], zeroed[:, 4:] = np.nan, 0
    store("a", heads, postprocess="yolo", task="detection")
    for name, values in (("permuted", heads[..., ::-1]), ("broken", broken), ("zeroed", zeroed)):
        store(name, values, like="a")
    assert xcheck.compare("a", "permuted").passed
    assert xcheck.compare("a", "broken").frames["nonfinite"] == 1
    assert figures(xcheck.compare("a", "zeroed"))["recall"] == 0


@pytest.mark.parametrize(("shift", "verdict"), [(38, "pass"), (60, "fail")])
def test_a_box_on_the_edge_of_suppression_only_crosses(store, shift, verdict):
    """Shifts of 37.8 and 38 give overlaps of 0.451 and 0.449."""
    for name, x in (("a", 37.8), ("b", shift)):
        rows = np.float32([[[100, 100, 100, 100, 0.9], [100 + x, 100, 100, 100, 0.8]]])
        store(name, rows, postprocess="yolo,layout=rows", task="detection")
    result = xcheck.compare("a", "b")
    assert (result.verdict, result.frames["crossed"]) == (verdict, verdict == "pass")


def test_a_run_decodes_and_sets_the_task_and_the_threshold(cli):
    heads = np.stack([head(seed).T for seed in range(3)])
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, *heads.shape[1:]]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "g", [x], [y])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), "model.onnx")
    np.save("heads.npy", heads)
    recorded = cli("run", "model.onnx", "--data", "heads.npy", "--postprocess", "yolo,conf=0.6", "--name", "a")
    assert recorded.err.count("read as YOLOv8") == 1
    cli("run", "model.onnx", "--like", "a", "--name", "b")
    cli("calibrate", "a")
    result = cli("compare", "a", "b", "--format", "json").json
    assert (result["task"], result["tolerances"]["min_score"]) == ("detection", 0.6)
    expected = sum(len(suppressed_by_onnxruntime(frame.T, 0.6, 0.45)) for frame in heads)
    assert result["outputs"]["detections"]["port_boxes"] == expected
