import numpy as np
import pytest

from xcheck.features.build.check import centered_error, judge_stage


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


def test_noise_among_hopeless_logits_is_excused_only_for_a_lossy_stage_of_a_classifier():
    logits, noisy = frames([9, -9, -9], [-9, 9, -9]), frames([9, -2, -16], [-16, 9, -2])
    assert not judge_stage({"y": logits}, {"y": noisy}, 0.3).hurts
    assert judge_stage({"y": logits}, {"y": noisy}, 1e-3).hurts
    assert judge_stage({"y": logits}, {"y": logits[::-1]}, 0.3).hurts
    assert judge_stage({"y": logits[:1] * 2}, {"y": noisy[:1] * 2}, 0.3).hurts  # one value is always the largest


def test_zeros_prove_nothing_unless_they_change():
    zeros = {"y": frames([0, 0])}
    assert judge_stage(zeros, zeros, 0.3).error is None
    assert judge_stage(zeros, {"y": frames([0, 1])}, 0.3).hurts
