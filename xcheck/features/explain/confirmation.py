"""Tests the search's choice on frames that it has not seen."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from xcheck.features.explain.case import Case, representative
from xcheck.features.explain.distance import (
    DECISIVE,
    EXACT,
    QUANTIZATION,
    ROUGH_QUANTIZATION,
    ROUNDING,
    SUGGESTIVE_T,
    beats,
    tolerance,
)
from xcheck.features.explain.result import Finding
from xcheck.features.explain.search import Search
from xcheck.features.explain.theory import Step, Theory
from xcheck.numerics.values import spaced
from xcheck.records.errors import counted
from xcheck.records.tensors import Array

_FRAMES = 48
_CHEAP_FRAMES = 256
_FEWEST_NOISY_FRAMES = 3  # on fewer, some theory matches the few levels of an 8-bit output by chance
_FITTED_SHARE = 0.7  # of the error without it, at most
_MARKED_SHARE = 0.8
_NOISY = 0.25  # what a sound 8-bit model reaches on inputs unlike its own
_TIED = 1.2
_NEARLY = 1.5  # times the least error
_FOLLOWED = 0.5  # of the port's variety; a constant prediction leaves about 0.7
_COLLAPSED = 0.3  # the variety of a port that gives nearly one answer to everything


@dataclass(frozen=True)
class Confirmation:
    theory: Theory
    findings: tuple[Finding, ...] = ()
    remark: str | None = None


def confirm(search: Search, ranked: Sequence[Theory]) -> Confirmation:
    case, theory = search.case, _choice(search, ranked)
    rows = _rows(search, theory)
    theory = _pruned(case, theory, rows) if len(rows) else Theory()
    if simpler := _simpler(search, theory, ranked):
        rows = _rows(search, simpler)
        theory = _pruned(case, simpler, rows) if len(rows) else Theory()
    if not theory.steps:
        return _unconfirmable(search, ranked[0]) or _suspected(search, ranked) or Confirmation(Theory())
    errors, plain = case.errors(theory, rows), case.errors(Theory(), rows)
    if not reproduces(case, theory, errors, plain):
        remark = (
            f"{_trials(theory)}, the error falls from {plain.mean():.2g} to {errors.mean():.2g}. "
            "That is closer, but no reproduction."
        )
        return _suspected(search, ranked) or Confirmation(Theory(), remark=remark)
    if _is_a_layer(case, theory, errors, plain):
        return Confirmation(Theory())
    is_dull = _is_collapsed(case, theory) and errors.mean() > ROUNDING
    rivals = [other for other in _rivals(theory, ranked) if _holds_up(case, theory, other, rows, is_dull)]
    is_rough = _is_rough(case, theory, rows)
    doubts = {step: _doubt(step, rivals, is_rough and not _stands_alone(case, step, rows)) for step in theory.steps}
    findings = [_finding(case, theory, step, rows, doubt) for step, doubt in doubts.items()]
    caveat = "The port gives nearly one answer to everything, so the numbers in this cause are only a rough guess."
    findings.sort(key=lambda finding: -(finding.error_without or 0))
    return Confirmation(theory, tuple(findings), caveat if is_dull else None)


def _choice(search: Search, ranked: Sequence[Theory]) -> Theory:
    """The best theory. Of an 8-bit port's dull answer, a fit mostly absorbs the bias, so it must gain more."""
    case, best = search.case, ranked[0]
    if not (best.on_inputs and case.is_quantized(best) and _is_collapsed(case, best)):
        return best
    unfitted = best.without(*(step for step in best.on_outputs if step.is_fitted))
    best = unfitted if case.error(unfitted, search.telling) <= QUANTIZATION else best
    near = (t for t in ranked if case.error(t, search.telling) <= _NEARLY * case.error(best, search.telling))
    return next((theory for theory in near if len(theory.on_inputs) == _freedom(theory) == 1), best)


def _simpler(search: Search, theory: Theory, ranked: Sequence[Theory]) -> Theory | None:
    """Fewer faults in the outputs that do as well. Two softmax faults imitate swapped logits and probabilities."""
    case, rows = search.case, spaced(search.choosing, _CHEAP_FRAMES)
    for other in (*search.leads, *ranked) if not theory.on_inputs else ():
        is_simpler = 0 < len(other.steps) < len(theory.steps) and not (other.on_inputs or other.causes & theory.causes)
        if is_simpler and case.error(other, rows) <= _TIED * case.error(theory, rows):
            return other
    return None


def _is_a_layer(case: Case, theory: Theory, errors: Array, plain: Array) -> bool:
    """A fit can mimic a wrong layer near the input. Where the layers can be compared, they settle it."""
    is_fitted = any(step.is_fitted for step in theory.steps)
    if not is_fitted or not case.port.bad_layer or errors.mean() <= (0.02 if theory.on_inputs else 0.2) * plain.mean():
        return False
    found = case.port.bad_layer()
    return found is not None and found.has_same_inputs


def _is_rough(case: Case, theory: Theory, rows: Array) -> bool:
    """Whether another theory may well leave as little."""
    error = case.error(theory, rows)
    if not case.is_quantized(theory):  # fits can stand in for one another, and in float the right ones leave nothing
        return sum(step.is_fitted for step in theory.steps) > 1 and bool(theory.on_inputs) and error > ROUNDING
    if len(rows) < _FEWEST_NOISY_FRAMES or (len(theory.steps) > 1 and case.form.is_classifier and error > _NOISY):
        return True
    if theory.on_inputs and len(theory.on_outputs) > 1 and case.form.is_classifier:
        return True  # an input that dulls the answer, and two steps that turn it into any other
    if not (theory.on_inputs and _is_collapsed(case, theory)):
        return False
    is_decisive = _freedom(theory) == 1 and error <= min(_NOISY, DECISIVE * case.error(Theory(), rows))
    # One class id for nearly every frame is a single observation, which some wrong theory is bound to match.
    if not case.form.ranks and (error <= QUANTIZATION or is_decisive):
        return False
    return bool(_unbiased_errors(case, theory, rows).mean() >= _FOLLOWED * case.yardstick(theory).variety)


def _unbiased_errors(case: Case, theory: Theory, rows: Array) -> Array:
    """The errors less what is common to all frames. Of a dull answer, only the right theory follows the changes."""
    residuals = case.residuals(theory, rows)
    return np.asarray(np.linalg.norm(residuals - residuals.mean(axis=0), axis=1))


def _doubt(step: Step, rivals: Sequence[Theory], is_rough: bool) -> str:
    """Why the step is not confirmed, or nothing."""
    if rival := next((rival for rival in rivals if step.cause not in rival.causes), None):
        return f" But it does about as well {' and '.join(other.trial for other in rival.steps)}."
    return " That is too rough a match to confirm." * is_rough


def _stands_alone(case: Case, step: Step, rows: Array) -> bool:
    """Whether the step is evident from the outputs, whatever the rest of its theory is worth."""
    if step.is_on_inputs or step.is_fitted or len(rows) < _FEWEST_NOISY_FRAMES:
        return False
    return beats(case.errors(Theory((step,)), rows), case.errors(Theory(), rows), _FITTED_SHARE)


def reproduces(case: Case, theory: Theory, errors: Array, plain: Array) -> bool:
    """Whether what the theory leaves is noise, or a sliver of what there was to explain."""
    yardstick, error, share = case.yardstick(theory), float(errors.mean()), float(errors.mean() / plain.mean())
    is_fitted = any(step.is_fitted for step in theory.on_inputs)
    if error <= EXACT or (error <= ROUNDING and error <= DECISIVE * yardstick.variety):
        return True
    if not case.is_quantized(theory):
        most = (0.15 if is_fitted else 0.35) * min(float(plain.mean()), 1.0)
        return error <= min(most, DECISIVE * yardstick.variety)
    if not case.form.is_classifier and error <= ROUGH_QUANTIZATION and share <= 0.15:
        return True
    if len(theory.steps) > 2 and error > (QUANTIZATION if theory.on_inputs else _NOISY):  # so many come near anything
        return False
    if _is_collapsed(case, theory):  # many faults lead to one dull answer
        is_flexible = is_fitted or len(theory.on_inputs) > 1
        return share <= 0.5 and error <= (0.6 * yardstick.variety if is_flexible else ROUGH_QUANTIZATION)
    if error > min(ROUGH_QUANTIZATION, 0.6 * yardstick.variety):
        return False
    if fitted := [step for step in theory.steps if step.is_fitted]:  # a fit can absorb the bias of a sound model
        most = 0.5 if error <= _NOISY and all(step.is_marked for step in fitted) else 0.4
        return share <= most or (error <= QUANTIZATION < plain.mean())
    return error <= QUANTIZATION or share <= 0.75


def _is_collapsed(case: Case, theory: Theory) -> bool:
    yardstick = case.yardstick(theory)
    return yardstick.variety < _COLLAPSED * yardstick.own_variety


def _rows(search: Search, theory: Theory) -> Array:
    count = _FRAMES * (2 if search.case.form.ranks else 1) if theory.on_inputs else _CHEAP_FRAMES
    cheap = theory.without(*theory.on_inputs) if theory.on_inputs else Theory()
    return search.case.covered([theory], representative(search.case, cheap, search.held_out, count))


def _pruned(case: Case, theory: Theory, rows: Array) -> Theory:
    """The theory without the steps that do not prove their worth, the least useful going first."""
    while theory.steps:
        errors = case.errors(theory, rows)
        without = {step: case.errors(theory.without(step), rows) for step in theory.steps}
        idle = [step for step, rest in without.items() if not beats(errors, rest, _share(case, theory, step, rest))]
        if not idle:
            break
        theory = theory.without(min(idle, key=lambda step: without[step].mean()))
    return theory


def _share(case: Case, theory: Theory, step: Step, without: Array) -> float:
    """How far a step must lower the error. A sound 8-bit model is a little biased, and clips a little."""
    is_flexible = step.is_fitted or step.cause == "clipping"
    if is_flexible and without.mean() <= ROUNDING and any(o.is_fitted for o in theory.on_inputs if o is not step):
        return 0.0  # it only takes up what the other fit left
    is_afterthought = is_flexible and step.is_on_outputs and len(theory.steps) > 1
    if is_afterthought and without.mean() <= QUANTIZATION and case.is_quantized(theory):
        return 0.0  # the other faults leave only an 8-bit port's own noise, which a fit would absorb
    # Where frames hardly differ, as an autoencoder's do, what another fault leaves of a sound model's noise is large.
    is_magnified = len(theory.steps) > 1 and not case.form.is_classifier
    if is_flexible and (without.mean() <= QUANTIZATION or is_magnified) and case.looks_quantized:
        return 0.35
    if step.is_marked and case.looks_quantized:
        return _MARKED_SHARE
    return _FITTED_SHARE if step.is_fitted else 0.9


def _rivals(theory: Theory, ranked: Sequence[Theory]) -> list[Theory]:
    """The best theories that do without one of this one's causes, and bring another."""
    others = [other for other in ranked if theory.causes - other.causes and other.causes - theory.causes]
    return others[:2]


def _holds_up(case: Case, theory: Theory, rival: Theory, rows: Array, is_dull: bool) -> bool:
    rows, share = case.covered([rival], rows), 0.9 if is_dull else 0.95
    if is_dull and len(rows) and beats(_unbiased_errors(case, theory, rows), _unbiased_errors(case, rival, rows)):
        return False
    if len(rows) and _freedom(rival) > _freedom(theory):  # the specific cause wins a tie
        return beats(case.errors(rival, rows), case.errors(theory, rows), 1.0 if is_dull else 0.9)
    few = spaced(rows, 12)  # most rivals fall at once
    return bool(len(rows)) and not any(
        beats(case.errors(theory, some), case.errors(rival, some), share) for some in (few, rows)
    )


def _freedom(theory: Theory) -> int:
    return sum(1 + step.is_fitted for step in theory.steps)


def _unconfirmable(search: Search, theory: Theory) -> Confirmation | None:
    """A theory that matches exactly wherever the port is wrong, when no such frame was left to confirm it on."""
    case = search.case
    rows = case.covered([theory], search.telling)
    if len(theory.steps) != 1 or not len(rows) or case.form.ranks or any(step.is_fitted for step in theory.on_inputs):
        return None
    errors, plain = case.errors(theory, rows), case.errors(Theory(), rows)
    is_rest_fine = not len(search.held_out) or case.error(Theory(), search.held_out) <= ROUNDING
    if not is_rest_fine or plain.max() <= 2 * ROUNDING or errors.mean() > 0.1 * plain.mean():
        return None
    doubt = " No other frame shows the fault, so none could confirm it."
    return Confirmation(
        theory, tuple(_finding(case, theory, step, rows, doubt, held_out=False) for step in theory.steps)
    )


def _suspected(search: Search, ranked: Sequence[Theory]) -> Confirmation | None:
    """One fault that leaves only an 8-bit port's noise on both halves, but has not proved itself."""
    case, theory = search.case, next((theory for theory in ranked if len(theory.steps) == 1), Theory())
    if not theory.steps or not case.is_quantized(theory) or _is_collapsed(case, theory):
        return None
    if any(step.is_fitted for step in theory.on_outputs):  # the bias of a sound model fits as well
        return None
    (step,), rows = theory.steps, _rows(search, theory)
    if len(rows) < _FEWEST_NOISY_FRAMES:
        return None
    errors, plain = case.errors(theory, rows), case.errors(Theory(), rows)
    share = _FITTED_SHARE if step.is_marked else min(_FITTED_SHARE, _share(case, theory, step, plain))
    is_ahead = case.error(theory, search.telling) <= share * case.error(Theory(), search.telling)
    noise = _NOISY if case.form.is_classifier else ROUGH_QUANTIZATION
    if not (is_ahead and beats(errors, plain, share, SUGGESTIVE_T) and errors.mean() <= noise):
        return None
    if _is_a_layer(case, theory, errors, plain):
        return None
    doubt = " That is too little to confirm it through the port's own noise; more frames may."
    return Confirmation(theory, (_finding(case, theory, step, rows, doubt),))


def _finding(case: Case, theory: Theory, step: Step, rows: Array, doubt: str, held_out: bool = True) -> Finding:
    errors, without = case.errors(theory, rows), case.errors(theory.without(step), rows)
    limit = min(tolerance(errors, case.is_quantized(theory)), max(float(without.max()) / 2, EXACT))
    hits, misses = int(np.sum(errors <= limit)), int(np.sum(without <= limit))
    otherwise = "as it is" if len(theory.steps) == 1 else "without that"
    evidence = (
        f"{_trials(Theory((step,)))}{'' if len(theory.steps) == 1 else ' as well'}, the reference reproduces {hits} of "
        f"{counted(len(rows), 'frame')}{' not used to choose this' * held_out}; {otherwise}, {misses}. "
        f"The mean error falls from {without.mean():.2g} to {errors.mean():.2g}.{doubt}"
    )
    parameters = {**({"tensor": step.target} if step.target else {}), **step.parameters}
    counts = (len(rows), hits, misses, float(errors.mean()), float(without.mean()))
    return Finding(step.cause, not doubt, step.what, evidence, step.fix, parameters, *counts)


def _trials(theory: Theory) -> str:
    text = " and ".join(step.trial for step in theory.steps)
    return text[0].upper() + text[1:]
