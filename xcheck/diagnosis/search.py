"""Chooses theories. It sees only half of the frames, and leaves the other half to confirm its choice."""

from collections.abc import Iterable, Sequence

import numpy as np

from xcheck.diagnosis.case import Case
from xcheck.diagnosis.cause import Sample, all_causes, cause_of
from xcheck.diagnosis.fitting import fit
from xcheck.diagnosis.noise import EXACT, QUANTIZATION, ROUNDING, outliers
from xcheck.diagnosis.theory import Step, Theory, keys_of
from xcheck.diagnosis.values import spaced
from xcheck.records.tensors import Array

CONFIRMING_RESERVE = 200  # inferences
_CHEAP_FRAMES = 64
# Successive halving: so many frames, after which so many candidates stay.
_ROUNDS = ((3, 16), (8, 6), (16, 6))
_FITTING_FRAMES = 6
_MOST_INPUTS = 3
_PRICE_OF_A_STEP = 1.06
_PRICE_OF_A_FIT = 1.1


class Search:
    def __init__(self, case: Case) -> None:
        self.case = case
        self.choosing, self.held_out = split(case, Theory())
        self._cheap = spaced(self.choosing, _CHEAP_FRAMES)
        self.leads = self._leads()
        if self.leads[0].steps:  # which frames are telling depends on the lead, but the halves stay as they are
            self.choosing = _worst_first(case, self.leads[0], self.choosing)
        self._boost = 2 if case.form.ranks else 1  # a class id says less than a vector of scores
        self.telling = _telling(case, self.leads[0], self.choosing, _ROUNDS[-1][0] * self._boost)
        self.tried: list[Theory] = []

    def run(self) -> list[Theory]:
        """The theories worth confirming, best first."""
        if self.case.rerun is None or self._is_exact(self.leads[0], self._cheap):
            return self.leads
        shifts = [step for step in self.leads[0].steps if step.source]
        bases = [Theory().plus(*shifts, *lead.on_outputs) for lead in (*self.leads[:2], Theory())]
        steps = self._input_steps()
        self.tried = self._ranked(bases, self.telling)
        self._screen([base.plus(step) for step in steps for base in bases])
        singles = _best_per_cause(theory for theory in self.tried if theory.on_inputs)
        self._tune(singles[: 1 if self._is_good() else 3])
        for attempt in range(3):
            starts = [self.tried[0]] if attempt == 0 else singles[attempt - 1 : attempt]
            if starts and starts[0].on_inputs and not (self._is_good() if attempt else self._is_done()):
                self._extend(starts[0], steps)
        self._keep(self._with_output_steps(Theory(tuple(shifts)).plus(*self.tried[0].on_inputs), self.telling))
        return self.tried

    def _leads(self) -> list[Theory]:
        """The theories that need no run."""
        found = self._with_output_steps(Theory(), self._cheap)
        if not self._is_exact(found[0], self._cheap):
            for step in (step for cause in all_causes() for step in cause.on_frames(self.case.narrowed(self.choosing))):
                found += self._with_output_steps(Theory((step,)), self._cheap)
        ranked = self._ranked(found, self._cheap)
        plain = self.case.error(Theory(), self._cheap)
        # Among unrelated outputs, some other pairing of frames is always a little closer by chance.
        return [
            theory
            for theory in ranked
            if not any(step.source for step in theory.steps)
            or (self.case.error(theory, self._cheap) < 0.85 * self.case.error(Theory(theory.on_outputs), self._cheap)
            and self.case.error(theory, self._cheap) < plain)
        ]

    def _with_output_steps(self, base: Theory, rows: Array) -> list[Theory]:
        """The base, and the base with up to two steps on its outputs."""
        found, frontier, rows = [base], [base], self.case.covered([base], rows)
        for _ in range(2 if len(rows) else 0):
            grown = []
            for theory in frontier:
                if not self._is_exact(theory, rows):
                    sample = Sample(rows, *self.case.pair(theory, rows))
                    steps = [step for cause in all_causes() for step in cause.on_outputs(self.case, sample)]
                    taken = {step.slot for step in theory.steps}
                    grown += [theory.plus(step) for step in steps if step.slot not in taken]
            frontier = _best_per_cause(self._ranked(grown, rows))
            found += frontier
            frontier = frontier[: 1 if frontier and self._is_exact(frontier[0], rows) else 3]
        return self._ranked(found, rows)

    def _input_steps(self) -> list[Step]:
        tensors = sorted(self.case.inputs, key=lambda tensor: -int(np.prod(tensor.shape)))[:_MOST_INPUTS]
        return [step for cause in all_causes() for tensor in tensors for step in cause.on_input(self.case, tensor)]

    def _screen(self, theories: Sequence[Theory]) -> None:
        for frames, kept in _ROUNDS:
            rows = self.telling[: frames * self._boost]
            theories = _best_per_run(self._ranked(theories, rows))
            if theories and self._is_exact(theories[0], rows) and not self.case.form.ranks:
                kept = 3
            theories = list(dict.fromkeys([*theories[: kept - 2], *_best_per_cause(theories)[: max(3, kept // 2)]]))
        self._keep(theories)

    def _tune(self, theories: Sequence[Theory]) -> None:
        rows = self.telling[: _FITTING_FRAMES * self._boost]
        for theory in theories:
            for slot in [step.slot for step in theory.on_inputs]:
                step = next(step for step in theory.steps if step.slot == slot)
                for index in range(len(list(cause_of(step).families(self.case, step)))):
                    if self._is_done() or self.case.spare < CONFIRMING_RESERVE:
                        return
                    family = list(cause_of(step).families(self.case, step))[index]
                    tuned = fit(self.case, theory, family, rows, CONFIRMING_RESERVE)
                    self._keep([tuned])
                    theory = min(theory, tuned, key=lambda candidate: self.case.error(candidate, self.telling))
                    step = next(step for step in theory.steps if step.slot == slot)
                    if self.case.error(theory, self.telling) > 1.5 * self.case.error(self.tried[0], self.telling):
                        break

    def _extend(self, start: Theory, steps: Sequence[Step]) -> None:
        """Add a second fault, then choose the form of the first again, now that the second no longer hides it."""
        taken = {step.slot for step in start.on_inputs}
        others = [start.plus(step) for step in steps if step.slot not in taken]
        if not self._affords(len(others)):
            return
        before = self.tried[0]
        self._screen(others)
        best = self.tried[0]
        if best is before and self._is_good():
            return
        best = next((theory for theory in self.tried if len(theory.on_inputs) > len(taken)), best)
        siblings = [best.plus(step) for step in steps if step.slot in taken]
        if not self._is_done() and self._affords(len(siblings)):
            self._screen([best, *siblings])
        self._keep([Theory((step,)).plus(*best.without(*best.on_inputs).steps) for step in best.on_inputs])
        self._tune([next((theory for theory in self.tried if theory.causes == best.causes), best)])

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

    def _is_good(self) -> bool:
        best = self.tried[0]
        return self.case.error(best, self.telling) <= (QUANTIZATION if self.case.is_quantized(best) else ROUNDING)


def split(case: Case, theory: Theory) -> tuple[Array, Array]:
    """Rows to choose on and rows to confirm on, each worst first, and alike in how wrong they are."""
    ordered = _worst_first(case, theory, case.rows)
    return ordered[::2], ordered[1::2]


def representative(case: Case, theory: Theory, rows: Array, count: int) -> Array:
    """Rows from the whole range of errors, and the outliers, which are all that a rare fault shows in."""
    rows = _worst_first(case, theory, rows)
    if not len(rows):
        return rows
    rare = rows[outliers(case.errors(theory, rows))][: count // 2]
    return np.concatenate([rare, spaced(rows[~np.isin(rows, rare)], count - len(rare))])


def _worst_first(case: Case, theory: Theory, rows: Array) -> Array:
    rows = case.covered([theory], rows)
    return rows[np.argsort(-case.errors(theory, rows), kind="stable")] if len(rows) else rows


def _telling(case: Case, lead: Theory, rows: Array, count: int) -> Array:
    """Rows on which the lead does badly, ordered so that the first few already differ from one another."""
    errors = case.errors(lead, rows)
    rare = rows[outliers(errors)][: count // 2]
    wrong = max(count, min(len(rows) // 2, int(np.sum(errors > EXACT))))
    usual = spaced(rows[len(rare) : wrong], count - len(rare))
    return np.concatenate([rare, np.random.default_rng(0).permutation(usual)])


def _price(theory: Theory) -> float:
    return float(np.prod([_PRICE_OF_A_FIT if step.is_fitted else _PRICE_OF_A_STEP for step in theory.steps]))


def _best_per_cause(ranked: Iterable[Theory]) -> list[Theory]:
    best: dict[frozenset[str], Theory] = {}
    for theory in ranked:
        best.setdefault(theory.causes, theory)
    return list(best.values())


def _best_per_run(ranked: Sequence[Theory]) -> list[Theory]:
    """Theories with the same inputs share their inferences, and so count once."""
    best: dict[tuple[str, ...], Theory] = {}
    for theory in ranked:
        best.setdefault(keys_of(theory.on_inputs), theory)
    return list(best.values())
