"""mIoU against mask images."""

from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from PIL import Image

import xcheck
from tests.tasks.frames import store_frames
from xcheck.records.errors import InputError


def maps(frames=20, classes=4, seed=0):
    return np.random.default_rng(seed).integers(0, classes, (frames, 3, 4)).repeat(8, 1).repeat(8, 2)


def spoiled(masks, share):
    return np.where(np.random.default_rng(1).random(masks.shape) < share, 0, masks)


def save_masks(masks, name="{:04}.png", mode="L"):
    Path("masks").mkdir()
    for number, mask in enumerate(masks):
        image = Image.fromarray(np.uint8(mask))
        if mode == "P":
            image.putpalette(np.random.default_rng(0).bytes(768))
        image.convert(mode).save(Path("masks", name.format(number)))
    return "masks"


def miou(truths, found):
    """From a confusion matrix, as VOC's kit does."""
    confusion = np.zeros((256, 256))
    for true, given in zip(truths, found):
        np.add.at(confusion, (true[true != 255], given[true != 255]), 1)
    union = confusion.sum(0) + confusion.sum(1) - confusion.diagonal()
    return pytest.approx({"miou": np.mean(confusion.diagonal()[union > 0] / union[union > 0])}, abs=1e-4)


@pytest.mark.parametrize(("name", "mode"), [("{:04}.png", "L"), ("{:04}_mask.png", "P"), ("{:04}.bmp", "RGB")])
def test_miou_leaves_out_void_pixels(name, mode):
    truths, found = maps(), spoiled(maps(), 0.2)
    truths[:, :3] = 255
    recorded = store_frames("a", np.eye(4, dtype=np.float32)[found], labels=save_masks(truths, name, mode))
    assert (recorded.task, recorded.metrics) == ("segmentation", miou(truths, found))


def test_a_small_map_covers_a_large_mask():
    assert store_frames("a", maps()[:, ::2, ::2], labels=save_masks(maps())).metrics == {"miou": 1}


def test_a_letterboxs_bars_are_left_out():
    boxed = np.pad(maps(), ((0, 0), (4, 4), (0, 0)), constant_values=3)
    found = store_frames("a", boxed, labels=save_masks(maps()), preprocess="fit=letterbox,size=32")
    assert found.metrics == {"miou": 1}


def test_white_is_the_foreground_of_a_binary_mask():
    truths, found = maps(classes=2), spoiled(maps(classes=2), 0.2)
    assert store_frames("a", found * 0.8 + 0.1, labels=save_masks(truths * 255)).metrics == miou(truths, found)


def test_masks_may_count_from_one():
    found = spoiled(maps(), 0.2)
    assert store_frames("a", found, labels=save_masks(maps() + 1)).metrics == miou(maps(), found)


def test_compare_and_policies_have_the_change():
    a, b = spoiled(maps(), 0.1), spoiled(maps(), 0.3)
    store_frames("a", a, labels=save_masks(maps()))
    store_frames("b", b, like="a")
    Path("policy.toml").write_text("[gates]\nmin_miou = 0.8\n")
    result = xcheck.compare("a", "b", policy="policy.toml")
    assert result.scores == {"a": miou(maps(), a), "b": miou(maps(), b)}
    assert (
        result.score_change.low < result.scores["b"]["miou"] - result.scores["a"]["miou"] < result.score_change.high < 0
    )
    assert [gate.status for gate in result.gates if gate.name == "min_miou"] == ["fail"]


def test_masks_of_other_images_never_pass():
    store_frames("a", maps(classes=12), labels=save_masks(maps(classes=12, seed=5)))
    result = xcheck.compare("a", store_frames("b", maps(classes=12), like="a"))
    assert result.verdict == "inconclusive"
    assert "Give the masks of these images" in " ".join(result.reasons)


@pytest.mark.parametrize(
    ("masks", "name", "words"),
    [
        (maps() * 60, "{:04}.png", "values 60, 120, 180, and the model has 4 classes"),
        (maps(), "{:04}.jpg", "is a JPEG"),
    ],
)
def test_masks_that_cannot_fit_are_refused(masks, name, words):
    with pytest.raises(InputError, match=words):
        store_frames("a", np.eye(4, dtype=np.float32)[maps()], labels=save_masks(masks, name))


def test_colors_are_refused():
    Image.new("RGB", (32, 24), (128, 0, 0)).save(Path(save_masks(maps()), "0002.png"))
    with pytest.raises(InputError, match=r"0002\.png holds colors"):
        store_frames("a", maps(), labels="masks")


@pytest.mark.slow
def test_a_real_deeplab_has_the_miou_computed_without_xcheck(shared):
    coco, model = shared / "inputs/coco", shared / "models/deeplab/float.tflite"
    interpreter, truths, found = Interpreter(str(model)), [], []
    interpreter.allocate_tensors()
    for path in sorted((coco / "masks").iterdir()):
        image = Image.open(coco / "images" / f"{path.stem}.jpg").convert("RGB")
        pixels = np.float32(image.resize((257, 257), Image.Resampling.BILINEAR)) / 127.5 - 1
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], pixels[None])
        interpreter.invoke()
        classes = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])[0].argmax(-1)
        truths.append(np.asarray(Image.open(path)))
        found.append(np.asarray(Image.fromarray(np.uint8(classes)).resize(image.size, Image.Resampling.NEAREST)))
    recorded = xcheck.run(model, coco / "images", preprocess="inception,fit=stretch", labels=coco / "masks")
    assert recorded.metrics == miou(truths, found)
