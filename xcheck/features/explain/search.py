"""Chooses theories. It sees only half of the frames, and leaves the other half to test its choice.

Its numbers share out a budget of inferences. None of them confirms anything.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from xcheck.features.explain.case import FEW_FRAMES, Case, outliers
from xcheck.features.explain.cause import Sample
from xcheck.features.explain.causes import CAUSES, cause_of
from xcheck.features.explain.rules import LIMITS, is_noise, share_removed
from xcheck.features.explain.theory import Family, Step, Theory, keys_of
from xcheck.numerics.values import flat, spaced
from xcheck.records.tensors import Array

BUDGET = 1400  # inferences: what 15 runs of 100 frames leave once the rest of the work is done
_RESERVE = 0.2  # of the budget, for the test
# Successive halving: so many frames, after which so many candidates stay. A larger budget multiplies the frames.
_ROUNDS = ((2, 20), (6, 8), (16, 4))
_BRANCHES = 3  # how many theories are followed up at each turn
_PRICE = 1.03  # of a degree of freedom, so that the simpler of two equal theories wins
_MOST_FIT_ROUNDS = 8
_DAMPINGS = (1e-4, 0.03, 0.7)
_LONGEST_MOVE = 6.0  # in strides


def priced(error: float, theory: Theory) -> float:
    return max(error, LIMITS.exact) * _PRICE**theory.freedom


class Search:
    def __init__(self, case: Case) -> None:
        self.case = case
        ordered = case.worst_first(Theory(), case.rows)
        self.choosing, self.held_out = ordered[::2], ordered[1::2]  # alike in how wrong they are
        self._cheap = spaced(self.choosing, min(4 * FEW_FRAMES, max(case.frames_at_once // 4, 2)))
        self.leads = self._leads()
        # A class id, or a score or two, says little about a frame.
        is_terse = case.form.ranks or sum(values[0].size for values in case.reference.values()) < LIMITS.fewest_frames
        self._effort = 2 if is_terse or case.budget > BUDGET else 1
        rows = case.worst_first(self.leads[0], self.choosing)
        self.telling = _telling(case, self.leads[0], rows, _ROUNDS[-1][0] * self._effort)
        self.tried: list[Theory] = list(self.leads)
        self.screened: set[str] = set()  # the causes whose steps were run

    def recorded(self) -> list[Theory]:
        """The differences between the two records, all together and each alone, with what the outputs add."""
        found = [step for cause in CAUSES for step in cause.recorded(self.case)] if self.case.a.runner else []
        steps = [dataclasses.replace(step, is_recorded=True) for step in found]
        whole = Theory().plus(*steps)
        theories = [whole, *(whole.without(step) for step in steps), *(Theory((step,)) for step in steps)]
        best = self._ranked([theory for theory in theories if theory.steps], self.telling)[:1]
        tried = self._keep(self._with_output_steps(best[0], self.telling)) if best else []
        return [theory for theory in tried if any(step.is_recorded for step in theory.steps)]

    def run(self) -> list[Theory]:
        """The theories worth testing, best first."""
        case, lead = self.case, self.leads[0]
        if case.a.runner is None or case.error(lead, self._cheap) <= LIMITS.exact:
            return self.leads
        # In data that is sorted by class, a fault in the inputs can look like a shift: so the plain base always stays.
        singles = _best_by(lambda theory: theory.causes, [theory for theory in self.leads if len(theory.steps) == 1])
        ahead = [base for base in (lead, _bare(lead), *singles[:2]) if self._gain(base, Theory()) > LIMITS.least_share]
        bases = [*{base.key: base for base in ahead}.values(), Theory()]
        steps = [step for cause in CAUSES for tensor in case.inputs for step in cause.on_input(case, tensor)]
        steps += [step for cause in CAUSES for step in cause.on_model(case)]
        self.screened = {step.cause for step in steps}
        self._keep(bases)
        singles = _best_by(_input_causes, self._screen([base.plus(step) for step in steps for base in bases], bases))
        usual = [step for step in steps if step.is_usual]
        if singles and self._gain(singles[0], Theory()) > LIMITS.major_share:
            # Before fitting spends the budget on imitating a second fault.
            is_whole = not any(list(cause_of(step).families(case, step)) for step in singles[0].on_inputs)
            self._extend(singles[0], steps if is_whole else usual, steps)
        if not self._is_exact():
            singles = self._ranked(
                [*singles, *self._fitted_from_nothing(self._ranked(bases, self.telling)[0])], self.telling
            )
            singles = _best_by(_input_causes, singles)
        for place, theory in enumerate(singles[: _BRANCHES + 1]):
            if place < 2 or not self._is_good():  # the runner-up too, or it would be no fair rival
                self._tune(theory)
        starts = _best_by(_input_causes, [theory for theory in self.tried if theory.on_inputs])
        for theory in starts[:_BRANCHES]:
            self._extend(theory, usual, steps)
        for theory in starts[:_BRANCHES]:
            self._extend(theory, steps, steps)
        # A step on the outputs may only have been making up for inputs that were not right yet.
        return self._keep(self._with_output_steps(_bare(self.tried[0]), self.telling[: len(self._cheap)]))

    def _fitted_from_nothing(self, base: Theory) -> list[Theory]:
        """A fault that is milder than all its usual forms is found by following the slope from the reference itself."""
        families = [
            family for cause in CAUSES for tensor in self.case.inputs for family in cause.mild(self.case, tensor)
        ]
        fitted = [self._fit(base, family, self.telling) for family in families]
        self._keep(fitted)
        return fitted

    def _leads(self) -> list[Theory]:
        """The theories that need no run, best first."""
        case, rows = self.case, self._cheap
        found = self._with_output_steps(Theory(), rows)
        if case.error(found[0], rows) > LIMITS.exact:
            for step in (step for cause in CAUSES for step in cause.on_frames(case.narrowed(self.choosing))):
                shifted = self._with_output_steps(Theory((step,)), rows)
                # Among unrelated outputs, some other pairing of frames is always a little closer by chance.
                found += [theory for theory in shifted if self._is_ahead(theory, theory.without(step), rows)]
        return self._ranked(found, rows)

    def _is_ahead(self, theory: Theory, other: Theory, rows: Array) -> bool:
        covered = self.case.covered([theory], rows)
        share = share_removed(self.case.error(theory, covered), min(self.case.error(other, covered), 1.0))
        return share > LIMITS.major_share / 2 and 2 * len(covered) >= len(rows)

    def _with_output_steps(self, base: Theory, rows: Array) -> list[Theory]:
        """The base, and the base with a step on each of its outputs and one more."""
        found, frontier, rows = [base], [base], self.case.covered([base], rows)
        for _ in range(min(len(self.case.reference), _BRANCHES) + 1 if len(rows) else 0):
            grown = [longer for theory in frontier for longer in self._grown(theory, rows)]
            frontier = _best_by(lambda theory: theory.causes, self._ranked(grown, rows))[:_BRANCHES]
            found += frontier
        return self._ranked(found, rows)

    def _grown(self, theory: Theory, rows: Array) -> list[Theory]:
        case, before = self.case, self.case.error(theory, rows)
        if before <= LIMITS.exact:
            return []
        sample, taken = Sample(rows, *case.pair(theory, rows)), {step.slot for step in theory.steps}
        steps = [step for cause in CAUSES for step in cause.on_outputs(case, sample) if step.slot not in taken]
        grown = [theory.plus(step) for step in steps]
        return [longer for longer in grown if share_removed(case.error(longer, rows), before) > LIMITS.least_share]

    def _screen(self, candidates: Sequence[Theory], bases: Sequence[Theory]) -> list[Theory]:
        """Successive halving. Each cause keeps its best form while it can; a step that changes nothing drops out."""
        best: list[Theory] = []
        for frames, kept in _ROUNDS:
            rows = self.telling[: frames * self._effort]
            idle = {self.case.error(base, rows) for base in bases} - {0.0}
            ranked = _best_by(lambda theory: keys_of(theory.on_inputs), self._ranked(candidates, rows))
            best = [theory for theory in ranked if self.case.error(theory, rows) not in idle]
            if best and self.case.error(best[0], rows) <= LIMITS.exact and not self.case.form.ranks:
                kept = 2
            # On a few frames, many a fault fits by luck once the outputs are also shifted to suit it.
            alone = [theory for theory in self._ranked(candidates, rows) if theory.steps == theory.on_inputs]
            alone = [theory for theory in alone if self.case.error(theory, rows) not in idle][: 1 + kept // 4]
            best = list(dict.fromkeys([*best[: kept // 2], *_best_by(_input_causes, best)[:kept], *alone]))
            survivors = {keys_of(theory.on_inputs) for theory in best}
            candidates = [theory for theory in candidates if keys_of(theory.on_inputs) in survivors]
        self._keep(candidates)
        return self._ranked(best, self.telling)

    def _tune(self, theory: Theory) -> None:
        """Fit each step's families in turn, while the theory stays near the front."""
        for slot in [step.slot for step in theory.on_inputs]:
            for index in itertools.count():
                for _ in range(_MOST_FIT_ROUNDS):
                    step = next(step for step in theory.steps if step.slot == slot)
                    family = next(itertools.islice(cause_of(step).families(self.case, step), index, None), None)
                    if family is None or self._is_exact() or not self._affords(len(family.choices) * _ROUNDS[0][0]):
                        break
                    tuned = self._fit(
                        theory, family, self.telling[: max(self._fitted_frames(theory), 2 * len(family.start))]
                    )
                    self._keep([tuned])
                    is_better = self._score(tuned) < self._score(theory)
                    theory = tuned if is_better else theory
                    if not (is_better and family.is_climbed):
                        break
                if family is None or self._score(theory) > LIMITS.noise_margin * self._score(self.tried[0]):
                    break

    def _extend(self, start: Theory, second: Sequence[Step], steps: Sequence[Step]) -> None:
        """Add a second fault, then choose the form of the first again, now that the second no longer hides it."""
        taken = {step.slot for step in start.on_inputs}
        others = [start.plus(step) for step in second if step.slot not in taken]
        if self._is_good() or not others or not self._affords(len(others) * (_ROUNDS[0][0] + 1)):
            return
        longer = self._screen(others, [start])
        has_gained = longer and min(self._gain(longer[0], start), self._gain(longer[0], Theory())) > LIMITS.least_share
        if longer and (len(others) == 1 or has_gained):
            best = self._screen([longer[0], *(longer[0].plus(step) for step in steps if step.slot in taken)], [])[0]
            self._keep([best.without(step) for step in best.on_inputs])
            if self._gain(best, start) > -LIMITS.least_share:
                self._tune(best)

    def _fit(self, theory: Theory, family: Family, rows: Array) -> Theory:
        """The theory with the family's best step in it. Numbers are fitted by damped Gauss-Newton."""
        case = self.case
        rows = case.covered([theory], rows)
        if family.choices:
            choices = self._ranked([theory.plus(step) for step in family.choices], rows[: _ROUNDS[0][0] * self._effort])
            return self._ranked(choices[:_BRANCHES], rows)[0]
        point, stride = np.array(family.start, float), np.array(family.stride, float)
        error, stalls = case.error(theory.plus(family.make(point)), rows), 0
        for _ in range(_MOST_FIT_ROUNDS):
            if (
                error <= LIMITS.exact
                or stalls == 2 - (len(rows) == len(self.telling))
                or not self._affords((len(point) + len(_DAMPINGS)) * len(rows) // self._effort)
            ):
                break
            probes = list(point + np.diag(stride))
            moves = _newton_moves(case, [theory.plus(family.make(at)) for at in (point, *probes)], rows)
            points = [*(point + stride * move for move in moves), *probes]
            theories = [theory.plus(family.make(at)) for at in points]
            case.prepare(theories, rows)
            least, best = min((case.error(candidate, rows), place) for place, candidate in enumerate(theories))
            has_gained = share_removed(least, error) > LIMITS.least_share
            if least < error:
                point, error = points[best], least
            stalls = 0 if has_gained else stalls + 1
            if not has_gained:  # look the other way, and closer
                stride = -stride / 2
            elif np.abs(moves[0]).max() < 1 and not case.is_quantized:  # there, finer strides measure only noise
                stride = stride / 3
        return theory.plus(family.make(point))

    def _fitted_frames(self, theory: Theory) -> int:
        """More where what is left to explain is no more than noise."""
        is_faint = self.case.is_quantized and self._gain(theory, Theory()) < LIMITS.major_share
        return _ROUNDS[1 + is_faint][0] * self._effort

    def _score(self, theory: Theory) -> float:
        return self.case.error(theory, self.telling)

    def _gain(self, theory: Theory, other: Theory) -> float:
        return share_removed(self._score(theory), self._score(other))

    def _affords(self, inferences: int) -> bool:
        return self.case.spare - _RESERVE * self.case.budget >= inferences * self._effort

    def _keep(self, theories: Sequence[Theory]) -> list[Theory]:
        self.tried = self._ranked([*self.tried, *theories], self.telling)
        return self.tried

    def _ranked(self, theories: Iterable[Theory], rows: Array) -> list[Theory]:
        distinct = _best_by(
            lambda theory: theory.key, sorted(theories, key=lambda t: -sum(s.is_recorded for s in t.steps))
        )
        self.case.prepare(distinct, rows)
        return sorted(distinct, key=lambda theory: priced(self.case.error(theory, rows), theory))

    def _is_exact(self) -> bool:
        return self._score(self.tried[0]) <= LIMITS.exact

    def _is_good(self) -> bool:
        """Whether the best theory leaves no more than noise. A sound port needs no margin here, only in the test."""
        best = self.tried[0]
        return self._is_exact() or is_noise(self._score(best), self.case.noise().level * LIMITS.dominant_share)


def _newton_moves(case: Case, theories: list[Theory], rows: Array) -> list[Array]:
    """In strides, from the first theory; each of the others is one stride from it along one parameter."""
    case.prepare(theories, rows)
    here, *others = (case.residuals(theory, rows).astype(np.float64) for theory in theories)
    if any(other.shape != here.shape for other in others):
        return [np.zeros(len(others))]
    # These weights minimize the mean error, not the sum of squares.
    weights = 1 / np.sqrt(np.linalg.norm(here, axis=1, keepdims=True) + LIMITS.exact)
    slopes = np.stack([((other - here) * weights).ravel() for other in others], axis=1)
    normal = slopes.T @ slopes
    pull, unit = -slopes.T @ (here * weights).ravel(), (np.trace(normal) / len(others) or 1) * np.eye(len(others))
    moves = [np.linalg.solve(normal + damping * unit, pull) for damping in _DAMPINGS]
    return [move / max(1.0, np.abs(move).max() / _LONGEST_MOVE) for move in moves]


def _telling(case: Case, lead: Theory, rows: Array, count: int) -> Array:
    """Rows on which the lead is wrong. Each is the least like those before it, so the first few already say much."""
    errors = case.errors(lead, rows)
    rare = rows[outliers(errors, 0)][: count // 4] if np.median(errors) <= LIMITS.exact else rows[:0]
    wrong = max(count, int(np.sum(errors > LIMITS.exact)))
    pool = spaced(rows[len(rare) : wrong], 2 * (count - len(rare)))
    sides = [flat(values) for side in (case.reference, case.observed) for values in side.values()]
    points = np.nan_to_num(np.hstack([spaced(side.T, 2**11).T[pool] for side in sides]), posinf=0, neginf=0)
    order, nearest = [], np.full(len(pool), np.inf)
    for _ in range(min(len(pool), count - len(rare))):
        order.append(int(nearest.argmax()))
        nearest = np.fmin(nearest, np.linalg.norm(points - points[order[-1]], axis=1))
        nearest[order] = -1
    return np.concatenate([rare, pool[order]])


def _bare(theory: Theory) -> Theory:
    return theory.without(*theory.on_outputs)


def _input_causes(theory: Theory) -> frozenset[str]:
    return Theory(theory.on_inputs).causes


def _best_by(key: Callable[[Theory], object], ranked: Iterable[Theory]) -> list[Theory]:
    best: dict[object, Theory] = {}
    for theory in ranked:
        best.setdefault(key(theory), theory)
    return list(best.values())
