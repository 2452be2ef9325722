"""Per-op timings: statistics, a tree in which no time is counted twice, and what ops' names have in common."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from xcheck.records.errors import InputError
from xcheck.records.timing import MAX_EVENTS, OpSamples, Role, Statistics

_MOST_SAMPLES = 1000  # stored per event
_MOST_SAMPLES_IN_ALL = 1_000_000
_DEEPEST = 64
_SCALED = ("avg", "p10", "p50", "p90", "min", "max", "std")
# The first that fits wins. They are matched against a type's letters and digits, in lower case.
_FAMILIES = {
    "deconvolution": r"deconv|convtranspose|transposeconv|convolutionbackprop",
    "convolution": r"conv(?!ert)",
    "matmul": r"gemm|matmul|fullyconnected|matrixmultiply|^(addmm|linear|mm|bmm|dense)$",
    "maxpool": r"maxpool",
    "averagepool": r"(average|avg)pool|^pooling|^(reduce)?mean",
    "softmax": r"^(qlinear)?softmax",
    "activation": r"^(relu6?|clamp|clip|hardtanh|activation)$",
    "sigmoid": r"^(sigmoid|logistic)$",
    "add": r"^(qlinear)?add(ition)?$",
    "multiply": r"^(qlinear)?mul(tiply|tiplication)?$",
    "concatenate": r"concat|^cat$",
    "transpose": r"^(transpose|permute)",
    "reshape": r"reshape|^(flatten|squeeze|unsqueeze|expanddims|view)",
    "dequantize": r"^dequantize",
    "quantize": r"^quantize",
}
_DECORATIONS = re.compile(r"(_token_\d+(_\d+)?)?([: ]OpId_\d+.*)?$|(_nchwc|/WithoutBiases)$")
_TYPE_IN_NAME = re.compile(r"(?:^|[/_])([A-Z][a-z][A-Za-z]*)(?:_\d+)*$")
_PARTITION = re.compile(r"delegate|edgetpu-custom-op|ethos-u|neutrongraph", re.IGNORECASE)
_TFLITE_NAME = re.compile(r"\[(.*)\]:\d+")


def _tidy(value: float) -> float:
    """Without the last digits, which a change of unit leaves behind."""
    return float(f"{value:.12g}")


def statistics_of(event: OpSamples) -> Statistics:
    if event.statistics:
        return event.statistics
    values = np.asarray(event.samples, np.float64)
    if len(values) == 1:
        only = float(values[0])
        return Statistics(only, only, only, only, only, only, None, 1)
    low, p10, p50, p90, high = np.percentile(values, [0, 10, 50, 90, 100]).tolist()
    return Statistics(float(values.mean()), p10, p50, p90, low, high, float(values.std(ddof=1)), len(values))


def average(event: OpSamples) -> float:
    return statistics_of(event).avg


def scaled(event: OpSamples, factor: float) -> OpSamples:
    known = statistics_of(event)
    changes = {name: _tidy(value * factor) for name in _SCALED if (value := getattr(known, name)) is not None}
    return dataclasses.replace(
        event,
        samples=tuple(_tidy(sample * factor) for sample in event.samples),
        statistics=dataclasses.replace(known, **changes),  # type: ignore[arg-type]
    )


def summarized(events: Sequence[OpSamples], source: object) -> tuple[OpSamples, ...]:
    """The events as they are stored: checked, with the statistics of all samples and an even choice of them."""
    _check(events, source)
    most = min(_MOST_SAMPLES, _MOST_SAMPLES_IN_ALL // max(len(events), 1))
    kept = []
    for event in events:
        count = len(event.samples)
        chosen = event.samples if count <= most else tuple(event.samples[i * count // most] for i in range(most))
        kept.append(scaled(dataclasses.replace(event, samples=chosen, statistics=statistics_of(event)), 1))
    return tuple(kept)


def _check(events: Sequence[OpSamples], source: object) -> None:
    if len(events) > MAX_EVENTS:
        raise InputError(f"{source} holds more than the limit of {MAX_EVENTS:,} distinct events. Profile one model.")
    parents = {event.id: event.parent for event in events}
    if len(parents) < len(events):
        raise InputError(f"{source} gives two events the same id. Each needs its own.")
    for event in events:
        values = np.asarray(event.samples or ([event.statistics.avg] if event.statistics else []), np.float64)
        if not (len(values) and np.isfinite(values).all() and values.min() >= 0):
            raise InputError(f"{source} has no valid duration for {event.name!r}. Record the profile again.")
        if event.unit not in ("us", "cycles") or event.phase not in ("load", "execute"):
            raise InputError(f"{source} must give {event.name!r} the unit us or cycles, and the phase load or execute.")
        ancestor, depth = event.parent, 0
        while ancestor in parents and depth < _DEEPEST:
            ancestor, depth = parents[ancestor], depth + 1
        if ancestor is not None:
            raise InputError(f"{source} nests {event.name!r} in a missing event, or too deeply. Record it again.")


def added(events: Sequence[OpSamples]) -> OpSamples:
    """Events of one unit as one. Percentiles do not add up, so they come from the samples or stay unknown."""
    if len(events) == 1:
        return events[0]
    total = _tidy(sum(map(average, events)))
    if len({len(event.samples) for event in events}) > 1 or not events[0].samples:
        return dataclasses.replace(events[0], samples=(), statistics=Statistics(total))
    samples = tuple(np.sum([event.samples for event in events], axis=0).tolist())
    together = dataclasses.replace(events[0], samples=samples, statistics=None)
    known = statistics_of(together)
    if len(samples) != statistics_of(events[0]).count:  # thinned, so the extremes may be among those left out
        known = dataclasses.replace(known, min=None, max=None)
    return dataclasses.replace(together, statistics=dataclasses.replace(known, avg=total))


class Tree:
    """`ops` are the innermost events of an inference: they alone may be added to one another."""

    def __init__(self, events: Iterable[OpSamples]) -> None:
        self.events = tuple(events)
        self.by_id = {event.id: event for event in self.events}
        self._details = {event.id for event in self.events if any(e.detail for e in self.lineage(event))}
        self.children: dict[str | None, list[OpSamples]] = defaultdict(list)
        counted = [event for event in self.events if event.phase == "execute" and event.id not in self._details]
        for event in counted:
            self.children[event.parent].append(event)
        self.ops = [event for event in counted if event.id not in self.children]
        self._counted = counted
        self.units = [unit for unit in ("us", "cycles") if any(event.unit == unit for event in counted)]

    def lineage(self, event: OpSamples) -> list[OpSamples]:
        """The event, its parent, and so on."""
        line = [event]
        while line[-1].parent is not None:
            line.append(self.by_id[line[-1].parent])
        return line

    def role(self, event: OpSamples) -> Role:
        if event.id in self._details:
            return "detail"
        return "load" if event.phase == "load" else "enclosing" if event.id in self.children else "op"

    def outermost(self, unit: str) -> list[OpSamples]:
        return [e for e in self._counted if e.unit == unit and all(p.unit != unit for p in self.lineage(e)[1:])]

    def innermost(self, unit: str) -> list[OpSamples]:
        """The ops in that unit, and the events whose ops are all counted in another."""
        of_unit = [event for event in self._counted if event.unit == unit]
        enclosing = {parent.id for event in of_unit for parent in self.lineage(event)[1:]}
        return [event for event in of_unit if event.id not in enclosing]


def family(op_type: str) -> str:
    """One word for the types that do the same work, such as Conv, CONV_2D and aten.convolution.default."""
    bare = op_type.split(".")[1] if op_type.count(".") >= 2 else op_type.partition(" (")[0]
    letters = re.sub(r"[^a-z0-9]", "", bare.lower())
    return next((name for name, pattern in _FAMILIES.items() if re.search(pattern, letters)), letters)


def types_in_name(name: str) -> tuple[str, ...]:
    """For sources that hold no types. Exporters name a node after its own: Conv_0, /layer1/Relu."""
    parts = (_TYPE_IN_NAME.search(_DECORATIONS.sub("", part)) for part in name.split(" + "))
    return tuple(found[1] for found in parts if found)


def is_partition(op: OpSamples) -> bool:
    """Whether the op is a whole piece of the graph, which a delegate ran without timing its insides."""
    if op.name == "DELEGATE_CALL" or (op.delegated and "ExecutionProvider_" in op.name):
        return True
    return bool(op.op_types and _PARTITION.search(op.op_types[0]))


def name_keys(op: OpSamples) -> set[str]:
    """The names of the model's nodes and tensors that the op mentions, without what tools add to them."""
    keys = set()
    for name in (op.name, *op.aliases):
        outputs = _TFLITE_NAME.fullmatch(name)
        parts = re.split(r",\s|\t ?", outputs[1]) if outputs else [name]
        if not name.startswith("Reformatting "):  # TensorRT's copies are named after the layer that they serve
            parts += [piece for part in parts for piece in re.split(r" \+ | \|\| ", part)]
        keys |= {re.sub(r"\W", "_", _DECORATIONS.sub("", part)) for part in parts}
    return keys - {""}
