"""Seeded outputs for the benchmarks, and a quick way to store them."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from xcheck.recording.filing import Filing
from xcheck.recording.recording import Recording
from xcheck.records.experiment import Provenance
from xcheck.records.frames import FrameBatch
from xcheck.store.repo import Repo


def softmax_blocks(frames: int, *, classes: int = 1000, noise: float = 0.0) -> Iterator[np.ndarray]:
    """The same confident logits on every call, plus normal noise of this size."""
    logits_generator, noise_generator = np.random.default_rng(1), np.random.default_rng(2)
    for start in range(0, frames, 2000):
        shape = (min(2000, frames - start), classes)
        logits = 4 * logits_generator.standard_normal(shape, np.float32)
        if noise:
            logits += noise * noise_generator.standard_normal(shape, np.float32)
        scores = np.exp(logits - logits.max(axis=1, keepdims=True))
        yield scores / scores.sum(axis=1, keepdims=True)


def close_to(values: np.ndarray) -> np.ndarray:
    return values * np.float32(1 - 1e-5)


def record(repo: Path, name: str, blocks: Iterable[np.ndarray], *, order: np.ndarray | None = None, **options) -> None:
    """`order` gives each frame's number, where that is not its position."""
    filing, done = Filing(name, **options), 0
    with (
        Repo(repo, create=True) as store,
        Recording(store, filing, filing.new_experiment(Provenance(), FrameBatch([]))) as recording,
    ):
        for block in blocks:
            numbers = range(done, done + len(block)) if order is None else order[done : done + len(block)].tolist()
            recording.add(FrameBatch([f"frame_{number:08d}.JPEG" for number in numbers], {"output": block}))
            done += len(block)
