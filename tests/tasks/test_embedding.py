import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from scipy.spatial.distance import cdist

import xcheck
from tests.tasks.frames import figures, store_frames
from xcheck.tasks.embedding.vectors import Neighbors


def vectors(shape=(60, 32), noise=0.0, seed=1):
    values = np.random.default_rng(0).normal(size=shape) + np.random.default_rng(seed).normal(0, noise, shape)
    return values.astype(np.float32)


def test_figures_equal_scipys(store):
    a, b = vectors(), vectors(noise=0.3)
    found = figures(xcheck.compare(store("a", a, task="embedding"), store("b", b), top_k=5))
    cosines = 1 - np.diag(cdist(a, b, "cosine"))
    near_a, near_b = (np.argsort(cdist(x, x, "cosine"), axis=1)[:, 1:6] for x in (a, b))
    assert (found["worst_cosine"], found["mean_cosine"]) == pytest.approx((cosines.min(), cosines.mean()))
    assert found["neighbor_overlap"] == pytest.approx(np.mean([len({*x} & {*y}) for x, y in zip(near_a, near_b)]) / 5)
    assert found["norm_ratio"] == pytest.approx(np.linalg.norm(b, axis=1).sum() / np.linalg.norm(a, axis=1).sum())


@pytest.mark.parametrize(
    ("factor", "kinds"),
    [(1.001, ()), (1.1, ("norm",)), (-1, ("cosine",)), (0, ("cosine", "norm")), (np.nan, ("nonfinite",))],
)
def test_one_token_decides_its_frame(store, factor, kinds):
    a = vectors((5, 50, 16))
    b = a.copy()
    b[3, 17] *= factor
    result = xcheck.compare(store("a", a, task="embedding"), store("b", b))
    assert [(frame.frame, frame.kinds) for frame in result.flagged] == ([("3", kinds)] if kinds else [])
    assert all(np.isfinite(value) for value in figures(result).values())
    assert kinds in ((), ("nonfinite",)) or "[17]" in result.flagged[0].lines[0]


@pytest.mark.parametrize("zeroed", [slice(None), slice(2, 3)])
def test_zero_on_both_sides_is_no_pass(store, cli, zeroed):
    a = vectors()
    a[zeroed] = 0
    store("a", a, task="embedding")
    assert "zero on both sides" in cli("compare", "a", "a", status=3).out


def test_lost_neighbors_fail_behind_a_high_cosine(store):
    result = xcheck.compare(store("a", vectors() + 100, task="embedding"), store("b", vectors()[::-1] + 100))
    assert figures(result)["worst_cosine"] > 0.999
    assert [gate.name for gate in result.gates if gate.status == "fail"] == ["flagged", "neighbors"]


def test_repeated_frames_keep_their_neighbors(store):
    shape = (60, 32)
    store("a", np.repeat(vectors((2, 32)), 30, axis=0), task="embedding")
    store("b", np.repeat(vectors((2, 32)), 30, axis=0) + 1e-6 * vectors(shape))
    assert figures(xcheck.compare("a", "b"))["neighbor_overlap"] == 1


def test_neighbors_keep_a_bounded_sample():
    neighbors = Neighbors(frames=100_000, width=2)
    for _ in range(100):
        neighbors.add(np.ones((1000, 2)), np.ones((1000, 2)))
    assert 2000 < len(neighbors) <= 2048


def test_shapes_must_agree_but_may_vary_by_frame():
    frames = [vectors((length, 8)) for length in (1, 3, 5)]
    store_frames("a", frames, task="embedding")
    assert figures(xcheck.compare("a", store_frames("b", frames)))["vectors"] == 9
    assert xcheck.compare("a", store_frames("pooled", [x.mean(axis=0) for x in frames])).frames["shape"] == 2


def test_a_baseline_tells_noise_from_faults(store):
    store("a", vectors(), task="embedding")
    store("good", vectors(noise=0.2))
    healthy = vectors(noise=0.2, seed=2)
    assert xcheck.compare("a", store("healthy", healthy), baseline="good").passed
    healthy[9] = healthy[10]
    assert xcheck.compare("a", store("stale", healthy), baseline="good").verdict == "fail"


def record_masked(mask, task):
    shapes = {"x": [1, 8, 8], "mask": [1, 8]}
    inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes.items()]
    output = helper.make_tensor_value_info("y", TensorProto.FLOAT, shapes["x"])
    graph = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "g", inputs, [output])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), "model.onnx")
    x = vectors((4, 8, 8))
    np.savez("data.npz", x=x, mask=mask)
    xcheck.run("model.onnx", data="data.npz", task=task, name="a")
    return x


def test_the_mask_leaves_padding_out(store):
    mask = np.float32(np.arange(8) < np.arange(3, 7)[:, None])
    x = record_masked(mask, "embedding")
    store("b", np.where(mask[..., None], x, np.float32(np.nan)), like="a")
    assert xcheck.compare("a", "b").verdict == "fail"
    result = xcheck.compare("a", "b", mask="mask")
    assert (result.verdict, figures(result)["vectors"]) == ("pass", mask.sum())


@pytest.mark.parametrize("task", ["embedding", "tensor"])
def test_a_mask_that_leaves_nothing_is_no_pass(store, task):
    x = record_masked(np.zeros((4, 8), np.float32), task)
    store("b", -x, like="a")
    assert xcheck.compare("a", "b", mask="mask").verdict == "inconclusive"


def test_a_looser_cosine_loosens_the_norm_unless_that_is_given(store):
    store("a", vectors(), task="embedding")
    store("b", vectors() * 1.1)
    assert xcheck.compare("a", "b", min_cosine=0.98).tolerances["rtol"] == 0.2
    assert xcheck.compare("a", "b", min_cosine=0.98, rtol=0.05).frames["norm"] == 60
