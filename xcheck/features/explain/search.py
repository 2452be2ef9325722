"""Chooses theories. It sees only half of the frames, and leaves the other half to confirm its choice."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from xcheck.features.explain.case import Case, worst_first
from xcheck.features.explain.cause import Sample
from xcheck.features.explain.causes import all_causes, cause_of
from xcheck.features.explain.distance import EXACT, QUANTIZATION, ROUNDING, outliers
from xcheck.features.explain.theory import Family, Step, Theory, keys_of
from xcheck.numerics.values import flat, spaced
from xcheck.records.tensors import Array

_MOST_ROUNDS = 10
_DAMPINGS = (1e-4, 0.03, 0.7)
_LONGEST_MOVE = 6.0  # in strides
_LEAST_GAIN = 0.95
CONFIRMING_RESERVE = 200  # inferences
_CHEAP_FRAMES = 64
# Successive halving: so many frames, after which so many candidates stay.
_ROUNDS = ((3, 14), (8, 4), (16, 4))
_FITTING_FRAMES = 6
_MOST_INPUTS = 3
_MOST_OUTPUTS = 4
_LEAD_SHARE = 0.8
_PRICE_OF_A_STEP = 1.06
_PRICE_OF_A_FIT = 1.1


def fit(case: Case, theory: Theory, family: Family, rows: Array, reserve: int) -> Theory:
    """The theory with the family's best step in it. Leaves `reserve` inferences of the budget unspent."""
    if family.choices:
        theories = [theory.plus(step) for step in family.choices]
        case.prepare(theories, rows)
        return min(theories, key=lambda candidate: case.error(candidate, rows))
    point, stride = np.array(family.start, float), np.array(family.stride, float)
    rows, stalls = case.covered([theory], rows), 0
    error = case.error(theory.plus(family.make(point)), rows)
    finest = 0.5 if case.looks_quantized else 0.01  # finer strides would measure only noise
    for _ in range(_MOST_ROUNDS):
        if error <= 10 * EXACT or stalls == 2 or case.spare - reserve < (len(point) + len(_DAMPINGS)) * len(rows):
            break
        probes = list(point + np.diag(stride))
        moves = _newton_moves(case, [theory.plus(family.make(at)) for at in (point, *probes)], rows)
        points = [*(point + stride * move for move in moves), *probes]
        theories = [theory.plus(family.make(at)) for at in points]
        case.prepare(theories, rows)
        errors = [case.error(candidate, rows) for candidate in theories]
        best = int(np.argmin(errors))
        has_gained = errors[best] < _LEAST_GAIN * error
        if errors[best] < error:
            point, error = points[best], errors[best]
        stalls = 0 if has_gained else stalls + 1
        if not has_gained:  # look the other way, and closer
            stride = -stride / 2
        elif np.abs(moves[0]).max() < 1 and np.abs(stride / family.stride).max() > finest:
            stride = stride / 3
    return theory.plus(family.make(point))


def _newton_moves(case: Case, theories: list[Theory], rows: Array) -> list[Array]:
    """In strides, from the first theory; each of the others is one stride from it along one parameter."""
    case.prepare(theories, rows)
    here, *others = (case.residuals(theory, rows).astype(np.float64) for theory in theories)
    if any(other.shape != here.shape for other in others):
        return [np.zeros(len(others))]
    weights = 1 / np.sqrt(np.linalg.norm(here, axis=1, keepdims=True) + EXACT)  # least mean error, not least squares
    slopes = np.stack([((other - here) * weights).ravel() for other in others], axis=1)
    normal = slopes.T @ slopes
    pull, unit = -slopes.T @ (here * weights).ravel(), (np.trace(normal) / len(others) + 1e-12) * np.eye(len(others))
    moves = [np.linalg.solve(normal + damping * unit, pull) for damping in _DAMPINGS]
    return [move / max(1.0, np.abs(move).max() / _LONGEST_MOVE) for move in moves]


class Search:
    def __init__(self, case: Case) -> None:
        self.case = case
        self.choosing, self.held_out = split(case, Theory())
        self._cheap = spaced(self.choosing, _CHEAP_FRAMES)
        self.leads = self._leads()
        if self.leads[0].steps:  # which frames are telling depends on the lead, but the halves stay as they are
            self.choosing = worst_first(case, self.leads[0], self.choosing)
        is_terse = case.form.ranks or sum(values[0].size for values in case.reference.values()) < 4
        self._boost = 2 if is_terse else 1  # a class id, or a score or two, says little about a frame
        self.telling = _telling(case, self.leads[0], self.choosing, _ROUNDS[-1][0] * self._boost)
        self.tried: list[Theory] = []
        self._tuned: set[tuple[str, ...]] = set()
        self._extended: set[tuple[str, ...]] = set()

    def run(self) -> list[Theory]:
        """The theories worth confirming, best first."""
        if self.case.rerun is None or self._is_exact(self.leads[0], self._cheap):
            return self.leads
        # In data that is sorted by class, a fault in the inputs can look like a shift: so the plain base always stays.
        lead = self.leads[0]
        bases = [*(base for base in self.leads[:2] if _bare(base).key == _bare(lead).key), _bare(lead)]
        bases = [*(base for base in bases if self._score(base) < 0.9 * self._score(Theory())), Theory()]
        steps = self._input_steps()
        self.tried = self._ranked(bases, self.telling)
        singles = _best_per_input_cause(self._screen([base.plus(step) for step in steps for base in bases], bases))
        if singles and self._score(singles[0]) < min(map(self._score, bases)):
            self._tune_with_usual(singles[0], steps)
            if self._score(self.tried[0]) < 0.8 * self._score(Theory()):
                self._extend(self.tried[0], steps)
        # A step on the outputs may only be making up for inputs that are not right yet.
        for theory in (*singles, *(_bare(single) for single in singles)):
            if not self._is_good():
                self._tune(theory)
        for theory in (self.tried[0], *singles[:2]):
            if not self._is_good():
                self._extend(theory, steps)
        self._keep(self._with_output_steps(_bare(self.tried[0]), self.telling))
        return self.tried

    def _leads(self) -> list[Theory]:
        """The theories that need no run, and that are well ahead of doing nothing."""
        case, rows = self.case, self._cheap
        found = self._with_output_steps(Theory(), rows)
        if not self._is_close(found[0], rows):
            for step in (step for cause in all_causes() for step in cause.on_frames(case.narrowed(self.choosing))):
                # Among unrelated outputs, some other pairing of frames is always a little closer by chance.
                found += [
                    theory
                    for theory in self._with_output_steps(Theory((step,)), rows)
                    if _is_ahead(case, theory, theory.without(step), rows)
                ]
        return self._ranked(found, rows)

    def _with_output_steps(self, base: Theory, rows: Array) -> list[Theory]:
        """The base, and the base with a step on each of its outputs and one more."""
        found, frontier, rows = [base], [base], self.case.covered([base], rows)
        for _ in range(min(len(self.case.reference), _MOST_OUTPUTS) + 1 if len(rows) else 0):
            grown = [longer for theory in frontier for longer in self._grown(theory, rows)]
            frontier = _best_per_cause(self._ranked(grown, rows))[:3]
            found += frontier
            if frontier and self._is_close(frontier[0], rows):
                frontier = frontier[:1]
        return self._ranked(found, rows)

    def _grown(self, theory: Theory, rows: Array) -> list[Theory]:
        if self._is_exact(theory, rows):
            return []
        sample, taken = Sample(rows, *self.case.pair(theory, rows)), {step.slot for step in theory.steps}
        steps = [step for cause in all_causes() for step in cause.on_outputs(self.case, sample)]
        grown = [theory.plus(step) for step in steps if step.slot not in taken]
        return [longer for longer in grown if self.case.error(longer, rows) < 0.95 * self.case.error(theory, rows)]

    def _input_steps(self) -> list[Step]:
        tensors = sorted(self.case.inputs, key=lambda tensor: -int(np.prod(tensor.shape)))[:_MOST_INPUTS]
        return [step for cause in all_causes() for tensor in tensors for step in cause.on_input(self.case, tensor)]

    def _screen(self, candidates: Sequence[Theory], bases: Sequence[Theory]) -> list[Theory]:
        """Successive halving of the steps on the inputs. One that changes nothing about its base drops out at once."""
        best: list[Theory] = []
        for frames, kept in _ROUNDS:
            rows = self.telling[: frames * self._boost]
            idle = {self.case.error(base, rows) for base in bases} - {0.0}
            best = [t for t in _best_per_run(self._ranked(candidates, rows)) if self.case.error(t, rows) not in idle]
            if best and self._is_exact(best[0], rows) and not self.case.form.ranks:
                kept = 2
            best = list(dict.fromkeys([*best[: kept - 1], *_best_per_input_cause(best)[: kept + 1]]))
            survivors = {keys_of(theory.on_inputs) for theory in best}
            candidates = [theory for theory in candidates if keys_of(theory.on_inputs) in survivors]
        self._keep(candidates)
        return best

    def _tune_with_usual(self, single: Theory, steps: Sequence[Step]) -> None:
        """Tune the theory, and the same beside a usual second fault: that one changes which form fits best."""
        (first,) = single.on_inputs
        usual = [step for step in steps if step.is_usual and step.cause != first.cause and not self._is_good()]
        pairs = [single.plus(step, other) for step in usual for other in steps if other.slot == first.slot]
        pairs = self._screen(pairs, [])[:1] if pairs and self._affords(len(pairs)) else []
        for place, theory in enumerate(self._ranked([single, *pairs], self.telling)):
            if not place or not self._is_good():
                self._tune(theory)

    def _tune(self, theory: Theory) -> None:
        """Fit each step's families in turn, while the theory stays near the front."""
        if theory.key in self._tuned:
            return
        self._tuned.add(theory.key)
        for slot in [step.slot for step in theory.on_inputs]:
            for index in itertools.count():
                step = next(step for step in theory.steps if step.slot == slot)
                family = next(itertools.islice(cause_of(step).families(self.case, step), index, None), None)
                if family is None or self._is_done() or self.case.spare < CONFIRMING_RESERVE:
                    break
                if family.is_last_resort and self._is_good():
                    continue
                rows = self.telling[: max(_FITTING_FRAMES * self._boost, 2 * len(family.start))]
                tuned = fit(self.case, theory, family, rows, CONFIRMING_RESERVE)
                self._keep([tuned])
                theory = min(theory, tuned, key=self._score)
                if self._score(theory) > 1.5 * self._score(self.tried[0]):
                    break

    def _extend(self, start: Theory, steps: Sequence[Step]) -> None:
        """Add a second fault, then choose the form of the first again, now that the second no longer hides it."""
        if self._is_done() or not start.on_inputs or start.key in self._extended:
            return
        self._extended.add(start.key)
        taken = {step.slot for step in start.on_inputs}
        others = [start.plus(step) for step in steps if step.slot not in taken]
        longer = self._screen(others, [start]) if self._affords(len(others)) else []
        if not longer or self._score(longer[0]) > (0.95 if self._is_good() else 1.05) * self._score(start):
            return
        best, siblings = longer[0], [longer[0].plus(step) for step in steps if step.slot in taken]
        if not self._is_done() and self._affords(len(siblings)):
            best = min([best, *self._screen(siblings, [])], key=self._score)
        self._keep([best.without(step) for step in best.on_inputs])
        self._tune(best)

    def _score(self, theory: Theory) -> float:
        return self.case.error(theory, self.telling)

    def _affords(self, candidates: int) -> bool:
        return self.case.spare - CONFIRMING_RESERVE >= (candidates * _ROUNDS[0][0] + 120) * self._boost

    def _keep(self, theories: Sequence[Theory]) -> None:
        self.tried = self._ranked([*self.tried, *theories], self.telling)

    def _ranked(self, theories: Iterable[Theory], rows: Array) -> list[Theory]:
        """Best first. A step must pay for itself, so the simpler of two equal theories wins."""
        distinct = list({theory.key: theory for theory in theories}.values())
        self.case.prepare(distinct, rows)
        return sorted(distinct, key=lambda theory: max(self.case.error(theory, rows), EXACT) * _price(theory))

    def _is_exact(self, theory: Theory, rows: Array) -> bool:
        return self.case.error(theory, rows) <= EXACT

    def _is_done(self) -> bool:
        return self.case.error(self.tried[0], self.telling) <= 10 * EXACT

    def _is_close(self, theory: Theory, rows: Array) -> bool:
        return self.case.error(theory, rows) <= (QUANTIZATION if self.case.is_quantized(theory) else ROUNDING)

    def _is_good(self) -> bool:
        best = self.tried[0]
        is_sharp = self._score(best) <= 0.6 * self.case.yardstick(best).variety  # many faults give one dull answer
        return self._is_done() or (self._is_close(best, self.telling) and is_sharp)


def _is_ahead(case: Case, theory: Theory, other: Theory, rows: Array) -> bool:
    covered = case.covered([theory], rows)
    is_better = case.error(theory, covered) < _LEAD_SHARE * min(case.error(other, covered), 1.0)
    return is_better and 2 * len(covered) >= len(rows)


def split(case: Case, theory: Theory) -> tuple[Array, Array]:
    """Rows to choose on and rows to confirm on, each worst first, and alike in how wrong they are."""
    ordered = worst_first(case, theory, case.rows)
    return ordered[::2], ordered[1::2]


def _telling(case: Case, lead: Theory, rows: Array, count: int) -> Array:
    """Rows on which the lead is wrong. Each is the least like those before it, so the first few already say much."""
    errors = case.errors(lead, rows)
    rare = rows[outliers(errors)][: count // 2]
    wrong = max(count, min(len(rows) * 3 // 4, int(np.sum(errors > EXACT))))
    pool = spaced(rows[len(rare) : wrong], 2 * (count - len(rare)))
    sides = [flat(values)[pool] for side in (case.reference, case.observed) for values in side.values()]
    points = np.nan_to_num(np.hstack([side[:, :: 1 + side.shape[1] // 2048] for side in sides]), posinf=0, neginf=0)
    order, nearest = [], np.full(len(pool), np.inf)
    for _ in range(min(len(pool), count - len(rare))):
        order.append(int(nearest.argmax()))
        nearest = np.fmin(nearest, np.linalg.norm(points - points[order[-1]], axis=1))
        nearest[order] = -1
    return np.concatenate([rare, pool[order]])


def _bare(theory: Theory) -> Theory:
    return theory.without(*theory.on_outputs)


def _price(theory: Theory) -> float:
    return float(np.prod([_PRICE_OF_A_FIT if step.is_fitted else _PRICE_OF_A_STEP for step in theory.steps]))


def _best_per_cause(ranked: Iterable[Theory]) -> list[Theory]:
    best: dict[frozenset[str], Theory] = {}
    for theory in ranked:
        best.setdefault(theory.causes, theory)
    return list(best.values())


def _best_per_input_cause(ranked: Iterable[Theory]) -> list[Theory]:
    best: dict[frozenset[str], Theory] = {}
    for theory in ranked:
        best.setdefault(Theory(theory.on_inputs).causes, theory)
    return list(best.values())


def _best_per_run(ranked: Sequence[Theory]) -> list[Theory]:
    """Theories with the same inputs share their inferences, and so count once."""
    best: dict[tuple[str, ...], Theory] = {}
    for theory in ranked:
        best.setdefault(keys_of(theory.on_inputs), theory)
    return list(best.values())
