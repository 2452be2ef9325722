"""The whole search: pair the tensors, judge each layer, bisect a fault that exposing them hides, and rank costs."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from xcheck.features.layers.costs import output_costs
from xcheck.features.layers.culprit import Culprit, find_culprit
from xcheck.features.layers.executor import Executor
from xcheck.features.layers.judge import Context
from xcheck.features.layers.limits import DRIFT, SAME_RUN
from xcheck.features.layers.pair_dumps import pair_dump, recover_scales
from xcheck.features.layers.pair_graphs import pair_graphs
from xcheck.features.layers.pairs import Pairs, Scope, TensorPair
from xcheck.features.layers.sides import Side
from xcheck.features.layers.survey import LayerFinding, Survey
from xcheck.numerics.errors import relative_error
from xcheck.records.frames import Progress
from xcheck.records.tensors import Array

# Runs B with only these tensors exposed, besides its outputs.
Probe = Callable[[Sequence[str]], Mapping[str, Array]]
_MOST_FUSED = 6  # layers in a row that one kernel may hold
_FITTED_SLACK = 0.01


def output_change(full: Side, few: Mapping[str, Array]) -> float:
    """The largest relative difference between B's outputs in two runs."""
    other = Side(few, full.graph, ends=full.ends)
    theirs = {point.name: point for point in other.outputs()}
    both = [(point, theirs[point.name]) for point in full.outputs() if point.name in theirs]
    return max((relative_error(other.values(b), full.values(a)) for a, b in both), default=0.0)


def exceeds_drift(change: float, survey: Survey) -> bool:
    """Whether a side's outputs change by more than other int8 kernels would, going by how far apart the sides are."""
    if survey.pairs.scope.has_same_outputs:
        return False
    return change > SAME_RUN + DRIFT / 2 * survey.output_error()


class Bisection:
    """`survey` found B sound with everything exposed, so those tensors are the yardstick."""

    def __init__(self, survey: Survey, probe: Probe, change: float) -> None:
        self._survey, self._pairs, self._probe, self._change = survey, survey.pairs, probe, change
        self._seen: dict[TensorPair, tuple[bool, bool]] = {}

    def find(self) -> LayerFinding | None:
        """If there is a bad layer, the survey is left with that layer as B computes it when fused."""
        layers = list(self._survey.findings)
        low, high = 0, len(layers) - 1
        while low < high:
            middle = (low + high) // 2
            # A healthy tensor on a side branch says nothing about those before it, so ask all that are still in use.
            if any(self._look(pair)[0] for pair in self._live_after(layers, middle)):
                high = middle
            else:
                low = middle + 1
        if not layers or not self._look(layers[low])[0]:
            return None
        return self._confirm(layers[low])

    def _live_after(self, layers: list[TensorPair], place: int) -> list[TensorPair]:
        later = {source for pair in layers[place + 1 :] for source in self._sources(pair)}
        outputs = self._pairs.b.outputs()
        return [pair for pair in reversed(layers[: place + 1]) if pair in later or pair.b in outputs]

    def _sources(self, pair: TensorPair) -> list[TensorPair]:
        return [self._pairs[point] for point in self._pairs.span_a(pair.a).sources if point in self._pairs]

    def _look(self, pair: TensorPair) -> tuple[bool, bool]:
        """With only this tensor exposed: whether it is wrong, and whether exposing it cured the outputs."""
        if pair not in self._seen:
            full, captured = self._pairs.b, self._probe([pair.b.tap])
            moved = relative_error(Side(captured, full.graph).values(pair.b), full.values(pair.b))
            is_wrong = moved > SAME_RUN + DRIFT * self._survey.findings[pair].error
            self._seen[pair] = is_wrong, output_change(full, captured) < 0.5 * self._change
        return self._seen[pair]

    def _confirm(self, pair: TensorPair) -> LayerFinding | None:
        """Widen the span until the fault shows with only its edges exposed. Exposing an op's output unfuses it."""
        pairs, survey, full = self._pairs, self._survey, self._pairs.b.captured
        inside: list[TensorPair] = []
        for _ in range(_MOST_FUSED):
            sources = [source for source in self._sources(pair) if source in survey.findings]
            pairs.b.captured = {**full, **self._probe([pair.b.tap, *(source.b.tap for source in sources)])}
            finding = survey.examine(pair)
            if finding.fault:
                kept = {other: old for other, old in survey.findings.items() if other not in inside}
                survey.findings = kept | {pair: finding}
                return finding
            pairs.b.captured = full
            for source in [source for source in sources if self._look(source)[1]] or sources:
                inside.append(source)
                pairs.remove(source)
        for source in inside:
            pairs.restore(source)
        return None


@dataclass(frozen=True)
class SearchResult:
    survey: Survey
    first_bad: LayerFinding | None
    culprit: Culprit | None
    costs: dict[TensorPair, float]
    fitted_scales: int = 0
    exposure_change: float | None = None  # of B's outputs, when every tensor is exposed
    exposure_matters: bool | None = None  # that change is more than rounding
    is_fused: bool = False
    doubts: tuple[str, ...] = ()  # why finding no bad layer would not show that there is none
    mirror: "SearchResult | None" = None  # of A against its own ops, where that found A at fault

    @property
    def is_clear(self) -> bool:
        return not (self.first_bad or self.survey.input_differences or self.doubts)

    def doubted(self, doubt: str) -> "SearchResult":
        return dataclasses.replace(self, doubts=(*self.doubts, doubt))

    def blaming(self, finding: LayerFinding, culprit: Culprit) -> "SearchResult":
        return dataclasses.replace(self, first_bad=finding, culprit=culprit, is_fused=False)

    def total_cost(self) -> float:
        """A layer whose cost was not traced counts with the error that it adds."""
        added = {pair: self.survey.added(pair) for pair in self.survey.findings}
        return sum((added | self.costs).values())


def search(
    a: Side,
    b: Side,
    scope: Scope,
    executor: Executor | None,
    port_executor: Executor | None,
    probe: Probe | None,
    progress: Progress | None,
) -> SearchResult:
    """Each side with a graph has an executor; if only one has, it is A. `probe` runs B again.

    With one executor for both, B is A's own run, and is judged without the allowance for A's runtime.
    """
    pairs, fitted = Pairs(a, b, scope), 0
    if scope.is_declared:
        pairs.add_outputs("name")
    if b.graph:
        pair_graphs(pairs)
    else:
        pair_dump(pairs, executor)
        fitted = recover_scales(pairs, executor)
    is_quantized_dump = b.graph is None and 2 * sum(b.precision(p).is_quantized for p in b.points) > len(b.points)
    slack = _FITTED_SLACK * bool(fitted)
    context = (
        Context(pairs, executor, port_executor, {}, is_quantized_dump, slack, executor is not port_executor)
        if executor
        else None
    )
    survey = Survey(pairs, context, progress)
    first_bad, is_fused = next(iter(survey.bad()), None), False
    change = output_change(b, probe([])) if probe else None
    is_changed = None if change is None else exceeds_drift(change, survey)
    if probe and change and is_changed and first_bad is None:
        first_bad = Bisection(survey, probe, min(change, 1.0)).find()
        is_fused = first_bad is not None
    culprit = find_culprit(pairs, survey.context, first_bad, is_fused=is_fused) if first_bad else None
    costs = {} if first_bad or survey.input_differences else output_costs(survey, progress)
    return SearchResult(survey, first_bad, culprit, costs, fitted, change, is_changed, is_fused)
