import numpy as np
import pytest

from xcheck.features.build.stage_loss import Interpretation, centered_error, judge_stage


def frames(*rows):
    return list(np.array(rows, np.float32))


def test_the_error_is_relative_to_the_spread_within_a_frame():
    assert centered_error(frames([-11, -9]), frames([-10, -10])) == pytest.approx(1)
    assert centered_error(frames([0, 4], [4, 0]), frames([0, 4], [4, 1])) == pytest.approx(1 / 4)
    assert centered_error(frames([4]), frames([5])) == pytest.approx(1 / 4)


def test_the_worst_output_decides_and_names_may_be_lost():
    before = {"a": frames([0, 4]), "b": frames([0, 4])}
    check = judge_stage(before, {"output_0": frames([0, 4]), "output_1": frames([4, 0])}, 0.3)
    assert (check.hurts, check.error, check.top1_changed) == (True, pytest.approx(2), 0)
    assert "output b" in check.reason


@pytest.mark.parametrize(
    "after",
    [{"y": frames([np.nan, 1])}, {"y": frames([0, 1, 2])}, {"x": frames([0, 1]), "z": frames([0, 1])}],
)
def test_defects_hurt_whatever_the_limit(after):
    assert judge_stage({"y": frames([0, 1])}, after, 1e9).hurts


def test_a_lossy_stage_of_a_classifier_is_judged_by_its_probabilities():
    logits = list(18 * np.eye(4, dtype=np.float32) - 9)
    noisy = [np.where(row > 0, row, row + np.array([5, -5, 5, -5])) for row in logits]
    check = judge_stage({"y": logits}, {"y": noisy}, 0.3, Interpretation())
    assert (check.hurts, check.measure) == (False, "total variation")
    assert judge_stage({"y": logits}, {"y": noisy}, 0.3).hurts
    assert judge_stage({"y": logits}, {"y": noisy}, 0.3, Interpretation("tensor")).hurts
    # Half of the frames get another frame's answer.
    assert judge_stage({"y": logits}, {"y": logits[1::-1] + logits[2:]}, 0.3, Interpretation()).error == pytest.approx(
        0.5
    )


def test_small_values_that_are_lost_beside_large_ones_hurt():
    rng = np.random.default_rng(0)
    head = np.concatenate([640 * rng.random((40, 4, 64)), rng.random((40, 3, 64))], axis=1).astype(np.float32)
    rounded = {"y": list(np.rint(head / 2.5) * 2.5)}
    assert not judge_stage({"y": list(head)}, rounded, 0.3).hurts
    assert "dead channels" in judge_stage({"y": list(head)}, rounded, 0.3, Interpretation()).reason


def test_zeros_prove_nothing_unless_they_change():
    zeros = {"y": frames([0, 0])}
    assert judge_stage(zeros, zeros, 0.3).error is None
    assert judge_stage(zeros, {"y": frames([0, 1])}, 0.3).hurts
