"""Trials whose fault is in the port's model or runtime. They need the subject as ONNX."""

import importlib.util

import numpy as np
import onnx

from scripts.faults import edits

_PRECISE = {"session.x64quantprecision": "1"}


def model_trials(bench, is_wanted):
    path = bench.subject.model("float.onnx")
    for cause, plant in _PLANTS.items() if path.exists() else ():
        if is_wanted(cause):
            for kind, port, reference in plant(bench, path, bench.rng(cause)):
                yield bench.trial(cause, kind, [cause], port, reference)


def _run(bench, model, name, **options):
    onnx.save(model, bench.folder / f"{name}.onnx")
    return bench.run(bench.folder / f"{name}.onnx", **options)


def _layer(bench, path, rng):
    for number in range(2):
        yield "float", _run(bench, edits.with_wrong_weights(path, rng), f"layer{number}"), bench.run(path)


def _nondeterminism(bench, path, rng):
    yield "float", _run(bench, edits.with_random_noise(path, rng), "noisy"), None
    yield "float, repeats", _run(bench, edits.with_random_noise(path, rng), "repeated", repeat=2), None


def _overflow(bench, path, rng):
    sound, narrow = edits.with_large_activations(path, rng, bench.subject.values())
    (outputs,) = edits.run_directly(narrow, bench.subject.values(), "ORT_DISABLE_ALL").values()
    if not np.isfinite(outputs).all():  # a ReLU6 may absorb the infinities
        reference = _run(bench, sound, "large")
        yield "float16", bench.dump(outputs, reference), reference


def _fusion(bench, path, rng):
    model, frames = edits.with_two_roundings(path, rng), bench.subject.values()[:8]
    (fused,), (plain,) = (
        edits.run_directly(model, frames, f"ORT_{level}_ALL").values() for level in ("ENABLE", "DISABLE")
    )
    if np.abs(fused - plain).max() > 0.01:  # until onnxruntime mends it
        yield "float", _run(bench, model, "fused"), _run(bench, model, "fused", options={"optimization": "none"})


def _output_order(bench, path, rng):
    model = edits.with_two_outputs(path)
    outputs, reference = edits.run_directly(model, bench.subject.values()), _run(bench, model, "two", task="tensor")
    yield "float", bench.dump(dict(zip(outputs, reversed(outputs.values()))), reference), reference


def _saturation(bench, path, rng):
    """Only a CPU without VNNI saturates, so each port is first checked against its precise mode."""
    model, frames = onnx.load(path.with_name("qdq.onnx")), bench.subject.values()
    (fast,), (precise,) = (edits.run_directly(model, frames, **settings).values() for settings in ({}, _PRECISE))
    if np.mean(fast.argmax(axis=1) != precise.argmax(axis=1)) > 0.15:
        yield "8-bit", bench.run(path.with_name("qdq.onnx")), None
    if importlib.util.find_spec("openvino") and bench.subject.name == "resnet8":
        port = bench.run(bench.subject.model(bench.subject.quantized), runtime="openvino")
        if edits.cpu_saturates():
            yield "8-bit, OpenVINO", port, None


_PLANTS = {
    "layer": _layer,
    "overflow": _overflow,
    "fusion": _fusion,
    "saturation": _saturation,
    "nondeterminism": _nondeterminism,
    "output-order": _output_order,
}
