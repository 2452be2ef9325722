import numpy as np
import pytest

import xcheck

rng = np.random.default_rng(0)


def record(name, frames, **options):
    with xcheck.record(name, task="tensor", **options) as recorder:
        for number, outputs in enumerate(frames):
            recorder.log(number, outputs)
    return recorder.experiment


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("shape", [(), (7,), (3, 4, 5)])
def test_flags_and_metrics_match_numpy(store, dtype, shape):
    a = rng.normal(size=(80, *shape)).astype(dtype)
    b = (a + rng.normal(size=a.shape) * rng.choice([0, 1e-4, 1e-2], size=(80,) + (1,) * len(shape))).astype(dtype)
    result = xcheck.compare(store("a", a, task="tensor"), store("b", b, task="tensor"), atol=1e-3, show="all")
    a, b = a.astype(float), b.astype(float)
    expected = ~np.isclose(b, a, atol=1e-3, rtol=1e-3).reshape(80, -1).all(axis=1)
    assert {int(frame.frame) for frame in result.flagged} == set(np.flatnonzero(expected))
    figures = result.outputs["output"]
    assert figures["max_error"] == pytest.approx(np.abs(b - a).max(), rel=1e-5)
    assert figures["bias"] == pytest.approx((b - a).mean(), rel=1e-3)
    assert figures["sqnr_db"] == pytest.approx(10 * np.log10((a**2).sum() / ((b - a) ** 2).sum()), rel=1e-4)
    assert figures["cosine"] == pytest.approx((a * b).sum() / np.linalg.norm(a) / np.linalg.norm(b), abs=1e-7)


def test_int8_is_widened_before_subtracting_and_steps_are_inclusive(store):
    options = {"task": "tensor", "options": {"scale": 0.1}}
    a = store("a", np.array([[127, 3], [5, 0]], np.int8), **options)
    assert xcheck.compare(a, store("b", np.array([[-128, 3], [5, 0]], np.int8), **options), steps=2).verdict == "fail"
    near = store("c", np.array([[125, 3], [5, 2]], np.int8), **options)
    assert xcheck.compare(a, near, steps=2, atol=0, rtol=0).passed
    assert xcheck.compare(a, near, steps=1).frames["delta"] == 2


def test_huge_values_are_finite_and_nan_is_not(store):
    a = np.float32([[1e30, 1], [2, 3], [4, np.nan]])
    result = xcheck.compare(store("a", a, task="tensor"), store("b", a, task="tensor"))
    assert (result.verdict, result.frames["nonfinite"], result.frames["delta"]) == ("fail", 1, 0)


def test_wide_integers_can_be_compared_exactly(store):
    a = np.array([[2**60, 1], [2, 3]])
    pair = store("a", a, task="tensor"), store("b", a + np.diag([1, 0]), task="tensor")
    assert xcheck.compare(*pair, atol=0, rtol=0).frames["delta"] == 1


@pytest.mark.parametrize("transposed", [False, True])
def test_dead_scores_fail_beside_large_boxes(store, transposed):
    a = np.concatenate([rng.uniform(0, 640, (5, 50, 4)), rng.uniform(0, 1, (5, 50, 2))], axis=2)
    b = a.copy()
    b[..., 5] = 0
    a, b = (side.transpose(0, 2, 1) if transposed else side for side in (a, b))
    result = xcheck.compare(store("a", a), store("b", b), atol=2.5)
    assert result.outputs["output"]["cosine"] > 0.999
    assert (result.verdict, result.frames["flagged"]) == ("fail", 0)
    assert "index 5" in result.reasons[0]
    assert result.outputs["output"]["channel_sqnr_db"] == pytest.approx(0, abs=1e-6)


def test_a_channel_that_is_constant_on_both_sides_is_not_dead(store):
    a = rng.normal(size=(20, 6, 4))
    a[..., 2] = 0
    assert xcheck.compare(store("a", a), store("b", a)).passed


def test_shapes_may_vary_by_frame_but_not_by_side():
    frames = [rng.normal(size=(rows, 3)) for rows in (2, 0, 1, 5)]
    reference = record("a", frames)
    assert xcheck.compare(reference, record("b", frames)).passed
    result = xcheck.compare(reference, record("c", [*frames[:3], frames[3].T]))
    assert [(frame.frame, frame.kinds) for frame in result.flagged] == [("3", ("shape",))]
    assert "5x3 against 3x5" in result.reasons[0]


def test_outputs_are_paired_only_where_that_is_unambiguous():
    frames = [{"head/box": rng.normal(size=4), "x": rng.normal(size=3), "y": rng.normal(size=3)} for _ in range(3)]
    reference = record("a", frames)

    def renamed(name, **names):
        return record(
            name, [{new: frame[old.replace("box", "head/box")] for old, new in names.items()} for frame in frames]
        )

    assert xcheck.compare(reference, renamed("b", box="head_box", x="x", y="out1")).passed
    ambiguous = renamed("c", box="out0", x="out1", y="out2")
    assert "--pair" in xcheck.compare(reference, ambiguous).reasons[0]
    assert xcheck.compare(reference, ambiguous, pair={"x": "out1"}).passed
    assert xcheck.compare(reference, ambiguous, pair={"x": "out2"}).verdict == "fail"
    partial = renamed("d", x="x", y="y")
    assert xcheck.compare(reference, partial).verdict == "fail"
    assert xcheck.compare(partial, reference).verdict == "inconclusive"
    assert xcheck.compare(reference, partial, outputs="x,y").passed


def test_a_delta_cannot_be_checked_on_tensors(store):
    a = store("a", rng.normal(size=(3, 2, 2)))
    assert xcheck.compare(a, a, delta=0.01).verdict == "inconclusive"
