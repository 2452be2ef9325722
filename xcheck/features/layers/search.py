"""The whole search: pair the tensors, judge each layer, bisect a fault that exposing them hides, and rank costs."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from xcheck.features.layers.culprit import Culprit, find_culprit
from xcheck.features.layers.executor import CannotRunError, Executor
from xcheck.features.layers.judge import Context
from xcheck.features.layers.limits import DRIFT, SAME_RUN
from xcheck.features.layers.pair_dumps import pair_dump, recover_scales
from xcheck.features.layers.pair_graphs import pair_graphs
from xcheck.features.layers.pairs import Pairs, Scope, TensorPair
from xcheck.features.layers.sides import Point, Side
from xcheck.features.layers.survey import LayerFinding, Survey
from xcheck.numerics.errors import difference, relative_error
from xcheck.records.frames import Progress
from xcheck.records.tensors import Array

# Runs B with only these tensors exposed, besides its outputs.
Probe = Callable[[Sequence[str]], Mapping[str, Array]]
_MOST_FUSED = 6  # layers in a row that one kernel may hold
_MOST_TRACED = 100
_MOST_ELEMENTS = 60_000_000  # of all the disturbed copies of one tensor
# A tensor as each traced layer's error leaves it. None stands for no error at all.
Variants = dict[TensorPair | None, Array]
_FITTED_SLACK = 0.01


def output_change(full: Side, few: Mapping[str, Array]) -> float:
    """The largest relative difference between B's outputs in two runs."""
    other = Side(few, full.graph, ends=full.ends)
    theirs = {point.name: point for point in other.outputs()}
    both = [(point, theirs[point.name]) for point in full.outputs() if point.name in theirs]
    return max((relative_error(other.values(b), full.values(a)) for a, b in both), default=0.0)


def exceeds_drift(change: float, survey: Survey) -> bool:
    """Whether a change of B's outputs is more than other int8 kernels make, going by how far B is from A anyway."""
    outputs = survey.pairs.b.outputs()
    drift = max((finding.error for pair, finding in survey.findings.items() if pair.b in outputs), default=0.0)
    return change > SAME_RUN + 1.5 * drift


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


def output_costs(survey: Survey) -> dict[TensorPair, float]:
    """Empty where there is nothing to rank, or A's ops cannot all be run."""
    added = {pair: f.residue.added for pair, f in survey.findings.items() if f.residue}
    if survey.context is None or len(added) < len(survey.findings) or max(added.values(), default=0) < SAME_RUN:
        return {}
    traced = set(sorted(added, key=lambda pair: -added[pair])[:_MOST_TRACED])
    layers = list(added)
    # A layer's tensor has a copy for each layer before it.
    load = max(min(place + 2, _MOST_TRACED) * pair.a.size // pair.a.shape[0] for place, pair in enumerate(layers))
    try:
        ends = _propagate(survey.context, layers, traced, max(1, _MOST_ELEMENTS // load))
    except CannotRunError:
        return {}
    return {pair: max(relative_error(end.get(pair, end[None]), end[None]) for end in ends) for pair in traced}


def _propagate(context: Context, layers: list[TensorPair], traced: set[TensorPair], runs: int) -> list[Variants]:
    """One sweep through A that carries every error at once. Returns the tensors that nothing reads."""
    pairs, executor = context.pairs, context.executor
    spans = {pair: pairs.span_a(pair.a) for pair in layers}
    readers = Counter(point for span in spans.values() for point in span.sources)
    live: dict[Point, Variants] = {}
    for pair, span in spans.items():
        sources = {point.name: live.get(point) or {None: pairs.a.values(point)[:runs]} for point in span.sources}
        live[pair.a] = outputs = {}
        for cause in dict.fromkeys(cause for variants in sources.values() for cause in variants):
            inputs = {name: variants.get(cause, variants[None]) for name, variants in sources.items()}
            outputs[cause] = executor.run(span.ops, inputs)[pair.a.name]
        if pair in traced:
            forced = {name: values[:runs] for name, values in pairs.forced(span).items()}
            expected = pairs.counted(pair.a, executor.run(span.ops, forced)[pair.a.name])
            error = difference(pairs.port_values(pair)[:runs], expected)
            outputs[pair] = pairs.counted(pair.a, outputs[None]) + np.where(np.isfinite(error), error, 0)
        for point in span.sources:
            readers[point] -= 1
            if not readers[point]:
                live.pop(point, None)
    return list(live.values())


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


def search(
    a: Side,
    b: Side,
    scope: Scope,
    executor: Executor | None,
    port_executor: Executor | None,
    probe: Probe | None,
    progress: Progress | None,
) -> SearchResult:
    """Each side with a graph has an executor; if only one has, it is A. `probe` runs B again."""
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
    context = Context(pairs, executor, port_executor, {}, is_quantized_dump, slack) if executor else None
    survey = Survey(pairs, context, progress)
    first_bad, is_fused = next(iter(survey.bad()), None), False
    change = output_change(b, probe([])) if probe else None
    is_changed = None if change is None else exceeds_drift(change, survey)
    if probe and change and is_changed and first_bad is None:
        first_bad = Bisection(survey, probe, min(change, 1.0)).find()
        is_fused = first_bad is not None
    culprit = find_culprit(pairs, survey.context, first_bad, is_fused=is_fused) if first_bad else None
    costs = {} if first_bad or survey.input_differences else output_costs(survey)
    return SearchResult(survey, first_bad, culprit, costs, fitted, change, is_changed, is_fused)
