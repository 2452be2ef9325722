import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import xcheck
from xcheck.numerics import statistics

counts = st.integers(1, 1_000_000).flatmap(lambda trials: st.tuples(st.integers(0, trials), st.just(trials)))


@given(counts, st.floats(1e-6, 1 - 1e-6))
def test_the_binomial_distribution_matches_scipy(pair, chance):
    assert statistics.binomial_cdf(*pair, chance) == pytest.approx(stats.binom.cdf(*pair, chance), rel=1e-6, abs=1e-12)


@given(counts)
def test_the_upper_bound_matches_scipy(pair):
    expected = stats.binomtest(*pair, alternative="less").proportion_ci(0.95, "exact").high
    assert statistics.rate_upper_bound(*pair) == pytest.approx(expected, rel=1e-5)


@given(st.integers(0, 5000), st.integers(1, 5000))
def test_mcnemar_matches_scipy(only_a, only_b):
    expected = stats.binomtest(only_a, only_a + only_b).pvalue
    assert statistics.mcnemar_p(only_a, only_b) == pytest.approx(expected, rel=1e-6, abs=1e-280)


def test_no_change_in_fifty_frames_still_allows_six_percent():
    assert statistics.rate_upper_bound(0, 50) == pytest.approx(0.058, abs=5e-4)
    assert statistics.rate_upper_bound(0, 300) < 0.01 < statistics.rate_upper_bound(0, 290)


def test_the_accuracy_interval_agrees_with_scipy_on_many_frames_and_covers_on_few():
    changes = np.repeat([-1, 1, 0], [300, 200, 9500])
    expected = stats.ttest_1samp(changes, 0).confidence_interval()
    assert statistics.accuracy_change_interval(300, 200, 10_000) == pytest.approx(tuple(expected), abs=2e-5)
    draws = np.random.default_rng(0).multinomial(60, [0.05, 0.02, 0.93], 2000)
    intervals = [statistics.accuracy_change_interval(lost, gained, 60) for lost, gained, _ in draws]
    assert np.mean([low <= -0.03 <= high for low, high in intervals]) > 0.94


def test_a_comparison_reports_the_paired_counts(store, tmp_path):
    labels = np.arange(60) % 3
    a, b = labels.copy(), labels.copy()
    a[0], b[1:30:3], b[2] = 1, 0, 0
    np.save(tmp_path / "labels.npy", labels)
    found = xcheck.compare(store("a", a, labels="labels.npy"), store("b", b)).statistics
    assert (found.changed, found.only_a_correct, found.only_b_correct) == (12, 11, 1)
    assert found.accuracy_change == pytest.approx(-10 / 60)
    assert found.mcnemar_p == pytest.approx(stats.binomtest(1, 12).pvalue)
    assert [(c.index, c.frames, c.a, c.b) for c in found.hardest_hit] == [(1, 20, 20, 10), (2, 20, 20, 19)]


def test_the_jackknife_of_a_mean_gives_students_interval():
    values = np.random.default_rng(0).normal(0.3, 1, 31)
    error, without = values.std(ddof=1) / 31**0.5, (values.sum() - values) / 30
    assert statistics.jackknife(values.mean(), without)[0] == pytest.approx(
        2.042 * error, rel=5e-3
    )  # t at 30 degrees of freedom
    assert statistics.jackknife(2.750 * error, without)[1] == pytest.approx(0.01, rel=0.02)
    assert statistics.jackknife(0.5, without[:3]) == (np.inf, 1)
