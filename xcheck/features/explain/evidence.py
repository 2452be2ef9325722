"""Measures the evidence for the search's best theories on frames that it has not seen, and words the outcome."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from xcheck.features.explain.case import FEW_FRAMES, Case, representative
from xcheck.features.explain.result import Finding
from xcheck.features.explain.rules import (
    LIMITS,
    Evidence,
    Standing,
    beats_rival,
    decide,
    is_nearer,
    is_noise,
    is_suspect,
    share_removed,
)
from xcheck.features.explain.search import Search, priced
from xcheck.features.explain.theory import Step, Theory
from xcheck.numerics.statistics import paired_t
from xcheck.records.errors import counted
from xcheck.records.tensors import Array, Tensors

_FINALISTS = 4
_MOST_FRAMES = 192


@dataclass(frozen=True)
class Tested:
    """The best theory, without the faults that are no nearer."""

    theory: Theory = field(default_factory=Theory)
    evidence: dict[Step, Evidence] = field(default_factory=dict)
    findings: tuple[Finding, ...] = ()
    suspect: Step | None = None  # where no fault is nearer beyond doubt, the one that may be

    @property
    def standings(self) -> set[Standing]:
        return set(map(decide, self.evidence.values()))

    @property
    def reproduces(self) -> bool:
        return bool(self.evidence) and "explains part" not in self.standings


def put_to_the_test(search: Search, ranked: Sequence[Theory]) -> Tested:
    """First on a few frames, and on all that the budget allows where those do not settle it."""
    case, finalists = search.case, _finalists(ranked)
    if not finalists:
        return Tested()
    # What the records say was not chosen on any frame.
    is_recorded = all(step.is_recorded for step in finalists[0].steps)
    unseen = case.covered(finalists[:1], case.rows if is_recorded else search.held_out)
    finalists = [theory for theory in finalists if 2 * len(case.covered([theory], unseen)) >= len(unseen)]
    unseen = case.covered(finalists, unseen)
    if not len(unseen):
        return _unconfirmable(search, ranked[0])
    lead = finalists[0].without(*finalists[0].on_inputs) if finalists[0].on_inputs else Theory()
    rows = representative(case, lead, unseen, FEW_FRAMES + FEW_FRAMES // 2)
    tested = _test(case, finalists, rows)
    if tested.standings != {"reproduces"} or min(e.share for e in tested.evidence.values()) < LIMITS.major_share:
        runs = sum(bool(theory.on_inputs) for theory in finalists) + len(finalists[0].on_inputs) + 1
        count = min(_MOST_FRAMES, max(case.spare // runs if runs else _MOST_FRAMES, 2 * FEW_FRAMES))
        more = representative(case, lead, np.setdiff1d(unseen, rows), count)
        tested = _test(case, finalists, np.concatenate([rows, more])) if len(more) else tested
    return tested if tested.evidence or tested.suspect else _unconfirmable(search, ranked[0])


def _finalists(ranked: Sequence[Theory]) -> list[Theory]:
    """The best theories that bring a cause of their own, a rival for each of the first's, and the best single fault."""
    best: list[Theory] = []
    for theory in ranked:
        if theory.steps and not any(other.causes <= theory.causes for other in best):
            best.append(theory)
    rivals = [_rival(best[0], step, best) for step in best[0].steps] if best else []
    simplest = next((theory for theory in best if len(theory.steps) == 1), None)
    return list(dict.fromkeys([*best[: _FINALISTS - 1], *filter(None, [*rivals, simplest])]))


def _test(case: Case, finalists: Sequence[Theory], rows: Array) -> Tested:
    case.prepare(finalists, rows)
    ranked = sorted(finalists, key=lambda theory: priced(case.error(theory, rows), theory))
    ranked = [theory for theory in ranked if not any(_supersedes(case, other, theory, rows) for other in ranked)]
    for theory in ranked:
        # Two faults may only undo one another.
        while theory.steps and (len(theory.steps) == 1 or is_nearer(measure(case, theory, theory.steps, rows, ranked))):
            evidence = {step: measure(case, theory, [step], rows, ranked) for step in theory.steps}
            idle = [step for step in theory.steps if not is_nearer(evidence[step])]
            if not idle:
                findings = [_finding(case, theory, step, rows, evidence[step], ranked) for step in theory.steps]
                findings.sort(key=lambda finding: -(finding.error_without or 0))
                return Tested(theory, evidence, tuple(findings))
            theory = theory.without(min(idle, key=lambda step: evidence[step].share))
    singles = (theory for theory in ranked if len(theory.steps) == 1 and theory.on_inputs)
    suspects = (one.steps[0] for one in singles if is_suspect(measure(case, one, one.steps, rows, ranked)))
    return Tested(suspect=next(suspects, None))


def _supersedes(case: Case, simpler: Theory, other: Theory, rows: Array) -> bool:
    """Where one fault leaves only noise, several unrelated ones that leave a little less are no rival."""
    if len(simpler.steps) >= len(other.steps) or simpler.causes & other.causes or not case.is_quantized:
        return False
    error = case.error(simpler, rows)
    is_major = share_removed(error, case.error(Theory(), rows)) >= LIMITS.dominant_share
    return is_major and is_noise(error, case.noise(simpler).level)


def measure(case: Case, theory: Theory, steps: Sequence[Step], rows: Array, others: Sequence[Theory]) -> Evidence:
    """For these steps of the theory."""
    base, step = theory.without(*steps), steps[0]
    errors, without = case.errors(theory, rows), case.errors(base, rows)
    pattern, pattern_without = _pattern_errors(case, theory, rows), _pattern_errors(case, base, rows)
    gains = surplus = without - errors
    pattern_gains = pattern_without - pattern
    noise = case.noise(theory)
    if (
        case.precision is None
        and not is_noise(errors.mean(), noise.level)
        and not any(s.is_fitted for s in theory.steps)
    ):
        # The port may be quantized without showing it. A fit could stand in for anything under that much noise.
        is_major = share_removed(errors.mean(), case.error(Theory(), rows)) > LIMITS.dominant_share
        noise = case.noise(theory, "int8") if is_major else noise
    if (
        any(step.is_on_inputs for step in steps)
        and noise.step
        and 0 < share_removed(errors.mean(), without.mean()) < LIMITS.decisive_share
    ):
        # A port drifts as a sound one of its own loudness does, and not as the loudest.
        alike = [one for one in case.noise().quieter if errors.mean() <= LIMITS.noise_margin * one.level]
        sound = _mimicry(case, theory, base, next((one.step for one in alike if one.step), noise.step), rows)
        surplus = gains - sound.gain / np.maximum(errors + without, LIMITS.exact)
        gains = gains - sound.drift / np.maximum(errors + without, LIMITS.exact)
        pattern_gains = pattern_gains - sound.pattern_drift / np.maximum(pattern + pattern_without, LIMITS.exact)
    rival = None if step.is_recorded else _rival(theory, step, others)
    return Evidence(
        frames=len(rows),
        frames_nearer=int(np.count_nonzero(errors < without / 2)),
        error=float(errors.mean()),
        error_without=float(without.mean()),
        error_unexplained=case.error(Theory(), rows),
        t=paired_t(_tempered(gains, errors + without)),
        pattern_t=paired_t(_tempered(pattern_gains, pattern + pattern_without)),
        pattern_share=share_removed(
            float(pattern_without.mean() - pattern_gains.mean()), float(pattern_without.mean())
        ),
        noise=noise.level,
        surplus_t=paired_t(_tempered(surplus, errors + without)),
        rival_t=_lead_over(case, theory, rival, rows) if rival else math.inf,
        rival_is_freer=rival is not None and rival.freedom > theory.freedom,
        may_be_dull=step.is_on_inputs and not step.is_recorded,
        is_second_guess=bool(base.steps) and not step.is_recorded,
        is_fitted_to_outputs=all(step.is_fitted and step.is_on_outputs for step in steps),
        fitted_numbers=sum(step.fitted_numbers for step in steps),
        tests=sum(len(other.steps) for other in others),
    )


def _tempered(gains: Array, errors: Array) -> Array:
    """So that a few frames on the edge between two answers, whose errors are huge, do not drown the rest."""
    return np.asarray(gains / (errors + errors.mean() / 2 + LIMITS.exact))


def _rival(theory: Theory, step: Step, ranked: Sequence[Theory]) -> Theory | None:
    """The best theory that does without this cause, and brings another."""
    return next((other for other in ranked if step.cause not in other.causes and other.causes - theory.causes), None)


def _lead_over(case: Case, theory: Theory, rival: Theory, rows: Array) -> float:
    """By the whole error or by its pattern, whichever tells the two apart better."""
    ours, theirs = case.errors(theory, rows), case.errors(rival, rows)
    if max(ours.mean(), theirs.mean()) <= LIMITS.exact:
        return 0.0
    if share_removed(ours.mean(), theirs.mean()) >= LIMITS.decisive_share:
        return math.inf
    pairs = (ours, theirs), (_pattern_errors(case, theory, rows), _pattern_errors(case, rival, rows))
    return max((paired_t(_tempered(other - own, other + own)) for own, other in pairs), key=abs)


def _pattern_errors(case: Case, theory: Theory, rows: Array) -> Array:
    return case.distance(theory).pattern_errors(*case.pair(theory, rows))


class _Mimicry(NamedTuple):
    """How much of a fault a sound port seems to have, in squared error: noise dulls a model as a mild fault does."""

    gain: Array  # by which it is nearer to the fault than to the reference
    drift: Array  # towards the fault, even where it stays nearer to the reference
    pattern_drift: Array


def _mimicry(case: Case, theory: Theory, base: Theory, sound: Step, rows: Array) -> _Mimicry:
    nothing = np.zeros(len(rows))
    if any(step.variant for step in base.steps):
        return _Mimicry(nothing, nothing, nothing)
    distance = case.distance(Theory())
    plain, faulty, noisy = (case.predicted(one, rows) for one in (base, theory, base.plus(sound)))

    def gain_and_drift(errors: Callable[[Tensors, Tensors], Array]) -> tuple[Array, Array]:
        gain = errors(plain, noisy) ** 2 - errors(faulty, noisy) ** 2
        return gain, gain + errors(plain, faulty) ** 2

    gain, drift = gain_and_drift(distance.errors)
    _, pattern_drift = gain_and_drift(distance.pattern_errors)
    return _Mimicry(*(values if values.mean() > 0 else nothing for values in (gain, drift, pattern_drift)))


def _unconfirmable(search: Search, theory: Theory) -> Tested:
    """A theory that is exact wherever the port is wrong, when no such frame was left to test it on."""
    case = search.case
    rows = case.covered([theory], search.telling)
    if len(theory.steps) != 1 or theory.steps[0].is_fitted or not len(rows) or case.form.ranks:
        return Tested()
    evidence = measure(case, theory, theory.steps, rows, [theory])
    is_rest_fine = not len(search.held_out) or is_noise(case.error(Theory(), search.held_out), evidence.noise)
    if not is_rest_fine or evidence.share < LIMITS.decisive_share or is_noise(evidence.error_without, evidence.noise):
        return Tested()
    found = _finding(case, theory, theory.steps[0], rows, evidence, [], "No other frame shows the fault to confirm it.")
    return Tested(theory, {}, (found,))


def _finding(
    case: Case, theory: Theory, step: Step, rows: Array, evidence: Evidence, ranked: Sequence[Theory], doubt: str = ""
) -> Finding:
    errors, without = case.errors(theory, rows), case.errors(theory.without(step), rows)
    standing, rival = decide(evidence), _rival(theory, step, ranked)
    if standing == "tied" and rival and not beats_rival(evidence):
        doubt = f"But it does about as well {' and '.join(other.trial for other in rival.steps)}."
    elif standing == "tied":
        doubt = "But the port's answers hardly vary, and any fault that ruins its input might give them."
    elif standing == "explains part":
        doubt = f"That explains only part: a sound port's error is {evidence.noise:.2g}."
    limit = max(LIMITS.noise_margin * float(np.median(errors)), LIMITS.exact)
    which = " not used to choose it" if ranked and not step.is_recorded else ""
    text = (
        f"{step.trial[0].upper()}{step.trial[1:]}{' as well' if len(theory.steps) > 1 else ''}, the reference is "
        f"nearer to the port on {int(np.sum(errors < without))} of {counted(len(rows), 'frame')}"
        f"{which}. The mean error falls from {without.mean():.2g} to {errors.mean():.2g}. "
        f"{'The two records differ in that setting. ' if step.is_recorded else ''}{doubt}"
    )
    return Finding(
        cause=step.cause,
        confirmed=not doubt,
        summary=step.what,
        evidence=text.strip(),
        fix=step.fix,
        parameters={**({"tensor": step.target} if step.target else {}), **step.parameters},
        frames=len(rows),
        reproduced=int(np.sum(errors <= limit)),
        reproduced_without=int(np.sum(without <= limit)),
        error=evidence.error,
        error_without=evidence.error_without,
        standing=standing,
    )
