import numpy as np
import pytest
import ruptures
from hypothesis import given
from hypothesis import strategies as st

from xcheck.numerics.steps import levels, noise_of, partition

NOISES = {
    "normal": lambda rng: rng.normal(0, 0.03, 60),
    "heavy tails": lambda rng: 0.02 * rng.standard_t(3, 60),
    "a busy night in five": lambda rng: rng.normal(0, 0.01, 60) + 0.4 * (rng.random(60) < 0.2),
}


def starts(values, least_noise=0.002, **options):
    return [level.start for level in levels(np.asarray(values, float), least_noise, **options)[1:]]


@given(st.integers(0, 2**32), st.integers(2, 60), st.floats(0.5, 20))
def test_the_partition_is_that_of_ruptures(seed, count, penalty):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=count) + np.cumsum(rng.normal(0, 4, count) * (rng.random(count) < 0.1))
    assert partition(values, penalty) == ruptures.Pelt("l2", min_size=1, jump=1).fit(values).predict(penalty)[:-1]


def test_noise_is_measured_beside_steps():
    rng = np.random.default_rng(0)
    assert noise_of(rng.normal(0, 2, 4000) + 100 * (np.arange(4000) // 400 % 2)) == pytest.approx(2, rel=0.05)


@pytest.mark.parametrize("noise", NOISES)
def test_steady_series_stay_whole_and_steps_are_placed(noise):
    rng, draw = np.random.default_rng(1), NOISES[noise]
    deviation = np.std([draw(rng) for _ in range(100)])
    assert np.mean([bool(starts(draw(rng), least_spike=0.22)) for _ in range(400)]) <= 1 / 50
    found = []
    for night in rng.integers(10, 51, 400):
        stepped = draw(rng) + 3 * deviation * (np.arange(60) >= night)
        found.append(any(abs(start - night) <= 1 for start in starts(stepped, least_spike=0.22)))
    assert np.mean(found) >= 0.95


@pytest.mark.parametrize(
    ("values", "expected"),
    [([1], []), ([1, 1], []), ([1, 2], [1]), ([1, 1, 2], [2]), ([1, 1, 2, 2, 1], [2, 4]), ([1, 1, 5, 1, 1, 1], [2, 3])],
)
def test_every_change_of_an_exact_figure_is_a_step(values, expected):
    assert starts(values) == expected


@pytest.mark.parametrize(
    ("slow", "expected"),
    [([7], []), ([7, 8], []), ([0], []), ([7, 8, 9], [7, 10]), ([19], [19]), ([18, 19], [18]), ([7, 19], [])],
)
def test_a_spike_counts_only_if_it_lasts_or_is_the_newest_and_unheard_of(slow, expected):
    values = np.random.default_rng(0).normal(0, 0.01, 20)
    values[slow] += 1
    assert starts(values, least_spike=0.22) == expected
