import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

import xcheck
from tests.tasks.frames import figures, store_frames
from xcheck.records.errors import InputError
from xcheck.tasks.detection.yolo import YoloDecoder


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
    found = YoloDecoder(spec)({"head": rows.T[None] if transposed else rows})["detections"]
    np.testing.assert_allclose(found, suppressed_by_onnxruntime(rows, conf, iou), atol=1e-4)
    assert 5 < len(found) < np.count_nonzero(rows[:, 4:].max(axis=1) > conf)


@pytest.mark.parametrize(("spec", "transposed"), [("yolo", False), ("yolo,version=5", True)])
def test_v5_multiplies_by_objectness(spec, transposed):
    rows = head(1, count=252)
    objectness = np.random.default_rng(2).random((252, 1), np.float32)
    v5 = np.hstack([rows[:, :4], objectness, rows[:, 4:]])
    rows[:, 4:] *= objectness
    found = YoloDecoder(spec)({"head": v5.T if transposed else v5})["detections"]
    np.testing.assert_allclose(found, suppressed_by_onnxruntime(rows, 0.25, 0.45), atol=1e-4)


def test_agnostic_and_max_det():
    rows = np.float32([[50, 50, 20, 20, 0.9, 0], [51, 50, 20, 20, 0, 0.8], [9, 9, 4, 4, 0.7, 0]])
    for keys, scores in (("", [0.9, 0.8, 0.7]), ("agnostic=true", [0.9, 0.7]), ("max_det=1", [0.9])):
        found = YoloDecoder(f"yolo,version=8,layout=rows,{keys}")({"head": rows})["detections"]
        assert found[:, 4].tolist() == pytest.approx(scores)


def test_the_recorded_text_reads_back_as_itself():
    spec = YoloDecoder("YOLO, iou=.5, conf=0.30, agnostic=yes").spec
    assert spec == YoloDecoder(spec).spec == "yolo,conf=0.3,iou=0.5,max-det=300,agnostic=True"


@pytest.mark.parametrize("keys", ["conf", "conf=2", "conf=nan", "iuo=0.5", "version=3", "max-det=0", "=", "output=x"])
def test_bad_settings_are_refused(keys):
    with pytest.raises(InputError, match="yolo"):
        YoloDecoder(f"yolo,{keys}")({"head": head(0)})


@pytest.mark.parametrize("shape", [(), (7,), (9, 9), (100, 4), (3, 8, 8, 85), (0, 0)])
def test_other_shapes_are_refused(shape):
    with pytest.raises(InputError, match="head"):
        YoloDecoder("yolo")({"head": np.zeros(shape)})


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


FINAL = np.float32([[10, 10, 200, 300, 0.92, 0], [12, 10, 200, 300, 0.88, 0], [50, 400, 150, 500, 0.8, 7]])


def wide_head(classes, extras, count=2100):
    rng = np.random.default_rng(0)
    scores = np.zeros((classes, count))
    scores[-1, :3] = 0.9
    return np.vstack([rng.uniform(0, 320, (2, count)), np.full((2, count), 30), scores, *extras(rng, count)])


OTHER_HEADS = {
    "pose": (1, lambda rng, count: [rng.uniform(0, 320, (63, count))]),
    "pose ": (2, lambda rng, count: [rng.random((63, count))]),  # normalized, as in a TFLite export
    "mask": (80, lambda rng, count: [rng.normal(size=(32, count))]),
    "oriented": (15, lambda rng, count: [rng.uniform(0, 0.78, count)]),
}


@pytest.mark.parametrize("count", [3, 21, 300, 2000])
def test_an_end_to_end_head_is_only_thresholded(count):
    rows = np.vstack([FINAL[::-1], np.tile(np.float32([5, 5, 9, 9, 0.01, 3]), (count - 3, 1))])
    assert np.array_equal(YoloDecoder("yolo")({"head": rows[None]})["detections"], FINAL)
    assert np.array_equal(YoloDecoder("yolo,conf=0.9", classes=80)({"head": rows})["detections"], FINAL[:1])


@pytest.mark.parametrize("is_counted", [False, True])
@pytest.mark.parametrize("name", OTHER_HEADS)
def test_heads_that_nothing_describes_are_refused_by_name(name, is_counted):
    classes, extras = OTHER_HEADS[name]
    with pytest.raises(InputError, match=f"{name.strip()} head"):
        YoloDecoder("yolo", classes if is_counted else None)({"head": wide_head(classes, extras)})


@pytest.mark.parametrize(("extras", "name"), [(1, "oriented"), (32, "mask"), (63, "pose")])
def test_other_end_to_end_heads_are_refused_by_name(extras, name):
    with pytest.raises(InputError, match=f"end-to-end.*{name} head"):
        YoloDecoder("yolo")({"head": np.hstack([np.tile(FINAL, (100, 1)), np.full((300, extras), 0.1)])})


def test_the_key_that_a_refusal_names_settles_it():
    dense = wide_head(1, lambda rng, count: [np.full(count, 0.2)])
    with pytest.raises(InputError, match="classes=2"):
        YoloDecoder("yolo")({"head": dense})
    assert len(YoloDecoder("yolo,classes=2")({"head": dense})["detections"]) == 3
    fractions = np.tile(FINAL + np.float32([0, 0, 0, 0, 0, 0.2]), (100, 1))
    with pytest.raises(InputError, match="head=end-to-end"):
        YoloDecoder("yolo")({"head": fractions})
    assert len(YoloDecoder("yolo,head=end-to-end")({"head": fractions})["detections"]) == 300


def test_metadata_names_the_head(models, drawings):
    model = onnx.load(models["float.onnx"])
    helper.set_model_props(model, {"stride": "32", "names": "{0: 'person'}", "task": "obb"})
    onnx.save(model, "obb.onnx")
    with pytest.raises(InputError, match="oriented head"):
        xcheck.run("obb.onnx", drawings, postprocess="yolo")


def test_final_boxes_are_not_decoded_again(store):
    heads = np.stack([head(seed).T for seed in range(3)])
    store("a", heads, postprocess="yolo")
    found = [suppressed_by_onnxruntime(frame.T, 0.25, 0.45) for frame in heads]
    parts = [{"boxes": rows[:, :4], "scores": rows[:, 4], "labels": rows[:, 5]} for rows in found]
    for name, frames in (("rows", found), ("parts", parts)):
        assert store_frames(name, frames, like="a").provenance.postprocess is None
        assert xcheck.compare("a", name).passed


@pytest.mark.parametrize("name", ["detection_boxes", "det_boxes"])
def test_box_order_is_hinted_declared_and_inherited_by_the_same_outputs(store, name):
    store("a", FINAL[None], task="detection")
    frames = [{"num": np.int32([3]), name: FINAL[:, :4], "scores": FINAL[:, 4], "classes": FINAL[:, 5]}]
    store_frames("plain", frames, like="a")
    result = xcheck.compare("a", "plain")
    assert result.passed == (name == "det_boxes")
    assert any("record plain with --box-order xyxy" in note for note in result.notes) != result.passed
    store_frames("declared", frames, like="a", box_order="xyxy")
    store_frames("heir", frames, like="declared")
    assert xcheck.compare("a", "heir").passed
    store("turned", FINAL[None][..., [1, 0, 3, 2, 4, 5]], like="a", box_order="yxyx")
    assert xcheck.compare("a", "turned").passed
    assert store_frames("other", frames, like="turned").box_order is None
