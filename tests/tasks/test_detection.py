import numpy as np
import pytest

import xcheck
from tests.tasks.frames import figures, store_frames
from xcheck.records.errors import InputError

CAT, DOG = [10, 10, 50, 60, 0.9, 1], [100, 20, 180, 90, 0.7, 2]
FAINT = [200, 200, 240, 240, 0.26, 3]
KINDS = ("shape", "missed", "extra", "relabeled", "moved", "delta", "nonfinite", "crossed")


def rows(boxes):
    return np.array(boxes, np.float32).reshape(-1, 6)


def compare_frame(a, b, **options):
    """Compares one frame, beside another that agrees."""
    for name, boxes in (("a", a), ("b", b)):
        store_frames(name, [rows(boxes), rows([[1, 2, 30, 40, 0.8, 7]])], task="detection")
    return xcheck.compare("a", "b", **options)


def kinds(result):
    return {kind for kind in KINDS if result.frames[kind]}


def tflite(boxes, names=("boxes", "t1", "t2", "t3"), order=(0, 1, 2, 3), size=5):
    table = np.full((size, 6), np.nan, np.float32)  # rows past the count are junk
    table[: len(boxes)] = rows(boxes)
    parts = table[None, :, [1, 0, 3, 2]], table[None, :, 5], table[None, :, 4], np.float32([len(boxes)])
    return {name: parts[index] for name, index in zip(names, order)}


def scenes(frames=60, noise=0.0, seed=0):
    rng = np.random.default_rng(0)
    corner = rng.uniform(0, 20, (frames, 4, 2)) + 100 * np.arange(4)[:, None]
    boxes = np.dstack([corner, corner + 60, rng.uniform(0.4, 0.9, (frames, 4)), rng.integers(0, 5, (frames, 4))])
    boxes[..., :5] += np.random.default_rng(seed).normal(0, noise, (frames, 4, 5)) * [60, 60, 60, 60, 1]
    return boxes.astype(np.float32)


@pytest.mark.parametrize(
    ("port", "expected"),
    [
        ([DOG, CAT], set()),
        ([CAT, DOG, [0] * 6, [0, 0, 0, 0, 0, -1]], set()),
        ([CAT], {"missed"}),
        ([], {"missed"}),
        ([CAT, DOG, DOG], {"extra"}),
        ([CAT, [*DOG[:5], 4]], {"relabeled"}),
        ([CAT, [110, 20, 190, 90, 0.7, 2]], {"moved"}),
        ([CAT, [300, 20, 380, 90, 0.7, 2]], {"missed", "extra"}),
        ([CAT, [*DOG[:4], 0.6, 2]], {"delta"}),
        ([CAT, [*DOG[:4], 0.1, 2]], {"missed"}),
        ([[*CAT[:4], 0, 1], [*DOG[:4], 0, 2]], {"missed"}),
        ([CAT, [np.nan, *DOG[1:]]], {"nonfinite"}),
        ([CAT, DOG, [*FAINT[:4], np.nan, 3]], {"nonfinite"}),
    ],
)
def test_each_kind_of_difference(port, expected):
    result = compare_frame([CAT, DOG], port)
    assert kinds(result) == expected
    assert result.verdict == ("fail" if expected else "pass")


def test_figures_and_evidence():
    result = compare_frame([CAT, DOG, [0, 100, 40, 140, 0.6, 5]], [CAT, [110, 20, 190, 90, 0.72, 2]])
    found = figures(result)
    assert (found["recall"], found["precision"]) == (3 / 4, 1)
    assert found["worst_iou"] == pytest.approx(70 / 90)
    assert found["max_score_delta"] == pytest.approx(0.72 - 0.7, abs=1e-7)
    (frame,) = result.flagged
    assert frame.lines[0] == "missed: class 5 0.60 at 0,100,40,140"
    assert [(box["class"], box["status"]) for box in frame.details["boxes_b"]] == [(2, "moved"), (1, "matched")]


def test_options_set_the_limits():
    assert compare_frame([CAT, DOG], [[12, 10, 52, 60, 0.8, 1]], iou=0.8, delta=0.1, min_score=0.75).passed


def test_matching_is_not_greedy():
    """The best single overlap, of the first boxes, would leave the second ones too far apart."""
    a, b = ([[x, 0, x + 100, 10, score, 1] for x, score in zip(lefts, (0.9, 0.89))] for lefts in ((0, 5), (1, -4)))
    assert compare_frame(a, b).passed


def test_two_classes_on_one_box_keep_their_partners():
    a = [CAT, [11, 10, 51, 60, 0.89, 2]]
    assert compare_frame(a, [[*CAT[:5], 2], [11, 10, 51, 60, 0.89, 1]]).passed


@pytest.mark.parametrize("port", [[CAT], [CAT, [*FAINT[:4], 0.24, 3]]])
def test_a_threshold_crossing_is_listed_and_flags_nothing(port):
    result = compare_frame([CAT, FAINT], port)
    assert result.passed
    assert kinds(result) == {"crossed"}
    (crossing,) = figures(result)["crossings"]
    assert crossing["frame"] == "0"
    assert crossing["line"].startswith("crossed the threshold: class 3 0.26")


@pytest.mark.parametrize(("size", "last", "verdict"), [(10, 0.4, "pass"), (10, 0.8, "fail"), (3, 0.4, "fail")])
def test_only_a_weak_box_falls_off_a_long_full_list(store, size, last, verdict):
    a = np.array([[[50 * n, 0, 50 * n + 40, 40, 0.9, 1] for n in range(size)]], np.float32)
    a[0, -1, 4] = last
    b = a.copy()
    b[0, -1, [1, 3]] += 100
    assert xcheck.compare(store("a", a, task="detection"), store("b", b)).verdict == verdict


@pytest.mark.parametrize("boxes", [[], [FAINT]])
def test_nothing_to_compare_is_no_pass(boxes):
    store_frames("a", [rows(boxes)], task="detection")
    store_frames("b", [rows([])], task="detection")
    assert xcheck.compare("a", "b").verdict == "inconclusive"


def test_forms_may_differ():
    frames = [[CAT, DOG], [], [DOG]]
    store_frames("tf1", map(tflite, frames), task="detection")
    store_frames("tf2", [tflite(boxes, "wxyz", (2, 0, 3, 1)) for boxes in frames], task="detection")
    store_frames("rows", map(rows, frames), task="detection")
    vision = [{"b": t[:, :4], "l": t[:, 5].astype(np.int64), "s": t[:, 4]} for t in map(rows, frames)]
    store_frames("vision", vision, task="detection")
    for a, b in [("tf1", "tf2"), ("tf2", "rows"), ("rows", "tf1"), ("vision", "tf1")]:
        result = xcheck.compare(a, b)
        assert (result.verdict, figures(result)["reference_boxes"]) == ("pass", 3)
        assert "was read as" in result.notes[0]


@pytest.mark.parametrize(
    "change",
    [
        lambda frame: frame | {"t1": frame["t2"], "t2": frame["t1"]},
        lambda frame: frame | {"t2": frame["t2"] * 0},
        lambda frame: frame | {"t3": frame["t3"] + 90},
        lambda frame: frame | {"t3": frame["t3"] * np.nan},
        lambda frame: {name: frame[name] for name in ("boxes", "t1", "t2")},
        lambda frame: {"boxes": frame["boxes"]},
    ],
    ids=["swapped", "no scores", "impossible count", "NaN count", "no count", "boxes alone"],
)
def test_broken_tflite_outputs_fail(change):
    store_frames("a", [tflite([CAT, DOG])], task="detection")
    store_frames("b", [change(tflite([CAT, DOG]))])
    assert xcheck.compare("a", "b").verdict == "fail"


def test_other_outputs_are_a_doubt_until_left_out():
    for name in "ab":
        store_frames(name, [{"found": rows([CAT, DOG]), "features": np.ones((2, 8, 8))}], task="detection")
    assert xcheck.compare("a", "b").verdict == "inconclusive"
    assert xcheck.compare("a", "b", outputs="found").passed


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (np.ones((84, 100), np.float32), "--postprocess yolo"),
        (rows([[*CAT[:4], 3, 0.9], [*DOG[:4], 2, 0.8]]), "whole classes"),
        (tflite([[*CAT[:4], 1, 0]]), "Neither values nor names"),
    ],
)
def test_an_unreadable_reference_is_refused(frame, message):
    store_frames("a", [frame], task="detection")
    with pytest.raises(InputError, match=message):
        xcheck.compare("a", "a")


def test_other_units_are_pointed_out(store):
    result = xcheck.compare(store("a", scenes(), task="detection"), store("b", scenes() / [400, 400, 400, 400, 1, 1]))
    assert result.verdict == "fail"
    assert "in pixels" in result.notes[0]


def test_a_baseline_tells_noise_from_faults(store):
    store("a", scenes(), task="detection")
    store("good", scenes(noise=0.02, seed=1))
    healthy, one_lost, shifted = (scenes(noise=0.02, seed=2) for _ in range(3))
    one_lost[7, one_lost[7, :, 4].argmax()] = 0
    shifted[..., [0, 2]] += 1
    for name, values in (("healthy", healthy), ("one_lost", one_lost), ("shifted", shifted)):
        store(name, values)
    assert xcheck.compare("a", "healthy").verdict == "fail"
    assert xcheck.compare("a", "healthy", baseline="good").passed
    for name, gate in (("one_lost", "tail"), ("shifted", "bias")):
        assert gate in [g.name for g in xcheck.compare("a", name, baseline="good").gates if g.status == "fail"]


def test_a_policy_gates_on_recall():
    assert compare_frame([CAT, DOG], [CAT], policy={"gates": {"min_recall": 0.6}}).passed
    assert xcheck.compare("a", "b", policy={"gates": {"min_recall": 0.7}}).verdict == "fail"


def test_a_published_mlperf_log_matches_itself(shared, cli):
    cli("import", shared / "results/mlperf/detection/mlperf_log_accuracy.json", "--name", "log")
    result = cli("compare", "log", "log", "--format", "json").json
    assert (result["task"], result["outputs"]["detections"]["recall"]) == ("detection", 1)


def test_a_detectors_own_threshold_is_suggested(store):
    a, b = scenes(), scenes()
    b[b[..., 4] < 0.41] = 0
    result = xcheck.compare(store("a", a, task="detection"), store("b", b))
    assert result.verdict == "fail"
    assert "--min-score" in result.notes[0]
    assert xcheck.compare("a", "b", min_score=0.4).passed


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(("column", "value", "kind"), [(slice(2, 4), 1e300, "missed"), (5, np.inf, "nonfinite")])
def test_huge_values_fail_without_a_warning(store, column, value, kind):
    b = scenes(3).astype(np.float64)
    b[1, 0, column] = value
    assert xcheck.compare(store("a", scenes(3), task="detection"), store("b", b)).frames[kind] == 1
