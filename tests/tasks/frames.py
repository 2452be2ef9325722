"""Stores frames whose shapes or outputs vary, as a user would import them."""

from pathlib import Path

import numpy as np

import xcheck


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
