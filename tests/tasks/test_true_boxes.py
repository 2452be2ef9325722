"""mAP against COCO JSON and YOLO text. Expected figures are those of pycocotools' own evaluation."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import xcheck
from tests.tasks.frames import store_frames
from xcheck.records.errors import InputError

SIZE = (200, 100)
COCO_IDS = sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83})
LETTERBOX = "unit,fit=letterbox,pad=114"


def scenes(frames=40, classes=(0, 1, 2), crowds=0.0):
    """Per frame, rows of x, y, width, height, class and 1 for a crowd. Some frames are empty."""
    rng = np.random.default_rng(0)
    return [
        np.column_stack(
            [
                rng.uniform(5, (130, 45), (n, 2)),
                rng.uniform(15, 45, (n, 2)),
                rng.choice(classes, n),
                rng.random(n) < crowds,
            ]
        )
        for n in rng.integers(0, 5, frames)
    ]


def detected(truths, jitter=2.0, seed=1):
    """Rows as a detector gives them: near the true boxes, with tied scores, and a false one in each frame."""
    rng, frames = np.random.default_rng(seed), []
    for rows in truths:
        corners = np.hstack([rows[:, :2], rows[:, :2] + rows[:, 2:4]]) + rng.uniform(-jitter, jitter, (len(rows), 4))
        found = np.column_stack([corners, rng.uniform(0.3, 1, len(rows)).round(1), rows[:, 4]])
        frames.append(np.float32([*found, [150, 2, 190, 30, rng.uniform(0.3, 0.7), 0]]))
    return frames


def instances(truths, id_of=int, names=None):
    images = [
        {"id": n + 1, "file_name": f"{n:04}.png", "width": SIZE[0], "height": SIZE[1]} for n in range(len(truths))
    ]
    rows = [(n + 1, row) for n, frame in enumerate(truths) for row in frame.tolist()]
    annotations = [
        {
            "id": n,
            "image_id": image,
            "bbox": box,
            "area": box[2] * box[3],
            "category_id": id_of(int(c)),
            "iscrowd": int(crowd),
        }
        for n, (image, (*box, c, crowd)) in enumerate(rows, 1)
    ]
    categories = [
        {"id": id_of(c), "name": (names or {}).get(c, f"kind {c}")} for c in sorted({int(r[4]) for _, r in rows})
    ]
    return {"images": images, "annotations": annotations, "categories": categories}


def save_json(data, name="instances.json"):
    Path(name).write_text(json.dumps(data))
    return name


def save_yolo(truths):
    Path("yolo").mkdir()
    for n, rows in enumerate(truths):
        boxes = np.hstack([rows[:, :2] + rows[:, 2:4] / 2, rows[:, 2:4]]) / (SIZE * 2)
        lines = [" ".join(map(str, [int(c), *box])) + "\n" for c, box in zip(rows[:, 4], boxes.tolist())]
        if lines:
            Path(f"yolo/{n:04}.txt").write_text("".join(lines))
    return "yolo"


def by_pycocotools(data, frames):
    truth = COCO()
    truth.dataset = {"info": {}, **data}
    truth.createIndex()
    images = sorted(data["images"], key=lambda image: image["file_name"])
    results = [
        {"image_id": image["id"], "bbox": [x1, y1, x2 - x1, y2 - y1], "score": score, "category_id": int(c)}
        for image, rows in zip(images, frames)
        for x1, y1, x2, y2, score, c in rows.tolist()
    ]
    evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return pytest.approx({"map": evaluation.stats[0], "map50": evaluation.stats[1]}, abs=1e-6)


def test_map_equals_pycocotools_with_crowds_ties_and_empty_frames(cli):
    truths = scenes(crowds=0.2)
    store_frames("a", detected(truths), labels=save_json(instances(truths)))
    shown = cli("show", "a", "--format", "json").json
    assert shown["task"] == "detection"
    assert shown["metrics"] == by_pycocotools(instances(truths), detected(truths))
    assert f"mAP {shown['metrics']['map']:.1%}, AP50" in cli("show", "a").out
    assert "mAP" in cli("list").out


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (int, COCO_IDS.__getitem__),
        (lambda c: COCO_IDS[c] - 1, int),
        (COCO_IDS.__getitem__, int),
        (int, lambda c: c + 1),
    ],
)
def test_cocos_80_classes_meet_its_91_ids(ours, theirs):
    truths = scenes(classes=(0, 15, 56, 79))
    frames = [np.column_stack([rows[:, :5], [ours(int(c)) for c in rows[:, 5]]]) for rows in detected(truths)]
    found = store_frames("a", frames, labels=save_json(instances(truths, theirs)))
    assert found.metrics == by_pycocotools(instances(truths), detected(truths))
    assert found.truth.doubt is None


def test_classes_meet_by_their_names():
    truths = scenes()
    Path("classes.txt").write_text("cat\ndog\nsea_lion\n")
    data = instances(truths, {0: 30, 1: 7, 2: 12}.get, {0: "Cat", 1: "dog", 2: "sea lion"})
    found = store_frames("a", detected(truths), labels=save_json(data), classes="classes.txt")
    assert found.metrics == by_pycocotools(instances(truths), detected(truths))


def test_a_port_keeps_its_references_numbering():
    truths = scenes()
    store_frames("a", detected(truths), labels=save_json(instances(truths)))
    store_frames("b", [rows + np.eye(6)[5] for rows in detected(truths)], like="a", labels="instances.json")
    result = xcheck.compare("a", "b")
    assert result.scores["b"] == xcheck.show("b").metrics
    assert result.score_change.high < -0.5


def constant_detector(rows):
    """A model with an input of 64 x 64 that always finds these rows."""
    nodes = [
        helper.make_node("ReduceMin", ["image"], ["least"], keepdims=0),
        helper.make_node("Mul", ["least", "zero"], ["nothing"]),
        helper.make_node("Add", ["nothing", "rows"], ["boxes"]),
    ]
    constants = [numpy_helper.from_array(np.float32(value), name) for name, value in (("zero", 0), ("rows", [rows]))]
    image = helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 3, 64, 64])
    boxes = helper.make_tensor_value_info("boxes", TensorProto.FLOAT, [1, len(rows), 6])
    graph = helper.make_graph(nodes, "detector", [image], [boxes], constants)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), "detector.onnx")
    return "detector.onnx"


def save_images(count):
    Path("images").mkdir()
    for n in range(count):
        Image.new("RGB", SIZE, (n, 0, 0)).save(f"images/{n:04}.png")
    return "images"


@pytest.mark.parametrize(
    ("fit", "seen", "form"),
    [  # where the box from 75, 25 to 125, 75 lies in the input
        ("fit=stretch", [24, 16, 40, 48], "json"),
        ("fit=letterbox", [24, 24, 40, 40], "yolo"),
        ("fit=letterbox", [0.375, 0.375, 0.625, 0.625], "json"),
        ("fit=crop", [16, 16, 48, 48], "yolo"),
        ("crop=0.5", [0, 0, 64, 64], "json"),
        ("short-side=100", [7, 7, 57, 57], "json"),
    ],
)
def test_boxes_go_back_through_the_crop_or_the_letterbox(fit, seen, form):
    truths = [np.array([[75, 25, 50, 50, 0, 0]])] * 2
    labels = save_yolo(truths) if form == "yolo" else save_json(instances(truths))
    found = xcheck.run(constant_detector([[*seen, 0.9, 0]]), save_images(2), preprocess=f"unit,{fit}", labels=labels)
    assert found.metrics == {"map": 1, "map50": 1}


def test_an_import_is_placed_as_its_reference_unless_it_says_otherwise():
    labels = save_json(instances([np.array([[75, 25, 50, 50, 0, 0]])] * 2))
    seen, whole = np.float32([[24, 24, 40, 40, 0.9, 0]]), np.float32([[75, 25, 125, 75, 0.9, 0]])
    xcheck.run(constant_detector(seen), save_images(2), preprocess=LETTERBOX, labels=labels, name="a")
    for name, rows, preprocess in (("b", seen, None), ("c", whole, "none")):
        assert store_frames(name, [rows] * 2, like="a", preprocess=preprocess).metrics["map"] == 1
        assert xcheck.compare("a", name).scores["b"]["map"] == 1


def test_yolo_text_needs_no_sizes_for_boxes_in_shares():
    truths = scenes()
    frames = [rows / [*SIZE, *SIZE, 1, 1] for rows in detected(truths)]
    like = xcheck.run(constant_detector([[0, 0, 9, 9, 1, 0]]), save_images(40), preprocess="unit,fit=stretch")
    shutil.rmtree("images")
    found = store_frames("a", frames, like=like, labels=save_yolo(truths))
    assert found.metrics == by_pycocotools(instances(truths), detected(truths))


def test_compare_and_policies_have_the_change(cli):
    truths = scenes()
    data, a, b = instances(truths), detected(truths), detected(truths, jitter=5)
    store_frames("a", a, labels=save_json(data))
    store_frames("b", b, like="a")
    result = cli("compare", "a", "b", "--format", "json", status=1).json
    assert result["scores"] == {"a": by_pycocotools(data, a), "b": by_pycocotools(data, b)}
    change, lost = result["score_change"], result["scores"]["a"]["map"] - result["scores"]["b"]["map"]
    assert change["low"] < -lost < change["high"] < 0
    assert "The change in mAP is" in cli("compare", "a", "b", status=1).out
    assert xcheck.compare("b", "a").score_change.low == pytest.approx(-change["high"])
    cli("compare", "a", "b", "--output", "report.html", status=1)
    assert "AP50" in Path("report.html").read_text()
    port = result["scores"]["b"]
    for key, value, step in (
        ("min_map", port["map"], 0.01),
        ("min_map50", port["map50"], 0.01),
        ("max_accuracy_drop", lost, -0.01),
    ):
        for limit, status in ((value - step, "pass"), (value + step, "fail")):
            Path("policy.toml").write_text(f"[gates]\n{key} = {limit}\n")
            assert [g.status for g in xcheck.compare("a", "b", policy="policy.toml").gates if g.name == key] == [status]


@pytest.mark.slow
def test_a_sweep_has_the_map_of_each_port(cli):
    save_images(2), save_yolo([np.array([[75, 25, 50, 50, 0, 0]])] * 2)
    Path(constant_detector([[24, 24, 40, 36.5, 0.9, 0]])).rename("port.onnx")  # an IoU of 0.78 meets 6 of the 10 limits
    constant_detector([[24, 24, 40, 40, 0.9, 0]])
    Path("sweep.toml").write_text(
        f'data = "images"\nlabels = "yolo"\npreprocess = "{LETTERBOX}"\n'
        '[reference]\nmodel = "detector.onnx"\n[[port]]\nmodel = "port.onnx"\n'
    )
    (cell,) = cli("sweep", "sweep.toml", "--format", "json", status=None).json["cells"]
    assert cell["metrics"] == pytest.approx({"map": 0.6, "map50": 1})
    for form in ("table", "html"):
        assert "mAP" in cli("sweep", "sweep.toml", "--format", form, status=None).out


@pytest.mark.parametrize("suffix", ["csv", "json"])
def test_an_export_keeps_the_ground_truth(cli, suffix):
    truths = scenes()
    found = store_frames("a", detected(truths), labels=save_json(instances(truths)))
    cli("export", "a", "--output", f"a.{suffix}")
    assert xcheck.import_results(f"a.{suffix}", repo="other.db").metrics == found.metrics


def test_ground_truth_under_other_names_is_refused():
    data = instances(scenes())
    for image in data["images"]:
        image["file_name"] = f"street_{image['id']}.jpg"
    with pytest.raises(InputError, match=r"is for other images.*street_1\.jpg"):
        xcheck.run(constant_detector([[0, 0, 9, 9, 1, 0]]), save_images(2), labels=save_json(data))
    like = xcheck.run("detector.onnx", "images", preprocess="unit")
    with pytest.raises(InputError, match="is for other images"):
        store_frames("a", detected(scenes(2)), like=like, labels="instances.json")


def test_ground_truth_of_another_size_is_refused():
    data = instances(scenes())
    data["images"][0] |= {"width": 100, "height": 200}
    with pytest.raises(InputError, match="100x200, and the frame is 200x100"):
        xcheck.run(constant_detector([[0, 0, 9, 9, 1, 0]]), save_images(2), preprocess="unit", labels=save_json(data))


@pytest.mark.parametrize(("fault", "words"), [("images", "lie on a true one"), ("classes", "of other classes")])
def test_ground_truth_that_does_not_fit_never_passes(fault, words):
    truths = scenes()
    wrong = truths[::-1] if fault == "images" else [np.c_[r[:, :4], (r[:, 4] + 1) % 3, r[:, 5]] for r in truths]
    store_frames("a", detected(truths), labels=save_json(instances(wrong)))
    store_frames("b", detected(truths), like="a")
    result = xcheck.compare("a", "b")
    assert result.verdict == "inconclusive"
    assert words in " ".join(result.reasons)


def test_classes_that_the_model_lacks_are_refused():
    head = np.zeros((7, 2100), np.float32)
    options = {"postprocess": "yolo", "labels": save_json(instances(scenes(classes=(0, 1, 5, 9))))}
    with pytest.raises(InputError, match="--preprocess fit=letterbox"):
        store_frames("unplaced", [head] * 40, **options)
    with pytest.raises(InputError, match="classes 5, 9, and the model has 3 classes"):
        store_frames("a", [head] * 40, preprocess="fit=letterbox,size=320", **options)


def test_boxes_give_a_classifier_no_score(models):
    options = {"preprocess": "unit", "labels": save_json(instances(scenes()))}
    with pytest.raises(InputError, match="A classifier needs a class per frame"):
        xcheck.run(models["float.onnx"], save_images(3), **options)
    with pytest.raises(InputError, match="Use --task detection"):
        xcheck.run(models["float.onnx"], "images", task="classification", **options)


@pytest.mark.parametrize("line", ["0 0.5 0.5 0.2", "0 0.5 0.5 0.2 0.2 0.9", "cat 0.5 0.5 0.2 0.2", "0 50 50 20 20"])
def test_a_bad_line_of_yolo_text_is_named(line):
    Path(save_yolo(scenes()), "0001.txt").write_text(f"0 0.5 0.5 0.2 0.2\n{line}\n")
    with pytest.raises(InputError, match=r"0001\.txt line 2"):
        xcheck.run(constant_detector([[0, 0, 9, 9, 1, 0]]), save_images(2), preprocess="unit", labels="yolo")


@pytest.mark.parametrize(
    "change", [{"bbox": [1, 2, 3]}, {"bbox": [1, 2, -3, 4]}, {"category_id": "cat"}, {"image_id": 999}]
)
def test_a_bad_annotation_is_named(change):
    data = instances(scenes())
    data["annotations"][1] |= change
    with pytest.raises(InputError, match=r"item 2 of annotations|the ids 999"):
        store_frames("a", detected(scenes()), labels=save_json(data))


@pytest.mark.slow
def test_a_real_yolo_has_its_known_map(shared):
    coco, model = shared / "inputs/coco", shared / "models/yolov5n"
    options = {"data": coco / "images", "preprocess": LETTERBOX, "postprocess": "yolo"}
    for labels in ("instances.json", "yolo"):
        found = xcheck.run(model / "float.onnx", labels=coco / labels, name=labels, **options)
        assert found.metrics == pytest.approx({"map": 0.248, "map50": 0.364}, abs=5e-4)
    sound, broken = (
        xcheck.compare("yolo", xcheck.run(model / name, like="yolo")).score_change
        for name in ("int8.onnx", "shared-scale.onnx")
    )
    assert -0.05 < sound.low < sound.high < 0.02
    assert broken.high < -0.05
