"""YOLO's pose and mask heads."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import xcheck
from tests.tasks.frames import ELBOWS_SWAPPED, figures, store_frames
from xcheck.records.errors import InputError
from xcheck.tasks.detection.yolo import YoloDecoder

# Center, size and score. The second is suppressed by the first, and the best comes last.
CANDIDATES = np.float32([[40, 40, 40, 48, 0.8], [41, 40, 40, 48, 0.7], [120, 100, 48, 80, 0.9]])
KEPT = [2, 0]
FINAL = np.float32([[96, 60, 144, 140, 0.9, 0], [20, 16, 60, 64, 0.8, 0]])


def head_with(extras):
    """Columns of a v8 head with one class, for an input of 160 pixels."""
    boxes = np.tile(np.float32([80, 80, 9, 9, 0]), (len(extras), 1))
    boxes[:3] = CANDIDATES
    return np.float32(np.hstack([boxes, extras.reshape(len(extras), -1)]).T)


def joints(seed=0, count=17, values=3):
    return np.float32(np.random.default_rng(seed).uniform((10, 10, 0.4), (150, 150, 1), (525, count, 3))[..., :values])


def mask_head(seed=0):
    rng = np.random.default_rng(seed)
    coefficients = rng.normal(size=(525, 32))
    return {"output0": head_with(coefficients)[None], "output1": np.float32(rng.normal(size=(1, 32, 40, 40)))}


@pytest.mark.parametrize(
    ("spec", "shape"),
    [
        ("yolo", (17, 3)),
        ("yolo,classes=1", (17, 3)),
        ("yolo,keypoints=21", (21, 3)),
        ("yolo,keypoints=4,keypoint-values=2", (4, 2)),
    ],
)
def test_a_pose_head_gives_the_joints_of_the_kept_boxes(spec, shape):
    found = YoloDecoder(spec)({"head": head_with(joints(0, *shape))})
    np.testing.assert_array_equal(found["detections"], FINAL)
    np.testing.assert_array_equal(found["keypoints"], joints(0, *shape)[KEPT])


def test_an_end_to_end_pose_head_is_only_thresholded():
    rows = np.zeros((300, 57), np.float32)
    rows[:2] = np.hstack([FINAL, joints()[:2].reshape(2, -1)])
    np.testing.assert_array_equal(YoloDecoder("yolo")({"head": rows})["keypoints"], joints()[:2])


def test_a_detector_as_wide_as_a_pose_head_stays_a_detector():
    assert list(YoloDecoder("yolo")({"head": head_with(np.zeros((525, 51)))})) == ["detections"]


def test_other_joints_are_refused_with_the_key_that_reads_them():
    with pytest.raises(InputError, match="add keypoints=21"):
        YoloDecoder("yolo")({"head": head_with(joints(count=21))})
    with pytest.raises(InputError, match="add keypoints=17"):
        YoloDecoder("yolo,keypoints=16,classes=1")({"head": head_with(joints())})


@pytest.mark.parametrize("form", ["onnx", "tflite", "end-to-end"])
def test_a_mask_is_a_sum_of_prototypes_within_its_box(form):
    outputs = mask_head()
    coefficients, prototypes = outputs["output0"][0, 5:, KEPT], outputs["output1"][0]
    expected = np.zeros((2, 40, 40), np.uint8)
    for mask, weights, (x1, y1, x2, y2) in zip(expected, coefficients, FINAL[:, :4].astype(int) // 4):
        mask[y1:y2, x1:x2] = (sum(w * p for w, p in zip(weights, prototypes)) > 0)[y1:y2, x1:x2]
    if form == "tflite":  # boxes in shares, and channels last
        outputs["output0"][0, :2] -= 0.5
        outputs["output0"][0, :4] /= 160
        outputs["output1"] = outputs["output1"].transpose(0, 2, 3, 1)
    if form == "end-to-end":
        outputs["output0"] = np.pad(np.hstack([FINAL, coefficients]), ((0, 298), (0, 0)))
    np.testing.assert_array_equal(YoloDecoder("yolo")(outputs)["masks"], expected)


def pose_heads(noise=0.0, order=slice(None), seed=0):
    rng = np.random.default_rng(seed)
    heads = np.stack(
        [head_with((joints(n) + rng.normal(0, noise, (525, 17, 3)) * [1, 1, 0])[:, order]) for n in range(36)]
    )
    heads[0, 4] = 0  # nobody
    return heads


@pytest.mark.parametrize("task", [None, "keypoints"])
def test_swapped_elbows_in_a_pose_head_fail(store, task):
    store("a", pose_heads(), postprocess="yolo", task=task)
    assert xcheck.compare("a", store("permuted", pose_heads()[..., ::-1], like="a")).passed
    store("good", pose_heads(2), like="a")
    assert xcheck.compare("a", store("other", pose_heads(2, seed=1), like="a"), baseline="good").passed
    assert xcheck.compare("a", store("noisy", pose_heads(6), like="a"), baseline="good").verdict == "fail"
    result = xcheck.compare("a", store("swapped", pose_heads(order=ELBOWS_SWAPPED), like="a"))
    assert (result.frames["joint"], figures(result)["recall"]) == (35, 1)
    assert any("its 7 where a has 8" in reason for reason in result.reasons)
    assert "in the box at" in result.flagged[0].lines[0]


def test_a_port_may_give_final_joints_and_must_give_some(store):
    store("a", pose_heads()[1:5], postprocess="yolo")
    frames = [{"boxes": FINAL[::-1], "points": joints(n)[KEPT[::-1]]} for n in range(1, 5)]
    assert xcheck.compare("a", store_frames("final", frames, like="a")).passed
    store_frames("boxes", [FINAL] * 4, like="a")
    assert "gives no keypoints" in xcheck.compare("a", "boxes").reasons[0]
    assert xcheck.compare("a", "boxes", outputs="detections").verdict != "fail"
    store_frames("short", [frame | {"points": frame["points"][:1]} for frame in frames], like="a")
    assert xcheck.compare("a", "short").frames["shape"] == 4


def test_wrong_prototypes_fail_though_the_boxes_agree(cli):
    frames = [mask_head(seed) for seed in range(4)]
    store_frames("a", frames, postprocess="yolo")
    assert xcheck.compare("a", store_frames("same", frames, like="a")).passed
    store_frames("b", [frame | {"output1": -frame["output1"]} for frame in frames], like="a")
    result = xcheck.compare("a", "b")
    assert (result.frames["mask"], figures(result)["mean_mask_iou"], figures(result)["recall"]) == (4, 0, 1)
    Path("policy.toml").write_text("[gates]\nmin_recall = 0.9\n")
    assert xcheck.compare("a", "b", policy="policy.toml").verdict == "fail"
    cli("compare", "a", "b", "--output", "report.html", status=1)
    frames[1]["output1"][0, 0, 0, 0] = np.nan
    assert xcheck.compare("a", store_frames("nan", frames, like="a")).frames["nonfinite"] == 1


def test_metadata_gives_the_joints_and_a_port_inherits_them(store):
    heads = np.stack([head_with(joints(seed, 4, 2)) for seed in range(3)])
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, *heads.shape[1:]]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "g", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    helper.set_model_props(model, {"stride": "32", "names": "{0: 'card'}", "task": "pose", "kpt_shape": "[4, 2]"})
    onnx.save(model, "pose.onnx")
    np.save("heads.npy", heads)
    xcheck.run("pose.onnx", "heads.npy", postprocess="yolo", name="a")
    result = xcheck.compare("a", store("b", heads, like="a"))
    assert (result.verdict, figures(result)["joints"]) == ("pass", 3 * 2 * 4)
