"""Trials whose port is only a dump of outputs, as from a closed device."""

import zlib
from dataclasses import dataclass

import numpy as np

import xcheck
from scripts.faults.planting import FAULTS, ON_INPUTS, PAIRS, UNEXPLAINABLE, Port, pick
from scripts.faults.subjects import Device

HEALTHY = frozenset(("none", "rounding", "quantization"))
_PAIRS_PER_PORT = 2


@dataclass(frozen=True)
class Trial:
    row: str  # of the table
    model: str
    port: str
    planted: frozenset[str]  # empty for a healthy port
    result: object

    @property
    def found(self):
        return {finding.cause for finding in self.result.findings}

    @property
    def confirmed(self):
        return {finding.cause for finding in self.result.findings if finding.confirmed}

    @property
    def is_named(self):
        return self.planted <= self.found and self.result.cause in (self.planted or HEALTHY)

    @property
    def is_wrong(self):
        """A cause that was not planted is confirmed. For a broken port, that includes a clean bill of health."""
        return bool(self.confirmed - (self.planted or HEALTHY))


class Bench:
    """One subject's reference, in a repo of its own."""

    def __init__(self, subject, folder, seed):
        self.subject, self.folder, self.seed = subject, folder, seed
        self.repo, self.data = folder / "xcheck.db", subject.write_data(folder)
        self.reference = self.run(subject.model(subject.reference))

    def rng(self, *words):
        return np.random.default_rng([self.seed, zlib.crc32(repr((self.subject.name, words)).encode())])

    def run(self, model, **options):
        task = "tensor" if self.subject.output == "tensor" else None
        options = {"preprocess": self.subject.preprocess, "task": task, **options}
        return xcheck.run(model, self.data, repo=self.repo, **options)

    def dump(self, outputs, like=None, **options):
        path = self.folder / ("dump.npz" if isinstance(outputs, dict) else "dump.npy")
        np.savez(path, **outputs) if isinstance(outputs, dict) else np.save(path, outputs)
        return xcheck.import_results(path, like=like or self.reference, repo=self.repo, **options)

    def trial(self, row, kind, planted, port, reference=None):
        result = xcheck.explain(reference or self.reference, port, repo=self.repo)
        return Trial(row, self.subject.name, kind, frozenset(planted), result)


def dumped_trials(bench, is_wanted):
    subject = bench.subject
    devices = {"float": Device(subject.model(subject.reference)), "8-bit": Device(subject.model(subject.quantized))}
    sound = {kind: Port(subject, device).outputs() for kind, device in devices.items()}
    for kind, device in devices.items():
        noise = np.abs(sound[kind] - sound["float"]).mean()
        for row, faults, planted in _plans(bench.rng(kind)):
            if is_wanted(row) and _all_show(bench, device, faults, sound[kind], noise, (row, kind)):
                port = Port(subject, device)
                for fault in faults:
                    fault(port, bench.rng(row, kind, fault.__name__))
                outputs, options = _recorded(port.outputs(), row)
                if outputs is not None:
                    yield bench.trial(row, kind, planted, bench.dump(outputs, **options))


def _plans(rng):
    for cause, fault in FAULTS.items():
        yield cause, [fault], [cause]
    for index in rng.permutation(len(PAIRS))[:_PAIRS_PER_PORT]:
        yield "two causes", [FAULTS[cause] for cause in PAIRS[index]], PAIRS[index]
    for row in ("top-k only", "class ids only"):
        fault = pick(rng, *ON_INPUTS, FAULTS["frame-shift"], FAULTS["class-offset"])
        yield row, [fault], [fault.__name__.replace("_", "-")]
    yield "unknown", [pick(rng, *UNEXPLAINABLE)], ["unknown"]


def _all_show(bench, device, faults, sound, noise, words):
    """Whether each fault applies, and alone moves the outputs further than quantization does."""
    for fault in faults:
        port = Port(bench.subject, device)
        if fault(port, bench.rng(*words, fault.__name__)) is False:
            return False
        outputs = port.outputs()
        with np.errstate(all="ignore"):
            if outputs.shape == sound.shape and np.abs(outputs - sound).mean() <= noise:
                return False
    return True


def _recorded(outputs, row):
    if row.endswith("only") and not 2 < outputs.shape[1] != 640:
        return None, {}
    if row == "class ids only":
        return outputs.argmax(axis=1), {}
    return outputs, {"keep": "top-k"} if row == "top-k only" else {}


def healthy_trials(bench, is_wanted):
    if not is_wanted("healthy"):
        return
    subject = bench.subject
    model, quantized = subject.model(subject.reference), subject.model(subject.quantized)
    builtin = "BUILTIN_WITHOUT_DEFAULT_DELEGATES"
    outputs = Device(model, builtin)(subject.values())
    yield bench.trial("healthy", "float", [], bench.dump(outputs))
    yield bench.trial("healthy", "float16", [], bench.dump(outputs.astype(np.float16)))
    outputs = Device(quantized, builtin)(subject.values())
    yield bench.trial("healthy", "8-bit", [], bench.dump(outputs))
    own = bench.run(quantized)
    yield bench.trial("healthy", "8-bit, run", [], own)
    yield bench.trial("healthy", "8-bit kernels", [], bench.dump(outputs), own)
    yield bench.trial("healthy", "8-bit kernels, run", [], bench.run(quantized, options={"kernels": "builtin"}), own)
    if subject.output != "tensor":
        yield bench.trial("healthy", "8-bit, top-k", [], bench.dump(outputs, keep="top-k"))
        yield bench.trial("healthy", "8-bit, class ids", [], bench.dump(outputs.argmax(axis=1)))
