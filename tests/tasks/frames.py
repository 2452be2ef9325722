"""Stores frames whose shapes or outputs vary, as a user would import them."""

from pathlib import Path

import numpy as np

import xcheck

ELBOWS_SWAPPED = [*range(7), 8, 7, *range(9, 17)]  # in COCO's order of joints


def store_frames(name, frames, **options):
    """Each frame is an array, or a dict of arrays by output."""
    Path(name).mkdir()
    for number, frame in enumerate(frames):
        np.savez(Path(name) / f"{number:04}.npz", **(frame if isinstance(frame, dict) else {"output": frame}))
    return xcheck.import_results(name, name=name, **options)


def figures(result):
    """The metrics of a comparison's only output."""
    (found,) = result.outputs.values()
    return found
