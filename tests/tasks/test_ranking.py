import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp

from xcheck.judging.measurement import join_keys
from xcheck.records.tensors import TensorSpec
from xcheck.tasks.ranking import rank


@given(
    st.integers(0, 2**32 - 1), st.integers(1, 300), st.sampled_from(["int8", "uint8", "float16", "float32", "float64"])
)
def test_ranking_is_a_stable_sort(seed, width, dtype):
    rng = np.random.default_rng(seed)
    vectors = rng.integers(-128, 128, (7, width)).clip(*sorted(rng.integers(-128, 128, 2))).astype(dtype)
    ranked = rank(vectors, TensorSpec("", dtype, (width,)), min(width, 16))
    real = vectors.astype(float)
    assert np.array_equal(ranked.classes, np.argsort(-real, axis=1, kind="stable")[:, :16])
    assert np.allclose(ranked.log_total, logsumexp(real, axis=1), rtol=0, atol=1e-5)


@given(st.lists(st.integers(0, 40), unique=True), st.lists(st.integers(0, 40), unique=True))
def test_a_join_pairs_equal_keys_in_the_order_of_a(a, b):
    join = join_keys(np.array(a, np.uint64), np.array(b, np.uint64))
    assert list(zip(join.in_a, join.in_b)) == [(i, b.index(key)) for i, key in enumerate(a) if key in b]
