from pathlib import Path

import numpy as np
import pytest

import xcheck
from tests.tasks.frames import ELBOWS_SWAPPED, figures, store_frames
from xcheck.records.errors import InputError


def poses(frames=40):
    """Rows of y, x and a score. The first two joints span a diagonal of 0.5."""
    rng = np.random.default_rng(0)
    values = rng.uniform((0.2, 0.2, 0.4), (0.5, 0.6, 0.9), (frames, 17, 3))
    values[:, :2, :2] = (0.2, 0.2), (0.5, 0.6)
    return np.float32(values)


def noisy(values, size, seed=1):
    return np.float32(values + np.random.default_rng(seed).normal(0, size, values.shape))


def test_each_joint_has_its_shift(store):
    moved = poses()
    moved[3, 5, :2] += (0.03, 0.04)
    moved[4, 6, 2] -= 0.1
    store("a", poses(), task="keypoints")
    assert xcheck.compare("a", store("near", noisy(poses(), 1e-4), like="a")).passed
    result = xcheck.compare("a", store("b", moved, like="a"))
    assert [(frame.frame, frame.kinds) for frame in result.flagged] == [("3", ("joint",)), ("4", ("joint_score",))]
    assert result.flagged[0].lines[0].startswith("joint 5:")
    found = figures(result)
    assert (found["worst_shift"], found["worst_joint"]) == (pytest.approx(0.1), "joint 5")
    assert found["by_joint"][5] == {"joint": 5, "counted": 40, "moved": 1, "mean_shift": pytest.approx(0.1 / 40)}
    assert xcheck.compare("a", "b", max_shift=0.11, delta=0.11).passed


def test_swapped_elbows_fail_however_the_port_is_judged(store, cli):
    store("a", poses(), task="keypoints")
    store("good", noisy(poses(), 0.01), like="a")
    store("other", noisy(poses(), 0.01, seed=2), like="a")
    store("swapped", noisy(poses(), 0.01, seed=2)[:, ELBOWS_SWAPPED], like="a")
    Path("policy.toml").write_text("[gates]\nmax_mean_shift = 0.1\n")
    for options in ({"baseline": "good"}, {"policy": "policy.toml"}, {"max_shift": 0.2, "delta": 1}):
        assert xcheck.compare("a", "other", **options).passed
        assert xcheck.compare("a", "swapped", **options).verdict == "fail"
    assert "its 7 where a has 8" in cli("compare", "a", "swapped", "--baseline", "good", status=1).out
    cli("compare", "a", "swapped", "--output", "report.html", status=1)
    assert "joint 7" in Path("report.html").read_text()


def test_the_place_of_an_unseen_joint_flags_nothing(store):
    a = poses()
    a[:, 5, 2] = 0.1
    b = a.copy()
    b[:, 5, :2] = 0.9
    assert xcheck.compare(store("a", a, task="keypoints"), store("b", b, like="a")).passed
    assert xcheck.compare("a", "b", min_score=0.95).verdict == "inconclusive"


@pytest.mark.parametrize(("values", "words"), [(2, "2 coordinates."), (3, "3 coordinates.")])
def test_joints_may_have_no_score(store, values, words):
    a = (poses() * 200 - 100)[..., :values]
    b = a.copy()
    b[2, 4, -1] += 20
    result = xcheck.compare(store("a", a, task="keypoints"), store("b", b, like="a"))
    assert [frame.kinds for frame in result.flagged] == [("joint",)]
    assert words in result.notes[0]


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_a_heat_map_is_read_at_its_peak(store, axes):
    y, x = np.ogrid[:32, :24]
    peaks = poses(12)[..., None, None] * 36
    maps = np.float32(np.exp(-((y - peaks[:, :, 0]) ** 2 + (x - peaks[:, :, 1]) ** 2) / 8))
    store("a", maps.transpose(axes), task="keypoints")
    assert xcheck.compare("a", store("dim", maps.transpose(axes) * 0.99, like="a")).passed
    result = xcheck.compare("a", store("b", maps[:, ELBOWS_SWAPPED].transpose(axes), like="a"))
    assert [joint["joint"] for joint in figures(result)["by_joint"] if joint["moved"]] == [7, 8]


def test_several_people_come_in_any_order():
    people = [poses()[n : n + count] for n, count in enumerate((3, 0, 1, 2))]
    store_frames("a", people, task="keypoints")
    assert xcheck.compare("a", store_frames("b", [frame[::-1] for frame in people], like="a")).passed
    result = xcheck.compare("a", store_frames("c", [frame[:2] for frame in people], like="a"))
    assert [frame.kinds for frame in result.flagged] == [("missed",)]


def test_broken_outputs_fail(store):
    store("a", poses(), task="keypoints")
    broken = poses()
    broken[1, 2, 0], broken[2], broken[3] = np.nan, 0, 3e38
    result = xcheck.compare("a", store("b", broken, like="a"))
    assert [result.frames[kind] for kind in ("nonfinite", "missed", "joint")] == [1, 1, 1]
    assert "another shape" in xcheck.compare("a", store("fewer", poses()[:, :16])).reasons[0]
    with pytest.raises(InputError, match="no joints"):
        xcheck.compare(store("flat", poses().reshape(40, -1)), "flat", task="keypoints")


def test_plain_values_that_look_like_joints_get_the_question(store):
    result = xcheck.compare(store("a", poses()), store("b", noisy(poses(), 0.01)))
    assert any("--task keypoints" in step for step in result.next_steps)


@pytest.mark.slow
def test_a_real_movenet_passes_on_other_kernels_and_fails_with_swapped_elbows(shared):
    model, images = shared / "models/movenet/uint8.tflite", shared / "inputs/coco/images"
    xcheck.run(model, images, preprocess="raw,fit=letterbox", task="keypoints", name="a")
    xcheck.run(model, like="a", options={"kernels": "builtin"}, name="builtin")
    swap = {"postprocess": lambda joints: joints[..., ELBOWS_SWAPPED, :]}
    xcheck.run(model, like="a", options={"kernels": "builtin"}, name="swapped", **swap)
    xcheck.calibrate("a")
    assert xcheck.compare("a", "builtin", calibrated=True).passed
    for options in ({"calibrated": True}, {"baseline": "builtin"}):
        result = xcheck.compare("a", "swapped", **options)
        assert [gate.subjects for gate in result.gates if gate.status == "fail" and gate.subjects] == [
            ("joint 7", "joint 8")
        ]
