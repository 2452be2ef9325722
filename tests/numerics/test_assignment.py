import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

from xcheck.numerics.assignment import best_pairs


@pytest.mark.parametrize("levels", [2, 5, 1000])
def test_total_weight_equals_scipys(levels):
    rng = np.random.default_rng(levels)
    for _ in range(100):
        shape = rng.integers(0, 12, 2)
        weights = rng.integers(0, levels, shape) * (rng.random(shape) < rng.random()) / levels
        pairs = best_pairs(weights)
        assert len({row for row, _ in pairs}) == len({column for _, column in pairs}) == len(pairs)
        assert all(weights[pair] > 0 for pair in pairs)
        best = weights[linear_sum_assignment(weights, maximize=True)].sum()
        assert sum(weights[pair] for pair in pairs) == pytest.approx(best)
