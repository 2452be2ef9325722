"""Plants the trials whose port is only a dump of outputs, as from a closed device."""

import bisect
import dataclasses
import itertools
import zlib
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

import xcheck
from scripts.faults.planting import FAULTS, PAIRS, SEEN_IN_CLASSES, Port, faint_faults, pick
from scripts.faults.subjects import Device

_OTHER_KERNELS = "BUILTIN_WITHOUT_DEFAULT_DELEGATES"
_PAIRS_PER_PORT = 2
_LEAST_NOISE = 1e-4
_FAINT_SUBJECTS, _FAINT_FRAMES = ("resnet8", "mobilenet-v1"), 300
_FAINT_LEAST, _FAINT_AIM, _FAINT_MOST = 0.05, 0.1, 0.2


@dataclass(frozen=True)
class Trial:
    row: str  # of the table
    model: str
    kind: str  # of port; it starts with float or int8
    planted: list[str]  # empty for a healthy port
    reference: str  # the experiments' names
    port: str
    detail: str = ""


class Bench:
    """One subject's reference, in a repo of its own."""

    def __init__(self, subject, folder, seed):
        self.subject, self.folder, self.seed, self._numbers = subject, folder, seed, itertools.count()
        self.repo, self.data = folder / "xcheck.db", subject.write_data(folder / f"data-{subject.frames}")
        self.reference = self.run(subject.model(subject.reference))

    @cached_property
    def ports(self):
        """A sound port of each kind."""
        subject = self.subject
        if subject.reference == subject.quantized:
            devices = {"int8": Device(subject.model(subject.quantized), _OTHER_KERNELS)}
        else:
            devices = {"float": Device(subject.model(subject.reference))}
            devices["int8"] = Device(subject.model(subject.quantized))
        return {kind: (device, Port(subject, device).raw()) for kind, device in devices.items()}

    @cached_property
    def truth(self):
        return self.subject.decoded(Device(self.subject.model(self.subject.reference))(self.subject.values()))

    def port(self, kind, **stages):
        return Port(self.subject, *self.ports[kind], **stages)

    def rng(self, *words):
        return np.random.default_rng([self.seed, zlib.crc32(repr((self.subject.name, words)).encode())])

    def run(self, model, **options):
        options = {"preprocess": self.subject.preprocess, **self.subject.options, **options}
        return xcheck.run(model, self.data, name=self._name(), repo=self.repo, **options).name

    def dump(self, outputs, like=None, **options):
        if self.subject.output == "boxes":
            parts = (outputs[..., :4], outputs[..., 5], outputs[..., 4], np.float32(outputs.any(axis=2).sum(axis=1)))
            outputs = dict(zip((output["name"] for output in self.ports["int8"][0].outputs), parts))
        path = self.folder / ("dump.npz" if isinstance(outputs, dict) else "dump.npy")
        np.savez(path, **outputs) if isinstance(outputs, dict) else np.save(path, outputs)
        port = xcheck.import_results(path, like=like or self.reference, name=self._name(), repo=self.repo, **options)
        path.unlink()
        return port.name

    def trial(self, row, kind, planted, port, reference=None, detail=""):
        return Trial(row, self.subject.name, kind, list(planted), reference or self.reference, port, detail)

    def _name(self):
        return f"n{self.subject.frames}-{next(self._numbers)}"


def dumped_trials(bench, is_wanted):
    sound = {kind: bench.port(kind).outputs() for kind in bench.ports}
    noise = {kind: bench.subject.distance(outputs, bench.truth) for kind, outputs in sound.items()}

    def shows(kind, outputs):
        if outputs.shape != sound[kind].shape:
            return True
        with np.errstate(all="ignore"):
            return not bench.subject.distance(outputs, sound[kind]) <= max(noise[kind], _LEAST_NOISE)

    for row, plans, most in _plans(bench):
        if is_wanted(row):
            trials = (_planted(bench, row, kind, faults, shows) for kind, faults in plans)
            yield from itertools.islice(filter(None, trials), 1 if bench.subject.is_slow else most)


def _plans(bench):
    """Each row, the ports that it may get in a random order, and how many of them at most."""
    rows = {cause: ([{cause: fault} for fault in faults], None) for cause, faults in FAULTS.items()}
    rows["two causes"] = [{cause: FAULTS[cause][0] for cause in pair} for pair in PAIRS], 2 * _PAIRS_PER_PORT
    if bench.subject.is_classifier and bench.truth.shape[1] > 2:
        for row in ("top-k only", "class ids only"):
            rows[row] = [{cause: FAULTS[cause][0]} for cause in SEEN_IN_CLASSES], 2
    for row, (choices, most) in rows.items():
        plans = list(itertools.product(bench.ports, choices))
        yield row, [plans[index] for index in bench.rng(row).permutation(len(plans))], most


def _planted(bench, row, kind, faults, shows):
    """A trial, if each fault applies and alone moves the outputs further than the port's own quantization does."""
    for group in [[fault] for fault in faults.values()] + [faults.values()] * (len(faults) > 1):
        port = bench.port(kind)
        if any(fault(port, bench.rng(row, kind, fault.__name__)) is False for fault in group):
            return None
        outputs = port.outputs()
        if not shows(kind, outputs):
            return None
    rng, notes = bench.rng(row, kind, *(fault.__name__ for fault in faults.values()), "recording"), []
    options = {"keep": "top-k"} if row == "top-k only" else {}
    if row == "class ids only" or (bench.subject.output == "map" and not port.needs_scores and rng.random() < 0.7):
        outputs, notes = outputs.argmax(axis=-1).astype(np.int32), ["classes"]
    if kind == "int8":
        options |= pick(rng, {}, {"precision": "int8"})
    settings = [f"{key}={value}" for key, value in (port.loading | port.decoding | options).items()]
    detail = " ".join([fault.__name__ for fault in faults.values()] + settings + notes)
    return bench.trial(row, kind, faults, bench.dump(outputs, **options), detail=detail)


def faint_trials(bench, is_wanted):
    """Faults that add about a tenth to an int8 port's distance from the reference."""
    if not is_wanted("faint") or bench.subject.name not in _FAINT_SUBJECTS:
        return
    bench = Bench(dataclasses.replace(bench.subject, frames=_FAINT_FRAMES), bench.folder, bench.seed)
    noise = bench.subject.distance(bench.port("int8").outputs(), bench.truth)
    for cause, forms in faint_faults(bench.subject, bench.rng("faint")):
        added, outputs = _nearest_to_aim(bench, forms, noise)
        if _FAINT_LEAST <= added <= _FAINT_MOST:
            yield bench.trial("faint", "int8", [cause], bench.dump(outputs, precision="int8"), detail=f"+{added:.0%}")


def _nearest_to_aim(bench, forms, noise):
    @cache
    def measured(index):
        outputs = bench.port("int8", **forms[index]).outputs()
        return bench.subject.distance(outputs, bench.truth) / noise - 1, outputs

    above = bisect.bisect(range(len(forms) - 1), _FAINT_AIM, key=lambda index: measured(index)[0])
    return min(measured(max(above - 1, 0)), measured(above), key=lambda found: abs(found[0] - _FAINT_AIM))


def healthy_trials(bench, is_wanted):
    if not is_wanted("healthy"):
        return
    subject = bench.subject
    model, quantized = subject.model(subject.reference), subject.model(subject.quantized)

    def healthy(kind, port, reference=None):
        return bench.trial("healthy", kind, [], port, reference)

    if model != quantized:
        outputs = subject.decoded(Device(model, _OTHER_KERNELS)(subject.values()))
        yield healthy("float", bench.dump(outputs))
        yield healthy("float16", bench.dump(outputs.astype(np.float16)))
    outputs = subject.decoded(Device(quantized, _OTHER_KERNELS)(subject.values()))
    dumped = bench.dump(outputs)
    yield healthy("int8", dumped)
    yield healthy("int8, declared", bench.dump(outputs, precision="int8"))
    own = bench.reference
    if model != quantized:
        own = bench.run(quantized)
        yield healthy("int8, run", own)
        yield healthy("int8 kernels", dumped, own)
    if not subject.is_slow or model == quantized:
        yield healthy("int8 kernels, run", bench.run(quantized, options={"kernels": "builtin"}), own)
    if subject.is_classifier:
        yield healthy("int8, top-k", bench.dump(outputs, keep="top-k"))
    if subject.is_classifier or subject.output == "map":
        yield healthy("int8, class ids", bench.dump(outputs.argmax(axis=-1).astype(np.int32)))
