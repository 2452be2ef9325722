"""For each task and each kind of verdict: no damaged port passes, and one with harmless noise does."""

from dataclasses import dataclass

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import xcheck
from tests.tasks.oracle import softmax

FRAMES = 120


def boxes(rng):
    corners = rng.uniform(0, 400, (FRAMES, 6, 2))
    sizes = rng.uniform(40, 120, corners.shape)
    scores, classes = rng.uniform(0.4, 0.95, (FRAMES, 6, 1)), rng.integers(0, 5, (FRAMES, 6, 1))
    return np.concatenate([corners, corners + sizes, scores, classes], axis=2)


def noisy_boxes(values, rng, size):
    return values + size * rng.normal(size=values.shape) * [20, 20, 20, 20, 0.3, 0]


def blobs(rng):
    return 3 * rng.normal(size=(FRAMES, 4, 4, 4)).repeat(6, axis=1).repeat(6, axis=2) + rng.normal(size=(24, 24, 4))


def added(values, rng, size):
    return values + size * (values - values.mean(axis=0)).std() * rng.normal(size=values.shape)


@dataclass(frozen=True)
class Subject:
    task: str
    make: object
    narrow_gates: list
    noisy: object = added
    quantization: float = 0.03


SUBJECTS = {
    "classes": Subject(
        "classification",
        lambda rng: softmax(3 * rng.normal(size=(FRAMES, 20))),
        [{"max_mean_distance": 0.5}],
        lambda values, rng, size: softmax(added(np.log(values), rng, size)),
    ),
    "labels": Subject(
        "classification",
        lambda rng: 1 / (1 + np.exp(-3 * rng.normal(size=(FRAMES, 40)))),
        [{"max_mean_distance": 0.9}],
        lambda values, rng, size: 1 / (1 + np.exp(-added(np.log(values / (1 - values)), rng, size))),
    ),
    "tensor": Subject("tensor", lambda rng: rng.normal(size=(FRAMES, 6, 8)), [{"max_bias": 0.1}, {"min_cosine": 0.5}]),
    "tiny": Subject("tensor", lambda rng: 1e-7 * rng.normal(size=(FRAMES, 6, 8)), [{"max_error": 0.001}]),
    "offset": Subject("tensor", lambda rng: 500 + 0.2 * rng.normal(size=(FRAMES, 6, 8)), [{"min_cosine": 0.9}]),
    "boxes": Subject("detection", boxes, [{"min_precision": 0.5}, {"min_mean_iou": 0.5}], noisy_boxes),
    "pixels": Subject("segmentation", blobs, [{"min_pixel_agreement": 0.2}], quantization=0.01),
    "vectors": Subject("embedding", lambda rng: rng.normal(size=(FRAMES, 48)), [{"max_norm_ratio": 2}]),
    "close vectors": Subject(
        "embedding", lambda rng: 1 + 0.03 * rng.normal(size=(FRAMES, 48)), [{"min_mean_cosine": 0.9}]
    ),
}


def damages(values, task, rng):
    def with_frames(frames, replacement):
        changed = values.copy()
        changed[frames] = replacement
        return changed

    some = rng.choice(np.arange(1, FRAMES), FRAMES // 10, replace=False)
    half = values.copy()
    half[:, : values.shape[1] // 2] = 0
    found = {
        "zeroed": np.zeros_like(values),
        "constant": np.repeat(values[:1], FRAMES, axis=0),
        "stale": np.roll(values, 1, axis=0),
        "shuffled": values[rng.permutation(FRAMES)],
        "some frames zeroed": with_frames(some, 0),
        "some frames stale": with_frames(some, values[some - 1]),
        "half of each frame lost": half,
    }
    if task != "segmentation":  # which takes each pixel's best class, whatever the scale
        found["scaled"] = values * ([0.5] * 5 + [1] if task == "detection" else 0.5)
    return found


def identity_model(path, shape):
    ports = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, *shape])] for name in ("x", "output")]
    graph = helper.make_graph([helper.make_node("Identity", ["x"], ["output"])], "identity", *ports)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow), pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", SUBJECTS)
def test_no_damage_passes_and_harmless_noise_does(store, name, seed):
    subject, rng = SUBJECTS[name], np.random.default_rng(seed)
    values = subject.make(rng)
    np.save("x.npy", np.float32(values))
    identity_model("model.onnx", values.shape[1:])
    xcheck.run("model.onnx", "x.npy", task=subject.task, name="reference")
    xcheck.calibrate("reference")

    def port(label, outputs):
        return store(label, np.float32(outputs), like="reference")

    rounded = port("rounded", subject.noisy(values, rng, 1e-7))
    accepted, quantized = (port(label, subject.noisy(values, rng, subject.quantization)) for label in "ab")
    verdicts = [({}, rounded), ({"calibrated": True}, rounded), ({"baseline": accepted}, quantized)]
    verdicts += [({"policy": {"gates": gates}}, quantized) for gates in subject.narrow_gates]
    for options, harmless in verdicts:
        result = xcheck.compare("reference", harmless, **options)
        assert result.passed, result.reasons
    damaged = [port(label, outputs) for label, outputs in damages(values, subject.task, rng).items()]
    passes = [
        (broken.name, "baseline" if "baseline" in options else options)
        for broken in damaged
        for options, _ in verdicts
        if xcheck.compare("reference", broken, show=0, **options).passed
    ]
    assert not passes
