"""Plants the trials whose fault is in a model or its runtime. They use the subject as ONNX, in float and in int8."""

import importlib.util
import itertools
from functools import cached_property

import numpy as np
import onnx

from scripts.faults import conversion, edits

_PRECISE = {"session.x64quantprecision": "1"}
_PROBED = 24  # frames show whether a fault has any effect


class _Forms:
    """The subject's sound ONNX files, each made when it is first needed."""

    def __init__(self, bench):
        self.bench, self.subject, self.frames = bench, bench.subject, bench.subject.values()
        self._probed = self.frames[:_PROBED] if self.subject.is_slow else self.frames[::5]

    @cached_property
    def float(self):
        published = self.subject.model("float.onnx")
        if published.exists():
            return published
        return self.save(conversion.to_onnx(self.subject.model(self.subject.reference)), "float")

    @cached_property
    def int8(self):
        if self.subject.quantized.endswith(".onnx"):
            return self.subject.model(self.subject.quantized)
        return self.save(self.quantized(onnx.load(self.float)), "int8")

    @cached_property
    def reference(self):
        return self.bench.reference if self.subject.reference.endswith(".onnx") else self.bench.run(self.float)

    @cached_property
    def sound(self):
        return {kind: self.probe(onnx.load(getattr(self, kind))) for kind in ("float", "int8")}

    @cached_property
    def noise(self):
        """How far sound quantization moves the outputs."""
        return self.subject.distance(*self.sound.values())

    def kinds(self, rng):
        return [(kind, getattr(self, kind)) for kind in rng.permutation(["float", "int8"]).tolist()]

    def shows(self, model, kind):
        return self.moved(model, kind) > self.noise / (1 if kind == "int8" else 100)

    def moved(self, model, kind):
        return self.subject.distance(self.probe(model), self.sound[kind])

    def quantized(self, model, **options):
        return conversion.quantized(model, self.frames, **{"float_outputs": self.subject.is_detector, **options})

    def probe(self, model, *level, **settings):
        (outputs,) = edits.run_directly(model, self._probed, *level, **settings).values()
        return self.subject.decoded(outputs)

    def outputs(self, model, *level):
        (outputs,) = edits.run_directly(model, self.frames, *level).values()
        return outputs

    def save(self, model, name):
        onnx.save(model, self.bench.folder / f"{name}.onnx")
        return self.bench.folder / f"{name}.onnx"

    def run(self, model, name, **options):
        return self.bench.run(self.save(model, name), **options)


def model_trials(bench, is_wanted):
    if bench.subject.output in ("map", "boxes"):  # these two have no ONNX form
        return
    forms = _Forms(bench)
    for row, plant in _PLANTS.items():
        ports = plant(forms, bench.rng(row)) if is_wanted(row) else ()
        for kind, port, reference in itertools.islice(ports, 1 if bench.subject.is_slow else None):
            yield bench.trial(row, kind, [row] * (row != "healthy"), port, reference)


def _healthy(forms, rng):
    if not forms.subject.quantized.endswith(".onnx"):
        yield "int8 ONNX, run", forms.bench.run(forms.int8), forms.reference
        outputs = forms.outputs(forms.quantized(onnx.load(forms.float), float_outputs=True))
        yield "int8, float outputs", forms.bench.dump(outputs, forms.reference), forms.reference
        declared = forms.bench.dump(outputs, forms.reference, precision="int8")
        yield "int8, float outputs, declared", declared, forms.reference


def _layer(forms, rng):
    for kind, _ in forms.kinds(rng):
        model = edits.with_wrong_weights(forms.float, rng)
        if forms.moved(model, "float") > forms.noise * (kind == "int8"):
            port = forms.run(forms.quantized(model) if kind == "int8" else model, f"layer-{kind}")
            yield kind, port, forms.reference


def _nondeterminism(forms, rng):
    for (kind, path), repeat in zip(forms.kinds(rng), rng.permutation([1, 2]).tolist()):
        model = edits.with_random_noise(path, rng)
        if forms.shows(model, kind):
            yield kind, forms.run(model, f"noisy-{kind}", repeat=repeat), forms.reference


def _reference(forms, rng):
    for kind, path in forms.kinds(rng):
        model = edits.with_dropout(forms.float, rng)
        if forms.moved(model, "float") > forms.noise * (kind == "int8"):
            reference = forms.run(model, f"training-{kind}")
            yield kind, forms.bench.dump(forms.outputs(onnx.load(path)), reference), reference


def _batch_dependence(forms, rng):
    for kind, path in forms.kinds(rng) if forms.subject.output in ("probabilities", "logits", "tensor") else ():
        model = edits.with_batch_statistics(path, rng)
        mixed, alone = (edits.run_directly(model, forms.frames[:_PROBED], batch=size) for size in (4, 1))
        if forms.subject.distance(*mixed.values(), *alone.values()) > forms.noise * (kind == "int8"):
            port = forms.run(model, f"batched-{kind}", batch_size=int(rng.choice([4, 6, 12])))
            yield kind, port, forms.reference


def _overflow(forms, rng):
    sound, narrow = edits.with_large_activations(forms.float, rng, forms.frames[::5])
    outputs = forms.outputs(narrow, "ORT_DISABLE_ALL")
    if not np.isfinite(outputs).all():  # a ReLU or a ReLU6 may absorb the infinities
        reference = forms.run(sound, "large")
        yield "float16", forms.bench.dump(outputs, reference), reference


def _fusion(forms, rng):
    for kind, path in forms.kinds(rng):
        model = edits.with_two_roundings(path, rng)
        moved = forms.subject.distance(*(forms.probe(model, f"ORT_{level}_ALL") for level in ("ENABLE", "DISABLE")))
        if moved > forms.noise:  # until onnxruntime mends it
            name = f"fused-{kind}"
            yield kind, forms.run(model, name), forms.run(model, name, options={"optimization": "none"})


def _rounding_mode(forms, rng):
    """Against the sound int8 model, where one op floors; against the float one, where all do."""
    if not conversion.is_transformer(onnx.load(forms.float)):
        for is_everywhere in rng.permutation([False, True]):
            model = edits.with_flooring(forms.int8, rng, is_everywhere)
            if forms.moved(model, "int8") > forms.noise * is_everywhere:
                reference = forms.reference if is_everywhere else forms.bench.run(forms.int8)
                yield "int8", forms.run(model, f"flooring-{'all' if is_everywhere else 'one'}"), reference


def _coarse_quantization(forms, rng):
    models = {"per-tensor": onnx.load(forms.float), "unlike": edits.with_unlike_channels(forms.float, rng)}
    for name, model in models.items():
        port = forms.quantized(model, per_channel=False)
        if forms.moved(port, "float") > 3 * forms.noise:
            yield "int8", forms.run(port, f"{name}-int8"), forms.run(model, name)


def _output_order(forms, rng):
    if forms.subject.output == "probabilities":
        model = edits.with_two_outputs(forms.float)
        reference = forms.run(model, "two", task="tensor")
        for kind, port in {"float": model, "int8": forms.quantized(model)}.items():
            outputs = edits.run_directly(port, forms.frames)
            yield kind, forms.bench.dump(dict(zip(outputs, reversed(outputs.values()))), reference), reference


def _saturation(forms, rng):
    """Only a CPU without VNNI saturates, so each port is first checked against its precise mode."""
    if not edits.cpu_saturates():
        return
    bench, model = forms.bench, forms.quantized(onnx.load(forms.float), weights="QInt8")
    if forms.subject.distance(forms.probe(model), forms.probe(model, **_PRECISE)) > 2 * forms.noise:
        yield "int8", forms.run(model, "signed"), forms.reference
    if importlib.util.find_spec("openvino") and bench.subject.name == "resnet8":
        yield "int8, OpenVINO", bench.run(bench.subject.model(bench.subject.quantized), runtime="openvino"), None


_PLANTS = {
    "healthy": _healthy,
    "layer": _layer,
    "overflow": _overflow,
    "fusion": _fusion,
    "saturation": _saturation,
    "nondeterminism": _nondeterminism,
    "reference": _reference,
    "batch-dependence": _batch_dependence,
    "rounding-mode": _rounding_mode,
    "coarse-quantization": _coarse_quantization,
    "output-order": _output_order,
}
