"""Each rule, on evidence that only it decides."""

import dataclasses

import numpy as np
import pytest
from scipy import stats

from xcheck.features.explain import rules
from xcheck.features.explain.rules import Evidence, decide

# A fault that takes a port from three times a sound one's error down to that error.
CLEAR = Evidence(
    frames=40,
    frames_nearer=30,
    error=0.1,
    error_without=0.3,
    error_unexplained=0.3,
    t=10,
    pattern_t=10,
    pattern_share=0.5,
    noise=0.1,
)
FAINT = {"error_without": 0.11, "error_unexplained": 0.11}
NO_STATISTICS = {"t": 0, "pattern_t": 0}


@pytest.mark.parametrize(
    ("rule", "changes", "standing"),
    [
        ("all hold", {}, "reproduces"),
        ("is_significant", NO_STATISTICS, "no nearer"),
        ("is_significant", {"frames": 3}, "no nearer"),
        ("is_decisive", NO_STATISTICS | {"error": 0.01}, "reproduces"),
        ("is_decisive", NO_STATISTICS | {"error": 0.01, "frames_nearer": 3}, "no nearer"),
        ("is_decisive", NO_STATISTICS | {"error": 0, "frames": 1, "frames_nearer": 1}, "reproduces"),
        ("is_decisive", {"error": 0, "frames": 1, "frames_nearer": 1, "is_second_guess": True}, "no nearer"),
        ("shows_pattern", FAINT, "reproduces"),
        ("shows_pattern", FAINT | {"pattern_share": 0.01}, "no nearer"),
        ("removes_most", {"pattern_t": 0}, "reproduces"),
        ("removes_most", {"pattern_t": 0, "noise": 0.2}, "no nearer"),
        ("beats_mimicry", FAINT | {"fitted_numbers": 2}, "reproduces"),
        ("beats_mimicry", FAINT | {"fitted_numbers": 6}, "no nearer"),
        ("beats_mimicry", FAINT | {"fitted_numbers": 6, "noise": 0.001}, "no nearer"),
        ("is_needed", {"is_second_guess": True}, "reproduces"),
        ("is_needed", FAINT | {"is_second_guess": True}, "no nearer"),
        ("is_needed", {"error_without": 0.135, "is_second_guess": True}, "reproduces"),
        ("is_needed", {"error_without": 0.135, "is_second_guess": True, "fitted_numbers": 2}, "no nearer"),
        ("is_needed", {"is_fitted_to_outputs": True}, "reproduces"),
        ("is_needed", {"error_without": 0.18, "is_fitted_to_outputs": True}, "no nearer"),
        ("leaves_noise", {"noise": 0.04}, "explains part"),
        ("leaves_noise", {"noise": 0.04, "error_unexplained": 1}, "reproduces"),
        ("beats_rival", {"rival_t": 1}, "tied"),
        ("beats_rival", {"rival_t": -1, "rival_is_freer": True}, "reproduces"),
        ("beats_rival", {"rival_t": -5, "rival_is_freer": True}, "tied"),
        ("beats_dullness", {"may_be_dull": True}, "reproduces"),
        ("beats_dullness", {"may_be_dull": True, "pattern_t": 0}, "tied"),
    ],
)
def test_the_standing(rule, changes, standing):
    assert decide(dataclasses.replace(CLEAR, **changes)) == standing, rule


@pytest.mark.parametrize("tests", [1, 5])
def test_significance_is_shared_among_the_tests(tests):
    limit = stats.t.isf(rules.LIMITS.significance / tests, 39)
    assert [rules.is_significant(limit * factor, 40, tests) for factor in (0.97, 1.03)] == [False, True]


def test_a_suspect_is_neither_accused_nor_cleared():
    weak = dataclasses.replace(CLEAR, **FAINT, t=1, pattern_t=2.5)
    assert (decide(weak), rules.is_suspect(weak)) == ("no nearer", True)
    assert not rules.is_suspect(dataclasses.replace(weak, pattern_t=1))


@pytest.mark.parametrize(("surplus_t", "is_suspect"), [(11, True), (2.3, False)])
def test_a_fault_that_fits_far_better_than_it_fits_a_sound_port_is_a_suspect(surplus_t, is_suspect):
    hidden = dataclasses.replace(CLEAR, **FAINT, t=2, pattern_t=1, surplus_t=surplus_t)
    assert (decide(hidden), rules.is_suspect(hidden)) == ("no nearer", is_suspect)


def test_noise_has_a_margin_and_a_floor():
    assert [rules.is_noise(*case) for case in ((0.19, 0.1), (0.21, 0.1), (5e-5, 0))] == [True, False, True]


def test_a_cure_must_help_frame_by_frame():
    rng = np.random.default_rng(0)
    before = rng.uniform(0.5, 1.5, 30)
    assert rules.is_cured(before, before / 2, 0.5)
    assert not rules.is_cured(before, before * 0.9, 0.5)
    assert not rules.is_cured(before[:3], before[:3] / 2, 0.5)


def test_a_bad_layer_stands_in_for_the_test_where_a_cure_shows_in_few_frames():
    after = np.full(24, 0.05)
    before = np.concatenate([[0.9, 0.7], after[2:]])
    assert not rules.is_cured(before, after, 0.25)
    assert rules.is_cured(before, after, 0.25, lambda: True)
    assert not rules.is_cured(before, before * 0.8, 0.25, lambda: True)


def test_a_group_stands_out_only_beyond_chance():
    good = np.random.default_rng(0).uniform(0.01, 0.02, 30)
    assert rules.stands_out(good[:5] * 20, good, tests=8)
    assert not rules.stands_out(good[:5] * 1.2, good, tests=8)
    assert not rules.stands_out(good[:2] * 20, good[:3], tests=8)
