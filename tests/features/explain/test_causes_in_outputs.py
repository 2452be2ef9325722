"""Causes that stored outputs show alone. Both sides are imported here, so nothing can be run again."""

import numpy as np
import pytest

import xcheck
from tests.features.explain.toys import confirmed, probabilities

SCORES = probabilities(200)
INDEX = np.arange(len(SCORES))


def noisy(scores):
    """As an 8-bit port would give them."""
    moved = scores * np.exp(np.random.default_rng(1).normal(0, 0.1, scores.shape))
    return (np.rint(moved / moved.sum(axis=1, keepdims=True) * 256).clip(0, 255) / 256).astype(np.float32)


def jittered(scores):
    """As float16 arithmetic would leave them."""
    return (scores * np.random.default_rng(1).normal(1, 0.003, scores.shape)).clip(0, 1).astype(np.float16)


def softmax(values):
    return np.exp(values) / np.exp(values).sum(axis=1, keepdims=True)


FAULTS = [
    ("frame-shift", lambda y: np.roll(y, 3, axis=0), {"shift": -3}),
    ("frame-shift", lambda y: np.roll(y, -41, axis=0)[:150], {"shift": 41}),
    ("frame-shift", lambda y: np.delete(y, 90, axis=0), {"shift": 1}),
    ("stuck-output", lambda y: y[np.minimum(INDEX, 137)], {"first_position": 137}),
    ("stuck-output", np.zeros_like, {"first_position": 0}),
    ("batch-position", lambda y: y[INDEX - INDEX % 4], {"period": 4, "slots": [1, 2, 3]}),
    ("batch-position", lambda y: np.where((INDEX % 7 == 5)[:, None], y[::-1], y), {"period": 7, "slots": [5]}),
    ("output-scale", lambda y: y * 256 - 128, {"gain": pytest.approx(256, rel=0.03)}),
    ("output-scale", lambda y: y * 0.3, {"gain": pytest.approx(0.3, rel=0.03)}),
    ("output-dtype", lambda y: y.byteswap(), {}),
    ("softmax", softmax, {}),
    ("softmax", lambda y: np.log(y + 1e-12) + 7, {}),
    ("class-offset", lambda y: np.pad(y, ((0, 0), (1, 0))), {"offset": 1}),
    ("class-offset", lambda y: np.roll(y, -2, axis=1), {"offset": -2}),
    ("clipping", lambda y: np.minimum(y, 0.25), {"high": 0.25}),
]


@pytest.mark.parametrize("precision", [np.asarray, noisy], ids=["float", "8-bit"])
@pytest.mark.parametrize(("cause", "fault", "parameters"), FAULTS, ids=[fault[0] for fault in FAULTS])
def test_a_fault_is_named_with_its_parameters(store, precision, cause, fault, parameters):
    result = xcheck.explain(store("a", SCORES), store("b", fault(precision(SCORES)), like="a"))
    assert (result.cause, confirmed(result)) == (cause, {cause})
    assert {key: result.findings[0].parameters[key] for key in parameters} == parameters


def test_two_faults_are_both_found(store):
    result = xcheck.explain(store("a", SCORES), store("b", softmax(np.roll(noisy(SCORES), 2, axis=0)), like="a"))
    assert confirmed(result) == {"softmax", "frame-shift"}


def test_int8_read_as_uint8(store):
    levels = (noisy(SCORES) * 256 - 128).astype(np.int8).view(np.uint8)
    port = store("b", levels, like=store("a", SCORES), options={"scale": 1 / 256, "zero-point": -128})
    assert confirmed(xcheck.explain("a", port)) == {"output-dtype"}


@pytest.mark.parametrize("shift", [1, -1])
def test_class_ids_alone_show_an_offset(store, shift):
    scores = probabilities(200, 50)
    result = xcheck.explain(store("a", scores), store("b", (scores.argmax(axis=1) + shift).clip(0), like="a"))
    assert (confirmed(result), result.findings[0].parameters["offset"]) == ({"class-offset"}, shift)


@pytest.mark.parametrize("in_rows", [False, True])
def test_a_detectors_class_ids_show_an_offset(in_rows):
    rng = np.random.default_rng(0)
    rows = np.float32(np.concatenate([rng.random((30, 10, 5)), rng.integers(0, 80, (30, 10, 1))], axis=2))
    ported = rows * np.float32(rng.normal(1, [0.002] * 5 + [0], rows.shape)) + np.float32([0] * 5 + [1])
    for name, found in {"a": rows, "b": ported}.items():
        np.savez(name, **({"rows": found} if in_rows else {"boxes": found[..., :5], "classes": found[..., 5]}))
        xcheck.import_results(f"{name}.npz", name=name, task="tensor")
    result = xcheck.explain("a", "b")
    assert (confirmed(result), result.findings[0].parameters["offset"]) == ({"class-offset"}, 1)


@pytest.mark.parametrize(("written", "read"), [("float32", "int32"), ("float16", "uint16")])
def test_a_floats_bits_are_recognized_though_they_rise_with_it(store, written, read):
    scores = probabilities(60, 2) * np.float32(0.9) + np.float32(0.05)
    port = store("b", scores.astype(written).view(read).astype(float), like=store("a", scores))
    assert confirmed(xcheck.explain("a", port)) == {"output-dtype"}


def test_a_large_class_offset_gains_nothing_on_unrelated_scores(store):
    result = xcheck.explain(store("a", probabilities(50, 1000)), store("b", probabilities(50, 1000, seed=1), like="a"))
    assert result.cause == "unknown"
    assert all(trial.error > 0.9 for trial in result.trials if trial.cause == "class-offset")


def test_a_garbage_frame_does_not_hide_in_quantization_noise(store):
    scores, ported = SCORES[:40], noisy(SCORES[:40])
    assert xcheck.explain(store("a", scores), store("b", ported, like="a")).cause == "quantization"
    ported[7] = np.roll(ported[7], 3)
    result = xcheck.explain("a", store("c", ported, like="a"))
    assert (result.cause, result.findings[0].parameters["worst_frame"]) == ("unknown", "7")


def test_best_classes_alone_show_a_shift(store):
    scores = probabilities(200, 100)
    result = xcheck.explain(store("a", scores, keep="top-k"), store("b", np.roll(scores, 1, axis=0), keep="top-k"))
    assert confirmed(result) == {"frame-shift"}


def test_what_was_declared_is_no_fault(store):
    store("a", SCORES)
    store("logits", np.log(SCORES) + 3, scores="logits")
    store("background", np.pad(SCORES, ((0, 0), (1, 0))), class_offset=1)
    assert [xcheck.explain("a", port).cause for port in ("logits", "background")] == ["none", "none"]


def test_scores_lost_beside_boxes_are_clipping(store):
    rng = np.random.default_rng(0)
    outputs = np.concatenate([rng.uniform(0, 640, (40, 4, 50)), rng.uniform(0, 1, (40, 6, 50))], axis=1)
    result = xcheck.explain(store("a", outputs), store("b", np.rint(outputs / 2.51) * 2.51))
    assert (confirmed(result), result.findings[0].parameters["first"]) == ({"clipping"}, 4)


def test_a_transposed_output_is_layout(store):
    outputs = np.random.default_rng(0).normal(size=(30, 3, 5, 7))
    assert confirmed(xcheck.explain(store("a", outputs), store("b", outputs.transpose(0, 2, 3, 1)))) == {"layout"}


def test_nan_without_large_values_is_not_confirmed_as_overflow(store):
    result = xcheck.explain(store("a", SCORES), store("b", np.where((INDEX == 77)[:, None], np.nan, SCORES)))
    assert (result.cause, result.confirmed, result.findings[0].parameters["first_frame"]) == ("overflow", False, "77")


@pytest.mark.parametrize(
    "port", [probabilities(200, seed=5), np.where((INDEX == 9)[:, None], SCORES[::-1], SCORES), SCORES[:, :3]]
)
def test_no_cause_is_invented(store, port):
    result = xcheck.explain(store("a", SCORES), store("b", port))
    assert (result.cause, confirmed(result)) == ("unknown", set())


@pytest.mark.parametrize(
    ("port", "cause"), [(SCORES, "none"), (jittered(SCORES), "rounding"), (noisy(SCORES), "quantization")]
)
def test_a_sound_port_is_not_accused(store, port, cause):
    assert [finding.cause for finding in xcheck.explain(store("a", SCORES), store("b", port)).findings] == [cause]


@pytest.mark.parametrize("frames", [1, 2, 5])
def test_a_few_frames_get_an_answer(store, frames):
    store("a", SCORES[:frames])
    assert xcheck.explain("a", store("same", SCORES[:frames])).cause == "none"
    assert not confirmed(xcheck.explain("a", store("other", SCORES[100:][:frames])))


@pytest.mark.parametrize("task", ["classification", "tensor"])
@pytest.mark.slow
def test_a_large_experiment_is_sampled_where_it_goes_wrong(store, task):
    scores = probabilities(30_000)
    store("a", scores, task=task)
    late, rare = scores.copy(), scores.copy()
    late[23_456:24_000], rare[17_171] = late[23_456], np.inf
    result = xcheck.explain("a", store("late", late, task=task))
    assert (result.cause, result.findings[0].parameters["first_frame"]) == ("stuck-output", "23456")
    assert result.sampled < 1100
    assert xcheck.explain("a", store("rare", rare, task=task)).findings[0].parameters["first_frame"] == "17171"


@pytest.mark.parametrize(
    ("causes", "fault"),
    [
        ({"stuck-output"}, lambda u, v: (u, v[np.minimum(INDEX, 40)])),
        ({"frame-shift"}, lambda u, v: (u, np.roll(v, 1, axis=0))),
        ({"output-order", "output-scale"}, lambda u, v: (3 * v, 5 * u)),
    ],
)
def test_each_of_two_outputs_may_have_its_own_fault(tmp_path, causes, fault):
    u, v = np.random.default_rng(0).normal(size=(2, len(INDEX), 8)).astype(np.float32)
    for name, outputs in {"a": (u, v), "b": fault(u, v)}.items():
        np.savez(tmp_path / f"{name}.npz", **dict(zip("uv", outputs)))
        xcheck.import_results(tmp_path / f"{name}.npz", name=name)
    assert confirmed(xcheck.explain("a", "b")) == causes


@pytest.mark.parametrize("precision", [np.asarray, noisy], ids=["float", "8-bit"])
def test_a_shift_is_found_beside_an_extra_class(store, precision):
    port = np.roll(np.pad(precision(SCORES), ((0, 0), (1, 0))), 1, axis=0)
    result = xcheck.explain(store("a", SCORES), store("b", port))
    assert confirmed(result) == {"class-offset", "frame-shift"}
