"""Trials whose fault is in the port's model or runtime. They use the subject as ONNX, in float and in 8 bits."""

import importlib.util
from functools import cached_property

import numpy as np
import onnx

from scripts.faults import conversion, edits

_PRECISE = {"session.x64quantprecision": "1"}
_PROBED = slice(None, None, 5)  # the frames that show whether a fault has any effect


class _Forms:
    """The subject's sound ONNX files, each made when it is first needed."""

    def __init__(self, bench):
        self.bench, self.frames = bench, bench.subject.values()

    @cached_property
    def float(self):
        published = self.bench.subject.model("float.onnx")
        if published.exists():
            return published
        return self.save(conversion.to_onnx(self.bench.subject.model(self.bench.subject.reference)), "float")

    @cached_property
    def both(self):
        return {"float": self.float, "8-bit": self.save(self.quantized(onnx.load(self.float)), "8-bit")}

    @cached_property
    def reference(self):
        return self.bench.run(self.float)

    @cached_property
    def noise(self):
        """How far sound quantization moves the outputs."""
        return _distance(*(self.probe(onnx.load(path)) for path in self.both.values()))

    def quantized(self, model, **options):
        return conversion.quantized(model, self.frames, self.bench.folder, **options)

    def probe(self, model, *level, **settings):
        (outputs,) = edits.run_directly(model, self.frames[_PROBED], *level, **settings).values()
        return outputs

    def save(self, model, name):
        onnx.save(model, self.bench.folder / f"{name}.onnx")
        return self.bench.folder / f"{name}.onnx"

    def run(self, model, name, **options):
        return self.bench.run(self.save(model, name), **options)


def model_trials(bench, is_wanted):
    forms = _Forms(bench)
    for row, plant in _PLANTS.items():
        for kind, port, reference in plant(forms, bench.rng(row)) if is_wanted(row) else ():
            yield bench.trial(row, kind, [row] * (row != "healthy"), port, reference)


def _distance(one, other):
    return np.abs(one - other).mean()


def _healthy(forms, rng):
    yield "8-bit ONNX, run", forms.bench.run(forms.both["8-bit"]), forms.reference


def _layer(forms, rng):
    model = edits.with_wrong_weights(forms.float, rng)
    yield "float", forms.run(model, "layer"), forms.reference
    model = edits.with_wrong_weights(forms.float, rng)
    if _distance(forms.probe(model), forms.probe(onnx.load(forms.float))) > forms.noise:
        yield "8-bit", forms.run(forms.quantized(model), "layer8"), forms.reference


def _nondeterminism(forms, rng):
    for (kind, path), repeat in zip(forms.both.items(), rng.permutation([1, 2]).tolist()):
        model = edits.with_random_noise(path, rng)
        if kind == "float" or _distance(forms.probe(model), forms.probe(onnx.load(path))) > forms.noise:
            yield kind, forms.run(model, f"noisy-{kind}", repeat=repeat), forms.reference


def _overflow(forms, rng):
    sound, narrow = edits.with_large_activations(forms.float, rng, forms.frames[_PROBED])
    (outputs,) = edits.run_directly(narrow, forms.frames, "ORT_DISABLE_ALL").values()
    if not np.isfinite(outputs).all():  # a ReLU or a ReLU6 may absorb the infinities
        reference = forms.run(sound, "large")
        yield "float16", forms.bench.dump(outputs, reference), reference


def _fusion(forms, rng):
    for kind, path in forms.both.items():
        model = edits.with_two_roundings(path, rng)
        moved = _distance(*(forms.probe(model, f"ORT_{level}_ALL") for level in ("ENABLE", "DISABLE")))
        if moved > forms.noise:  # until onnxruntime mends it
            name = f"fused-{kind}"
            yield kind, forms.run(model, name), forms.run(model, name, options={"optimization": "none"})


def _output_order(forms, rng):
    if forms.bench.subject.output == "probabilities":
        model = edits.with_two_outputs(forms.float)
        reference = forms.run(model, "two", task="tensor")
        for kind, port in {"float": model, "8-bit": forms.quantized(model)}.items():
            outputs = edits.run_directly(port, forms.frames)
            yield kind, forms.bench.dump(dict(zip(outputs, reversed(outputs.values()))), reference), reference


def _saturation(forms, rng):
    """Only a CPU without VNNI saturates, so each port is first checked against its precise mode."""
    bench, model = forms.bench, forms.quantized(onnx.load(forms.float), weights="QInt8")
    if _distance(forms.probe(model), forms.probe(model, **_PRECISE)) > 2 * forms.noise:
        yield "8-bit", forms.run(model, "signed"), forms.reference
    if importlib.util.find_spec("openvino") and bench.subject.name == "resnet8" and edits.cpu_saturates():
        yield "8-bit, OpenVINO", bench.run(bench.subject.model(bench.subject.quantized), runtime="openvino"), None


_PLANTS = {
    "healthy": _healthy,
    "layer": _layer,
    "overflow": _overflow,
    "fusion": _fusion,
    "saturation": _saturation,
    "nondeterminism": _nondeterminism,
    "output-order": _output_order,
}
