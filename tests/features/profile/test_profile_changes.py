"""The slowdown gate, on synthetic samples from a machine whose speed drifts."""

import dataclasses

import numpy as np
import pytest
from scipy.stats import mannwhitneyu

from xcheck.features.profile.changes import Changes, all_pairs
from xcheck.features.profile.gates import slowdown_gate
from xcheck.judging.policy import parse_slowdown
from xcheck.records.errors import InputError
from xcheck.records.timing import OpSamples, Profile

BLOCKS, RUNS = 8, 30


def recorded(random, cost=1000.0, speeds=None):
    """Each block has its own machine speed, and a fifth of the samples are interrupted."""
    speeds = np.repeat(random.choice([1.0, 1.25, 1.5], BLOCKS) if speeds is None else speeds, RUNS)

    def samples(base):
        interruptions = np.where(random.random(len(speeds)) < 0.2, random.uniform(1, 6, len(speeds)), 1)
        return tuple(base * speeds * interruptions * random.normal(1, 0.02, len(speeds)))

    return Profile("test", (), OpSamples("latency", "", samples(cost)), blocks=BLOCKS, yardstick=samples(5.0))


def verdict(a, b, same_machine=True):
    return slowdown_gate(Changes(a, b, same_machine).slowdown(), 0.1).status


def test_drift_does_not_trip_the_gate_and_a_real_slowdown_does():
    random = np.random.default_rng(0)
    assert {verdict(recorded(random), recorded(random)) for _ in range(50)} == {"pass"}
    assert [verdict(recorded(random), recorded(random, 1400)) for _ in range(50)].count("fail") >= 48


def test_a_machine_that_was_slow_throughout_is_no_fail_and_no_pass_but_another_machine_is_slower():
    random = np.random.default_rng(1)
    a, b = recorded(random, speeds=[1] * BLOCKS), recorded(random, speeds=[2] * BLOCKS)
    assert (verdict(a, b), verdict(a, b, same_machine=False)) == ("inconclusive", "fail")
    assert Changes(a, b, True).slowdown().estimate == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(("cost", "expected"), [(1070, "pass"), (1130, "inconclusive"), (1220, "fail"), (500, "pass")])
def test_on_a_quiet_machine(cost, expected):
    random = np.random.default_rng(2)
    assert verdict(*(recorded(random, each, [1] * BLOCKS) for each in (1000, cost))) == expected


def test_batches_are_compared_per_frame():
    random = np.random.default_rng(3)
    batched = dataclasses.replace(recorded(random, 4000), frames_per_inference=4)
    assert Changes(recorded(random), batched, True).slowdown().noise


def test_the_interval_leaves_out_no_more_than_the_exact_test_allows():
    outliers = all_pairs(8, 8).outliers
    a, b = np.arange(8.0), np.array([7.5 - outliers, *range(10, 17)])
    exact = mannwhitneyu(a, b, method="exact")
    assert (exact.statistic, exact.pvalue < 0.01) == (outliers, True)


def test_limits():
    assert [parse_slowdown(limit) for limit in ("10%", 0.1, "0", "250%")] == [0.1, 0.1, 0, 2.5]
    for limit in ("10", "-5%", "nan", "inf%", "fast", ""):
        with pytest.raises(InputError, match="such as 10%"):
            parse_slowdown(limit)
