"""Fits the continuous parameters of a step, by damped Gauss-Newton on finite differences."""

import numpy as np

from xcheck.diagnosis.case import Case
from xcheck.diagnosis.noise import EXACT
from xcheck.diagnosis.theory import Family, Theory
from xcheck.records.tensors import Array

_MOST_ROUNDS = 10
_DAMPINGS = (1e-4, 0.03, 0.7)
_LONGEST_MOVE = 6.0  # in strides
_LEAST_GAIN = 0.95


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
