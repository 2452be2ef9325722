"""`--mask`: which elements of an output belong to real positions rather than padding."""

import numpy as np

from xcheck.records.errors import InputError
from xcheck.records.tensors import Array


class UnusedMaskError(InputError):
    """None of the compared outputs has the mask's axes."""


def kept_elements(mask: Array, shape: tuple[int, ...]) -> Array | None:
    """A frame's mask, broadcast to an output of that shape. None for an output without the mask's axes."""
    axes = mask.squeeze().shape or (1,)
    for first in range(len(shape) - len(axes) + 1):
        if shape[first : first + len(axes)] == axes:
            return np.broadcast_to((mask != 0).reshape(axes + (1,) * (len(shape) - first - len(axes))), shape)
    return None
