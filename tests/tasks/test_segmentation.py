import numpy as np
import pytest

import xcheck
from tests.tasks.frames import figures, store_frames
from xcheck.records.errors import InputError


def maps(frames=4, flips=0.0, seed=0):
    """Two large classes, and a small one of 9 pixels in 9,600."""
    found = np.zeros((frames, 80, 120), np.int32)
    for number, frame in enumerate(found):
        frame[:, 40 + number :] = 1
        frame[5:8, 5:8] = 2
    return np.where((np.random.default_rng(seed).random(found.shape) < flips) & (found < 2), 1 - found, found)


def scores(classes, count=3):
    return np.eye(count, dtype=np.float32)[classes] * 4 - 1


def test_figures_equal_a_count_by_hand(store):
    a, b = maps(), maps(flips=0.05)
    result = xcheck.compare(store("a", a, task="segmentation"), store("b", b))
    ious = [((a == n) & (b == n)).sum() / ((a == n) | (b == n)).sum() for n in range(3)]
    found = figures(result)
    assert found["pixel_agreement"] == pytest.approx((a == b).mean())
    assert [row["iou"] for row in found["classes"]] == pytest.approx(ious)
    assert (found["mean_iou"], found["worst_iou"]) == pytest.approx((np.mean(ious), min(ious)))
    assert (result.verdict, result.frames["pixels"]) == ("fail", 4)
    assert xcheck.compare("a", "b", min_agreement=0.9).passed


def test_scores_in_either_layout_match_a_map(store):
    store("map", maps(), task="segmentation")
    store("hwc", scores(maps()), task="segmentation")
    store("chw", scores(maps()).transpose(0, 3, 1, 2), task="segmentation")
    store("float", maps()[..., None].astype(np.float32), task="segmentation")
    for a, b in [("map", "hwc"), ("chw", "map"), ("hwc", "chw"), ("float", "chw")]:
        result = xcheck.compare(a, b)
        assert (result.verdict, len(figures(result)["classes"])) == ("pass", 3)
        assert "was read as" in result.notes[0]


def test_one_channel_is_a_mask(store):
    is_set = maps()[:, None] == 1
    store("logits", np.where(is_set, 0.2, -3.3), task="segmentation")
    store("probabilities", np.where(is_set, 0.55, 0.04))
    store("faint", np.where(is_set, 0.45, 0.04))
    assert xcheck.compare("logits", "probabilities").passed
    assert xcheck.compare("logits", "faint").verdict == "fail"


def test_a_small_class_cannot_vanish_in_high_agreement(store):
    b = maps()
    b[2][b[2] == 2] = 0
    result = xcheck.compare(store("a", maps(), task="segmentation"), store("b", b))
    assert figures(result)["worst_agreement"] > 0.999
    (frame,) = result.flagged
    assert (frame.frame, frame.kinds) == ("2", ("class",))
    assert frame.lines[1] == "class 2: IoU 0.00, 9 pixels against 0"


def test_a_stray_pixel_passes(store):
    b = maps()
    b[0, 0, 0] = -100_000
    assert xcheck.compare(store("a", maps(), task="segmentation"), store("b", b)).passed


def test_a_baseline_tells_noise_from_faults(store):
    store("a", maps(40), task="segmentation")
    store("good", maps(40, 0.02, seed=1))
    healthy = maps(40, 0.02, seed=2)
    assert xcheck.compare("a", store("healthy", healthy), baseline="good").passed
    assert xcheck.compare("a", store("noisy", maps(40, 0.04)), baseline="good").verdict == "fail"
    result = xcheck.compare("a", store("lost", healthy % 2), baseline="good")
    assert {"lost_classes", "bias"} <= {gate.name for gate in result.gates if gate.status == "fail"}


@pytest.mark.parametrize(
    "port",
    [scores(maps())[:, ::2], scores(maps(), 4), np.where(scores(maps()) > 0, np.nan, 0), scores(maps()) * 0],
    ids=["smaller", "more classes", "NaN", "constant"],
)
def test_broken_ports_fail(store, port):
    assert xcheck.compare(store("a", scores(maps()), task="segmentation"), store("b", port)).verdict == "fail"


def test_a_reference_of_one_class_proves_nothing(store):
    store("a", np.random.default_rng(0).random((3, 2, 8, 8)) + np.array([5, 0])[:, None, None], task="segmentation")
    assert xcheck.compare("a", "a").verdict == "inconclusive"


def test_sizes_may_vary_by_frame():
    frames = [scores(frame[: 20 + 10 * number, : 60 + number]) for number, frame in enumerate(maps())]
    store_frames("a", frames, task="segmentation")
    assert len(figures(xcheck.compare("a", store_frames("b", frames)))["classes"]) == 3


@pytest.mark.parametrize(("shape", "message"), [((8, 8, 8), "first axis or its last"), ((10,), "no pixels")])
def test_an_unreadable_output_is_refused(store, shape, message):
    store("a", np.random.default_rng(0).random((2, *shape)), task="segmentation")
    with pytest.raises(InputError, match=message):
        xcheck.compare("a", "a")
