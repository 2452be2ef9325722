"""Gives the values in a file their shape and axis order. Only axes of length 1 come and go unasked."""

import math
import re
from collections.abc import Sequence

from xcheck.records.errors import InputError
from xcheck.records.tensors import fits

Shape = tuple[int, ...]
Pattern = tuple[int | None, ...]


def fill(pattern: Pattern, size: int) -> Shape | None:
    """The one shape of that pattern with that many values."""
    known, free = math.prod(axis for axis in pattern if axis is not None), pattern.count(None)
    if free > 1 or (size != known and not (free and known and size % known == 0)):
        return None
    return tuple(size // known if axis is None else axis for axis in pattern)


def conformed(shape: Shape, pattern: Pattern) -> Shape | None:
    """`shape` as the pattern has it, if it is flat or differs only in axes of length 1."""
    if fits(shape, pattern):
        return shape
    if shape[:1] == (1,) and fits(shape[1:], pattern):
        return shape[1:]
    if fits((1, *shape), pattern) and len(shape) > 1:
        return (1, *shape)
    filled = fill(pattern, math.prod(shape))
    return filled if filled is not None and (len(_long(shape)) <= 1 or _long(shape) == _long(filled)) else None


def transposition(layout: str, rank: int) -> Shape:
    """The axes, as for numpy.transpose, that turn this stored layout into the other one."""
    if layout.lower() in ("nhwc", "nchw"):
        if rank < 3:
            return tuple(range(rank))
        first, middle, last = range(rank - 3, rank)
        return (*range(first), *((last, first, middle) if layout.lower() == "nhwc" else (middle, last, first)))
    axes = tuple(int(word) for word in layout.split(",")) if re.fullmatch(r"\d{1,2}(, ?\d{1,2})+", layout) else ()
    if not axes or sorted(axes) != list(range(len(axes))):
        raise InputError(f"The layout {layout} is unknown. Give nhwc, nchw, or an order of axes such as 2,0,1.")
    if len(axes) == rank + 1 and axes[0] == 0:  # counted with the batch axis
        return tuple(axis - 1 for axis in axes[1:])
    if len(axes) > rank:
        raise InputError(f"The layout {layout} orders {len(axes)} axes, and the tensor has {rank}. Check its shape.")
    return (*range(rank - len(axes)), *(axis + rank - len(axes) for axis in axes))


def before_transposing(pattern: Pattern, axes: Sequence[int]) -> Pattern:
    return tuple(pattern[axes.index(axis)] for axis in range(len(axes)))


def _long(shape: Shape) -> list[int]:
    return [axis for axis in shape if axis != 1]
