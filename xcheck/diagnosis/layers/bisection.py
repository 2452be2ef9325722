"""Finds a fault that goes away when every tensor is exposed, as one in a fused kernel does."""

from collections.abc import Callable, Mapping, Sequence

from xcheck.diagnosis.layers.errors import relative_error
from xcheck.diagnosis.layers.pairs import Pair
from xcheck.diagnosis.layers.sides import Side
from xcheck.diagnosis.layers.survey import Finding, Survey
from xcheck.records.tensors import Array

# Runs B with only these tensors exposed, besides its outputs.
Probe = Callable[[Sequence[str]], Mapping[str, Array]]

_UNCHANGED = 1e-4  # fused float32 kernels differ from separate ones by less
_MOST_FUSED = 6  # layers in a row that one kernel may hold
_DRIFT = 3.0  # two sound runs of B lie within this multiple of B's distance from A


def output_change(full: Side, few: Mapping[str, Array]) -> float:
    """The largest relative difference between B's outputs in two runs."""
    other = Side(few, full.graph)
    theirs = {point.name: point for point in other.outputs()}
    both = [(point, theirs[point.name]) for point in full.outputs() if point.name in theirs]
    return max((relative_error(other.values(b), full.values(a)) for a, b in both), default=0.0)


def exceeds_drift(change: float, survey: Survey) -> bool:
    """Whether a change of B's outputs is more than other int8 kernels make, going by how far B is from A anyway."""
    outputs = survey.pairs.b.outputs()
    drift = max((finding.error for pair, finding in survey.findings.items() if pair.b in outputs), default=0.0)
    return change > _UNCHANGED + 1.5 * drift


class Bisection:
    """`survey` found B sound with everything exposed, so those tensors are the yardstick."""

    def __init__(self, survey: Survey, probe: Probe, change: float) -> None:
        self._survey, self._pairs, self._probe, self._change = survey, survey.pairs, probe, change
        self._seen: dict[Pair, tuple[bool, bool]] = {}

    def find(self) -> Finding | None:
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

    def _live_after(self, layers: list[Pair], place: int) -> list[Pair]:
        later = {source for pair in layers[place + 1 :] for source in self._sources(pair)}
        outputs = self._pairs.b.outputs()
        return [pair for pair in reversed(layers[: place + 1]) if pair in later or pair.b in outputs]

    def _sources(self, pair: Pair) -> list[Pair]:
        return [self._pairs[point] for point in self._pairs.span_a(pair.a).sources if point in self._pairs]

    def _look(self, pair: Pair) -> tuple[bool, bool]:
        """With only this tensor exposed: whether it is wrong, and whether exposing it cured the outputs."""
        if pair not in self._seen:
            full, captured = self._pairs.b, self._probe([pair.b.tap])
            moved = relative_error(Side(captured, full.graph).values(pair.b), full.values(pair.b))
            is_wrong = moved > _UNCHANGED + _DRIFT * self._survey.findings[pair].error
            self._seen[pair] = is_wrong, output_change(full, captured) < 0.5 * self._change
        return self._seen[pair]

    def _confirm(self, pair: Pair) -> Finding | None:
        """Widen the span until the fault shows with only its edges exposed. Exposing an op's output unfuses it."""
        pairs, survey, full = self._pairs, self._survey, self._pairs.b.captured
        inside: list[Pair] = []
        for _ in range(_MOST_FUSED):
            sources = [source for source in self._sources(pair) if source in survey.findings]
            pairs.b.captured = {**full, **self._probe([pair.b.tap, *(source.b.tap for source in sources)])}
            finding = survey.examine(pair)
            if finding.reason:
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
