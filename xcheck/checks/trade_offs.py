"""Which ports of one reference are worth choosing: those that no other beats, and the fastest that passes."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from xcheck.records.sweep import Cell
from xcheck.records.tensors import Array


def undominated(costs: Array) -> Array:
    """For each row, whether no other is as low in every column and lower in one. NaN is unknown, and beats nothing."""
    known = np.where(np.isnan(costs), np.inf, costs)
    return np.array([not ((known <= row).all(axis=1) & (known < row).any(axis=1)).any() for row in known], bool)


def marked(cells: Sequence[Cell]) -> list[Cell]:
    """The cells, with `best_trade_off` and `fastest` set. Quality is top-1, and at equal top-1 the distance."""
    judged = [cell for cell in cells if cell.verdict and (cell.distance is not None or cell.accuracy.top1 is not None)]
    ranks = {quality: rank for rank, quality in enumerate(sorted({_shortfall(cell) for cell in judged}))}
    costs = [(ranks[_shortfall(cell)], cell.latency_ms, cell.size_bytes, cell.arena_bytes) for cell in judged]
    best = {cell.name for cell, is_best in zip(judged, undominated(np.array(costs, float).reshape(-1, 4))) if is_best}
    passing = [cell for cell in cells if cell.verdict == "pass" and cell.latency_ms is not None]
    fastest = min(passing, key=lambda cell: cell.latency_ms or 0, default=None)
    return [dataclasses.replace(cell, best_trade_off=cell.name in best, fastest=cell is fastest) for cell in cells]


def _shortfall(cell: Cell) -> tuple[float, float]:
    return -(cell.accuracy.top1 or 0), np.inf if cell.distance is None else cell.distance
