"""Judges every pair, and undoes the pairs that turn out to stand for different things."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from xcheck.features.layers.executor import CannotRunError
from xcheck.features.layers.judge import Context, Fault, Habits, Residue, judge, jump, share, usual_leeway
from xcheck.features.layers.pairs import Pairs, TensorPair
from xcheck.features.layers.result import InputDifference
from xcheck.features.layers.sides import Point
from xcheck.features.layers.trial import LayerTrial
from xcheck.numerics.errors import difference, magnitude, relative_error, rms
from xcheck.records.frames import Progress
from xcheck.records.tensors import Array, Tensors, format_shape

_MEAN, _STD = np.array([0.485, 0.456, 0.406], np.float32), np.array([0.229, 0.224, 0.225], np.float32)
_MOST_MERGED = 12  # rounds of merging a bad layer with those after it
_MOST_DOUBTED = 4  # bad layers that get this second look


def mistakes(values: Array) -> Iterator[tuple[str, Array]]:
    """An input as the usual preprocessing mistakes would leave it."""
    for axis in (-1, 2) if values.ndim == 5 else ():
        if values.shape[axis] in (1, 3):
            yield from _image_mistakes(values, axis)
    yield "values 255 times as large", values * 255
    yield "values divided by 255", values / 255
    yield "values in -1..1 instead of 0..1", values * 2 - 1
    yield "values in 0..1 instead of -1..1", (values + 1) / 2
    yield "values in -1..1 instead of 0..255", values / 127.5 - 1
    yield "values in 0..255 instead of -1..1", (values + 1) * 127.5


def _image_mistakes(values: Array, axis: int) -> Iterator[tuple[str, Array]]:
    rows, columns = (2, 3) if axis == -1 else (3, 4)
    if values.shape[axis] == 3:
        yield "its channels reversed (BGR for RGB)", np.flip(values, axis)
        yield "another layout (NCHW for NHWC)", np.moveaxis(values, axis, 1 - axis).reshape(values.shape)
        mean, std = (vector if axis == -1 else vector[:, None, None] for vector in (_MEAN, _STD))
        yield "ImageNet's mean and deviation applied", (values - mean) / std
        yield "ImageNet's mean and deviation left out", values * std + mean
    yield "left and right swapped", np.flip(values, columns)
    yield "top and bottom swapped", np.flip(values, rows)
    if values.shape[rows] == values.shape[columns]:
        yield "rows and columns swapped", np.swapaxes(values, rows, columns)


def input_difference(pairs: Pairs, pair: TensorPair) -> InputDifference | None:
    """None where B's input is A's but for rounding and a little clipping."""
    own, theirs = pairs.own_values(pair), pairs.port_values(pair)
    first, second = pairs.a.precision(pair.a), pairs.b.precision(pair.b)
    rounding = 0.6 * (first.step + second.step) + max(first.epsilon, second.epsilon, 1e-5) * magnitude(own)
    error = relative_error(theirs, own)
    is_clipped = relative_error(second.clip(own), own) > 0.2
    if not is_clipped and rms(difference(first.clip(theirs), second.clip(own))) <= rounding:
        return None
    options = [("values clipped by its quantization range", own), *mistakes(own)]
    left, how = min((relative_error(theirs, second.clip(values)), how) for how, values in options)
    return InputDifference(pair.a.name, pair.b.name, error, how if left < 0.2 * min(error, 1) else None)


@dataclass(frozen=True)
class LayerFinding:
    pair: TensorPair
    error: float
    inherited: float
    residue: Residue | None = None  # None where A's ops could not be run
    excess: float = 0.0
    fault: Fault | None = None
    obstacle: str = ""  # why A's ops could not be run
    is_blind: bool = False  # its inputs are not finite

    @property
    def status(self) -> str:
        return "unchecked" if self.is_blind else "bad" if self.fault else "ok"


class Survey:
    """`context` is None where neither side has a graph."""

    def __init__(self, pairs: Pairs, context: Context | None, progress: Progress | None) -> None:
        self._progress = progress
        self.pairs, self.context, self.habits = pairs, context, Habits()
        at_inputs = [pair for pair in pairs if pair.a in pairs.a.inputs or pair.b in pairs.b.inputs]
        self._differences = {pair: found for pair in at_inputs if (found := input_difference(pairs, pair))}
        self.undone: list[TensorPair] = []  # bad at first sight, but the layers after them made up for it
        self.inferred: list[InputDifference] = []
        self.findings: dict[TensorPair, LayerFinding] = {}
        self._measure([pair for pair in pairs if pair not in at_inputs])
        self._reconsider_inputs()
        self._undo_false_pairs()

    @property
    def input_differences(self) -> list[InputDifference]:
        return [*self._differences.values(), *self.inferred]

    def bad(self) -> list[LayerFinding]:
        return [finding for finding in self.findings.values() if finding.fault]

    def accuse(self, pair: TensorPair, fault: Fault) -> None:
        self.findings[pair] = dataclasses.replace(self.findings[pair], fault=fault)

    def added(self, pair: TensorPair) -> float:
        """The whole error, for an input or a layer whose ops could not be run."""
        residue = self.findings[pair].residue if pair in self.findings else None
        return residue.added if residue else self._error(pair)

    def output_error(self) -> float:
        """The largest among the compared tensors that no other one is computed from, or that are outputs."""
        read = {source for pair in self.findings for source in self.earlier(pair)}
        outputs = self.pairs.b.outputs()
        return max((f.error for pair, f in self.findings.items() if pair not in read or pair.b in outputs), default=0.0)

    def _doubtful(self) -> list[LayerFinding]:
        return [finding for finding in self.findings.values() if finding.fault and not finding.fault.is_certain]

    def examine(self, pair: TensorPair, inputs: Tensors | None = None) -> LayerFinding:
        return self._judged(self._tried(pair, inputs))

    def _measure(self, layers: list[TensorPair]) -> None:
        tried = list(self._try_all(layers))
        is_quantized = any(self.pairs.b.precision(pair.b).is_quantized for pair in layers)
        if self.context and (leeway := usual_leeway(self._weighted(tried), is_quantized)):
            self.context = dataclasses.replace(self.context, leeway=leeway)
            tried = list(self._try_all(layers))
        self.habits = Habits.among(self._weighted(tried), sees_weights=self.pairs.b.graph is not None)
        for finding in tried:
            self.findings[finding.pair] = self._judged(finding)

    def _try_all(self, layers: list[TensorPair]) -> Iterator[LayerFinding]:
        for done, pair in enumerate(layers, 1):
            yield self._tried(pair)
            if self._progress:
                self._progress(done, len(layers))

    def _weighted(self, findings: list[LayerFinding]) -> list[Residue]:
        return [f.residue for f in findings if f.residue and self.pairs.span_a(f.pair.a).weighted]

    def _tried(self, pair: TensorPair, inputs: Tensors | None = None) -> LayerFinding:
        pairs = self.pairs
        found = LayerFinding(pair, pairs.error(pair), 0.0)
        earlier = self.earlier(pair)
        if any(self._is_poisoned(source) for source in earlier):
            return dataclasses.replace(found, inherited=math.inf, is_blind=True)
        if self.context is None:
            return found
        try:
            residue = LayerTrial(self.context, pair, inputs).residue()
        except CannotRunError as error:
            return dataclasses.replace(found, obstacle=str(error))
        return dataclasses.replace(found, inherited=residue.inherited, residue=residue)

    def _judged(self, finding: LayerFinding) -> LayerFinding:
        pairs, pair = self.pairs, finding.pair
        if finding.is_blind:
            return finding
        if finding.residue:
            excess, fault = judge(finding.residue, self.habits, check_range=self._may_blame_range(finding))
            return dataclasses.replace(finding, excess=excess, fault=fault)
        earlier = self.earlier(pair)
        errors = [self._error(source) for source in earlier]
        excess, inherited = jump(pairs, pair, earlier, errors), max(errors, default=0.0)
        fault = Fault(f"the error jumps from {share(inherited)} to {share(finding.error)}") if excess > 1 else None
        return dataclasses.replace(finding, inherited=inherited, excess=excess, fault=fault)

    def earlier(self, pair: TensorPair) -> list[TensorPair]:
        """The pairs that it reads, or without a graph, all that come before it."""
        pairs = self.pairs
        if pairs.a.graph is None:
            return list(pairs)[: list(pairs).index(pair)]
        return [pairs[point] for point in pairs.span_a(pair.a).sources if point in pairs]

    def _error(self, pair: TensorPair) -> float:
        if pair in self.findings:
            return self.findings[pair].error
        return self.pairs.error(pair)

    def _is_poisoned(self, pair: TensorPair) -> bool:
        if np.isfinite(self.pairs.b.captured[pair.b.tap]).all():
            return False
        return not math.isfinite(self._error(pair))

    def _may_blame_range(self, finding: LayerFinding) -> bool:
        """Not ahead of an activation, which cuts the same values off, and not where the inputs are far off."""
        point = finding.pair.a
        return self.pairs.a.block_of[point.name].end is point and finding.inherited < 0.2

    def _reconsider_inputs(self) -> None:
        """A bad first layer may have been fed something else, or have the preprocessing folded into its weights."""
        pairs = self.pairs
        for finding in self._doubtful():
            for point in pairs.span_a(finding.pair.a).sources:
                if point not in pairs.a.inputs or finding.residue is None:
                    continue
                if point not in pairs and (other := self._input_of_other_size(finding.pair)):
                    self.findings.pop(finding.pair, None)  # nothing is known of the ops up to here
                    shapes = " instead of ".join(format_shape(p.shape[1:]) for p in (other, point))
                    self.inferred.append(InputDifference(point.name, other.name, None, f"the shape {shapes}"))
                elif point not in pairs:
                    self._guess_input(finding, point.name)
                elif (pair := pairs[point]) in self._differences and self._merges_well([pair], [finding.pair]):
                    del self._differences[pair]

    def _input_of_other_size(self, pair: TensorPair) -> Point | None:
        pairs = self.pairs
        sizes = {point.size for point in pairs.a.inputs}
        return next((p for p in pairs.span_b(pair.b).sources if p not in pairs and p.size not in sizes), None)

    def _guess_input(self, finding: LayerFinding, name: str) -> None:
        inputs = self.pairs.forced(self.pairs.span_a(finding.pair.a))
        for how, values in mistakes(inputs[name]):
            again = self.examine(finding.pair, inputs | {name: np.ascontiguousarray(values)})
            if again.residue and not again.fault and again.residue.added < 0.3 * finding.error:
                self.findings[finding.pair] = again
                self.inferred.append(InputDifference(name, None, relative_error(values, inputs[name]), how))
                return

    def _undo_false_pairs(self) -> None:
        """A fault is passed on faithfully. If the next layer instead undoes it, the two tensors never meant the same:
        channels were reordered or rescaled, or ops were swapped."""
        confirmed: set[TensorPair] = set()
        while (
            self.context
            and len(confirmed) < _MOST_DOUBTED
            and (doubted := [f for f in self._doubtful() if f.pair not in confirmed])
        ):
            if self._is_undone(doubted[0].pair):
                self.undone.append(doubted[0].pair)
            else:
                confirmed.add(doubted[0].pair)

    def _is_undone(self, pair: TensorPair) -> bool:
        readers: dict[TensorPair, list[TensorPair]] = {known: [] for known in self.findings}
        for reader in self.findings:
            for source in self.earlier(reader):
                readers.get(source, []).append(reader)
        group = [pair]
        for _ in range(_MOST_MERGED):
            if not all(readers[member] for member in group):
                return False  # the difference reaches an output
            after = [p for p in self.findings if p not in group and any(p in readers[member] for member in group)]
            bad = [p for p in after if self.findings[p].fault]
            if bad and self._merges_well(group, after):
                return True
            # An op without weights carries reordered channels on unchanged, and looks healthy.
            carriers = [p for p in after if not self.pairs.span_a(p.a).weighted]
            if not bad and not carriers:
                return False
            group += carriers or bad
        return False

    def _merges_well(self, group: list[TensorPair], readers: list[TensorPair]) -> bool:
        """Drop the group's pairs if their readers are healthy without them."""
        for pair in group:
            self.pairs.remove(pair)
        merged = {}
        for pair in readers:
            merged[pair] = self.examine(pair)
            if merged[pair].status != "ok" or merged[pair].residue is None:
                for removed in group:
                    self.pairs.restore(removed)
                return False
        self.findings = {pair: merged.get(pair, old) for pair, old in self.findings.items() if pair not in group}
        return True
