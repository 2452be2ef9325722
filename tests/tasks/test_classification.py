import numpy as np
import pytest

import xcheck
from tests.tasks import oracle


def kinds_by_frame(result):
    return {int(frame.frame): set(frame.kinds) for frame in result.flagged}


def hard_pair(seed, width):
    """Coarse scores, so that ties, flat outputs and classes beyond the stored lists are all common."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(size=(150, width)) * rng.choice([0.05, 1, 4], size=(150, 1))
    noisy = logits + rng.normal(size=logits.shape) * rng.choice([0, 0.02, 0.5, 5], size=(150, 1))
    levels = rng.choice([16, 256, 2**16], size=(150, 1))
    a, b = (np.float32(np.round(oracle.softmax(side) * levels) / levels) for side in (logits, noisy))
    b[rng.integers(150), rng.integers(width)] = np.nan
    return a, b


@pytest.mark.parametrize("width", [2, 5, 10, 17, 40, 200])
@pytest.mark.parametrize("rules", [{}, {"delta": 0.2, "k": 1}, {"delta": 0.0, "k": 20, "tie": 0.004}])
def test_every_frame_gets_the_kinds_of_the_plain_rules(store, width, rules):
    a, b = hard_pair(width, width)
    options = {"top_k" if key == "k" else key: value for key, value in rules.items()}
    result = xcheck.compare(store("a", a), store("b", b), show="all", **options)
    assert kinds_by_frame(result) == oracle.flagged(a, b, **rules)
    assert result.frames["undecided"] == 0


@pytest.mark.parametrize("keep_a", ["full", "top-k"])
@pytest.mark.parametrize("flag", ["top1,order,delta", "delta", "order", "top1"])
def test_top_k_records_never_guess(store, keep_a, flag):
    a, b = hard_pair(7, 60)
    wanted = {*flag.split(","), "nonfinite"}
    truth = {frame: kinds for frame, kinds in oracle.flagged(a, b).items() if kinds & wanted}
    result = xcheck.compare(store("a", a, keep=keep_a), store("b", b, keep="top-k"), flag=flag, show="all")
    found = kinds_by_frame(result)
    assert all(kinds <= truth[frame] for frame, kinds in found.items())
    assert len(truth) - len(found) <= result.frames["undecided"] < 75


def test_a_class_beyond_the_stored_list_leaves_a_frame_undecided(store):
    a = np.full((2, 40), 0.025, np.float32) - np.arange(40, dtype=np.float32) * 1e-5
    a[1, 0] = 0.05
    b = a.copy()
    b[0, 4] = 0.024  # drops out of B's stored classes, and could be anywhere down to 0
    pair = store("a", a, keep="top-k"), store("b", b, keep="top-k")
    result = xcheck.compare(*pair, flag="delta")
    assert (result.verdict, result.frames["undecided"]) == ("inconclusive", 1)


def test_class_offsets_join_scores_by_class(store):
    a, b = hard_pair(3, 31)
    result = xcheck.compare(store("a", a, class_offset=1), store("b", b[:, 1:]), show="all")
    assert kinds_by_frame(result) == oracle.flagged(a, b[:, 1:], offsets=(1, 0))


def test_other_widths_are_refused_with_the_offset(store):
    a, _ = hard_pair(3, 11)
    with pytest.raises(xcheck.InputError, match="--class-offset 1"):
        xcheck.compare(store("a", a[:, 1:]), store("b", a))


def test_the_delta_is_exclusive(store):
    a, b = [[0.75, 0.25], [0.25, 0.75]], [[0.625, 0.375], [0.25, 0.75]]
    pair = store("a", a), store("b", b)
    assert xcheck.compare(*pair, delta=0.125).passed
    assert not xcheck.compare(*pair, delta=0.1249)


def test_a_tie_is_counted_and_flags_nothing(store):
    a, b = [[0.4, 0.4, 0.2], [0.1, 0.2, 0.7]], [[0.398, 0.402, 0.2], [0.1, 0.2, 0.7]]
    result = xcheck.compare(store("a", a), store("b", b))
    assert (result.verdict, result.frames["tied"]) == ("pass", 1)


def test_logits_go_through_softmax_and_minus_infinity_is_zero(store):
    rng = np.random.default_rng(0)
    a = rng.normal(size=(60, 30)) * 3
    b = a + 7 + rng.normal(size=a.shape) * 0.05
    a[:, 3] = b[:, 3] = -np.inf
    result = xcheck.compare(store("a", a, task="classification"), store("b", b, like="a"), show="all")
    assert kinds_by_frame(result) == oracle.flagged(oracle.softmax(a), oracle.softmax(b))
    assert "softmax" in " ".join(result.notes)


def test_a_single_logit_goes_through_a_sigmoid(store):
    a, b = [[8.0], [0.0], [-3.0]], [[9.0], [0.1], [-3.0]]
    assert kinds_by_frame(xcheck.compare(store("a", a, scores="logits"), store("b", b, scores="logits"))) == {
        1: {"delta"}
    }


def test_logits_against_probabilities_fail_unless_declared(store):
    logits = np.random.default_rng(0).normal(size=(20, 8)) * 3
    reference = store("a", oracle.softmax(logits))
    undeclared = xcheck.compare(reference, store("b", logits))
    assert undeclared.verdict == "fail"
    assert "--scores logits" in undeclared.reasons[0]
    assert xcheck.compare(reference, store("c", logits, scores="logits")).passed


def test_quantized_scores_are_dequantized(store):
    quantized = np.array([[127, -128, -100], [-128, 127, -128]], np.int8)
    real = (quantized.astype(float) + 128) / 256
    assert xcheck.compare(
        store("a", real), store("b", quantized, options={"scale": 1 / 256, "zero-point": -128}), delta=0
    )


def test_class_ids_are_compared_without_a_delta(store):
    scores = oracle.softmax(np.random.default_rng(0).normal(size=(30, 8)))
    ids = scores.argmax(axis=1)
    reference, same = store("a", scores), store("b", ids)
    assert xcheck.compare(reference, same).passed
    assert xcheck.compare(reference, same, delta=0.01).verdict == "inconclusive"
    assert xcheck.compare(reference, same, top_k=5).verdict == "inconclusive"
    ids[4] = (ids[4] + 1) % 8
    assert kinds_by_frame(xcheck.compare(reference, store("c", ids))) == {4: {"top1"}}


def test_a_uniform_output_is_neither_accurate_nor_a_match(store, tmp_path):
    (tmp_path / "labels.txt").write_text("\n".join(f"{n} {n}" for n in range(10)))
    result = xcheck.compare(
        store("a", np.eye(10), labels="labels.txt"), store("b", np.full((10, 10), 0.1), like="a"), flag="top1"
    )
    assert result.frames["top1"] == 10
    assert (result.accuracy["a"].top1, result.accuracy["b"].top1, result.accuracy["b"].top5) == (1, 0.1, 0.5)


def test_the_worst_frames_come_first(store):
    a = np.tile([0.7, 0.2, 0.1], (4, 1))
    a[3] = [0.45, 0.44, 0.11]
    b = np.array([[0.68, 0.22, 0.1], [0.5, 0.4, 0.1], [np.nan, 0, 0], [0.44, 0.45, 0.11]])
    result = xcheck.compare(store("a", a), store("b", b), show=3)
    assert [frame.frame for frame in result.flagged] == ["2", "3", "1"]
    assert result.frames["flagged"] == 4


@pytest.mark.parametrize("scores", ["probabilities", "logits"])
def test_a_single_score_is_class_1_above_one_half(store, scores):
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 2, 200)
    np.save("labels.npy", labels)
    logits = {"a": 4 * labels - 2 + rng.normal(0, 1.5, 200), "b": 4 * labels - 2 + rng.normal(0, 4, 200)}
    expected = {name: {"top1": np.mean((values > 0) == labels)} for name, values in logits.items()}
    for name, values in logits.items():
        given = values if scores == "logits" else 1 / (1 + np.exp(-values))
        assert store(name, np.float32(given[:, None]), labels="labels.npy").metrics == expected[name]
    result = xcheck.compare("a", "b")
    assert result.scores == expected
    assert result.score_change.high < 0
