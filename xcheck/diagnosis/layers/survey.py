"""Judges every pair, and undoes the pairs that turn out to stand for different things."""

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from xcheck.diagnosis.layers.errors import relative_error
from xcheck.diagnosis.layers.executor import CannotRunError
from xcheck.diagnosis.layers.growth import jump
from xcheck.diagnosis.layers.inputs import input_difference, mistakes
from xcheck.diagnosis.layers.judge import Habits, judge, usual_leeway
from xcheck.diagnosis.layers.pairs import Pair, Pairs
from xcheck.diagnosis.layers.records import Context, Residue
from xcheck.diagnosis.layers.sides import Point
from xcheck.diagnosis.layers.trial import Trial
from xcheck.records.layers import InputDifference
from xcheck.records.tensors import Tensors, format_shape

_MOST_MERGED = 12  # rounds of merging a bad layer with those after it
_MOST_DOUBTED = 4  # bad layers that get this second look


@dataclass(frozen=True)
class Finding:
    pair: Pair
    error: float
    inherited: float
    residue: Residue | None = None  # None where A's ops could not be run
    excess: float = 0.0
    reason: str = ""  # why it is bad
    obstacle: str = ""  # why A's ops could not be run
    is_blind: bool = False  # its inputs are not finite

    @property
    def status(self) -> str:
        return "unchecked" if self.is_blind else "bad" if self.reason else "ok"


class Survey:
    """`context` is None where neither side has a graph."""

    def __init__(self, pairs: Pairs, context: Context | None) -> None:
        self.pairs, self.context, self.habits = pairs, context, Habits()
        at_inputs = [pair for pair in pairs if pair.a in pairs.a.inputs or pair.b in pairs.b.inputs]
        self._differences = {pair: found for pair in at_inputs if (found := input_difference(pairs, pair))}
        self.undone: list[Pair] = []  # bad at first sight, but the layers after them made up for it
        self.inferred: list[InputDifference] = []
        self.findings: dict[Pair, Finding] = {}
        self._measure([pair for pair in pairs if pair not in at_inputs])
        self._reconsider_inputs()
        self._undo_false_pairs()

    @property
    def input_differences(self) -> list[InputDifference]:
        return [*self._differences.values(), *self.inferred]

    def bad(self) -> list[Finding]:
        return [finding for finding in self.findings.values() if finding.reason]

    def examine(self, pair: Pair, inputs: Tensors | None = None) -> Finding:
        return self._judged(self._tried(pair, inputs))

    def _measure(self, layers: list[Pair]) -> None:
        tried = [self._tried(pair) for pair in layers]
        is_quantized = any(self.pairs.b.precision(pair.b).is_quantized for pair in layers)
        if self.context and (leeway := usual_leeway(self._weighted(tried), is_quantized)):
            self.context = dataclasses.replace(self.context, leeway=leeway)
            tried = [self._tried(pair) for pair in layers]
        self.habits = Habits.among(self._weighted(tried))
        for finding in tried:
            self.findings[finding.pair] = self._judged(finding)

    def _weighted(self, findings: list[Finding]) -> list[Residue]:
        return [f.residue for f in findings if f.residue and self.pairs.span_a(f.pair.a).weighted]

    def _tried(self, pair: Pair, inputs: Tensors | None = None) -> Finding:
        pairs = self.pairs
        found = Finding(pair, relative_error(pairs.port_values(pair), pairs.a.values(pair.a)), 0.0)
        earlier = self._earlier(pair)
        if any(self._is_poisoned(source) for source in earlier):
            return dataclasses.replace(found, inherited=math.inf, is_blind=True)
        if self.context is None:
            return found
        try:
            residue = Trial(self.context, pair, inputs).residue()
        except CannotRunError as error:
            return dataclasses.replace(found, obstacle=str(error))
        return dataclasses.replace(found, inherited=residue.inherited, residue=residue)

    def _judged(self, finding: Finding) -> Finding:
        pairs, pair = self.pairs, finding.pair
        if finding.is_blind:
            return finding
        if finding.residue:
            excess, reason = judge(finding.residue, self.habits, check_range=self._may_blame_range(finding))
            return dataclasses.replace(finding, excess=excess, reason=reason)
        earlier = self._earlier(pair)
        errors = [self._error(source) for source in earlier]
        excess, inherited = jump(pairs, pair, earlier, errors), max(errors, default=0.0)
        reason = f"the error jumps from {100 * inherited:.2g}% to {100 * finding.error:.3g}%" if excess > 1 else ""
        return dataclasses.replace(finding, inherited=inherited, excess=excess, reason=reason)

    def _earlier(self, pair: Pair) -> list[Pair]:
        """The pairs that it reads, or without a graph, all that come before it."""
        pairs = self.pairs
        if pairs.a.graph is None:
            return list(pairs)[: list(pairs).index(pair)]
        return [pairs[point] for point in pairs.span_a(pair.a).sources if point in pairs]

    def _error(self, pair: Pair) -> float:
        if pair in self.findings:
            return self.findings[pair].error
        return relative_error(self.pairs.port_values(pair), self.pairs.a.values(pair.a))

    def _is_poisoned(self, pair: Pair) -> bool:
        if np.isfinite(self.pairs.b.captured[pair.b.tap]).all():
            return False
        return not math.isfinite(self._error(pair))

    def _may_blame_range(self, finding: Finding) -> bool:
        """Not ahead of an activation, which cuts the same values off, and not where the inputs are far off."""
        point = finding.pair.a
        return self.pairs.a.block_of[point.name].end is point and finding.inherited < 0.2

    def _reconsider_inputs(self) -> None:
        """A bad first layer may have been fed something else, or have the preprocessing folded into its weights."""
        pairs = self.pairs
        for finding in self.bad():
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

    def _input_of_other_size(self, pair: Pair) -> Point | None:
        pairs = self.pairs
        sizes = {point.size for point in pairs.a.inputs}
        return next((p for p in pairs.span_b(pair.b).sources if p not in pairs and p.size not in sizes), None)

    def _guess_input(self, finding: Finding, name: str) -> None:
        inputs = self.pairs.forced(self.pairs.span_a(finding.pair.a))
        for how, values in mistakes(inputs[name]):
            again = self.examine(finding.pair, inputs | {name: np.ascontiguousarray(values)})
            if again.residue and not again.reason and again.residue.added < 0.3 * finding.error:
                self.findings[finding.pair] = again
                self.inferred.append(InputDifference(name, None, relative_error(values, inputs[name]), how))
                return

    def _undo_false_pairs(self) -> None:
        """A fault is passed on faithfully. If the next layer instead undoes it, the two tensors never meant the same:
        channels were reordered or rescaled, or ops were swapped."""
        confirmed: set[Pair] = set()
        while (
            self.context
            and len(confirmed) < _MOST_DOUBTED
            and (doubted := [f for f in self.bad() if f.pair not in confirmed])
        ):
            if self._is_undone(doubted[0].pair):
                self.undone.append(doubted[0].pair)
            else:
                confirmed.add(doubted[0].pair)

    def _is_undone(self, pair: Pair) -> bool:
        readers: dict[Pair, list[Pair]] = {known: [] for known in self.findings}
        for reader in self.findings:
            for source in self._earlier(reader):
                readers.get(source, []).append(reader)
        group = [pair]
        for _ in range(_MOST_MERGED):
            if not all(readers[member] for member in group):
                return False  # the difference reaches an output
            after = [p for p in self.findings if p not in group and any(p in readers[member] for member in group)]
            bad = [p for p in after if self.findings[p].reason]
            if bad and self._merges_well(group, after):
                return True
            # An op without weights carries reordered channels on unchanged, and looks healthy.
            carriers = [p for p in after if not self.pairs.span_a(p.a).weighted]
            if not bad and not carriers:
                return False
            group += carriers or bad
        return False

    def _merges_well(self, group: list[Pair], readers: list[Pair]) -> bool:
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
