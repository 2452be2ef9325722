"""The one-to-one pairing of rows and columns that has the largest total weight."""

import numpy as np

from xcheck.records.tensors import Array


def best_pairs(weights: Array) -> list[tuple[int, int]]:
    """Rows with their columns. A weight of 0 forbids a pair, and none is negative."""
    rows, columns = np.flatnonzero(weights.any(axis=1)), np.flatnonzero(weights.any(axis=0))
    if not len(rows):
        return []
    if len(rows) > len(columns):
        return sorted((row, column) for column, row in best_pairs(weights.T))
    usable = weights[np.ix_(rows, columns)]
    chosen = usable.argmax(axis=1)
    if len(set(chosen.tolist())) < len(rows):  # nearly always, every row can have its favorite
        chosen = _hungarian(-usable)
    return [pair for pair in zip(rows.tolist(), columns[chosen].tolist()) if weights[pair] > 0]


def _hungarian(cost: Array) -> Array:
    """Each row's column, by shortest augmenting paths. There are at least as many columns as rows."""
    height, width = cost.shape
    row_price, column_price = np.zeros(height), np.zeros(width)
    column_of, row_of = np.full(height, -1), np.full(width, -1)
    for start in range(height):
        distance, came_from, is_reached = np.full(width, np.inf), np.full(width, -1), np.zeros(width, bool)
        row, length = start, 0.0
        while row >= 0:
            through_row = length + cost[row] - row_price[row] - column_price
            is_shorter = (through_row < distance) & ~is_reached
            distance[is_shorter], came_from[is_shorter] = through_row[is_shorter], row
            remaining = np.where(is_reached, np.inf, distance)
            length = remaining.min()
            nearest = np.flatnonzero(remaining == length)
            column = nearest[row_of[nearest].argmin()]  # a free column among equals ends the search
            is_reached[column], row = True, row_of[column]
        taken = is_reached & (row_of >= 0)
        row_price[start] += length
        row_price[row_of[taken]] += length - distance[taken]
        column_price[is_reached] -= length - distance[is_reached]
        while column >= 0:
            row = row_of[column] = came_from[column]
            column_of[row], column = column, column_of[row]
    return column_of
