"""A repo of 10,000 experiments against one of two, and commands at ten times the usual size."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from scripts.benchmarks import harness
from scripts.benchmarks.synthetic import record, softmax_blocks
from xcheck import samples
from xcheck.recording.filing import Filing
from xcheck.recording.recording import Recording
from xcheck.records.experiment import Provenance
from xcheck.records.frames import FrameBatch
from xcheck.store.repo import Repo

_USUAL = 2000


def measure(folder: Path) -> Iterator[harness.Figure]:
    small, large = folder / "small.db", folder / "large.db"
    _add_experiments(large, 9998)
    for repo in (small, large):
        for name, noise in {"a": 0.0, "b": 1e-4}.items():
            record(repo, name, softmax_blocks(1000, noise=noise), tags="nightly,wanted")
    for command in (("list", "--tags", "nightly,wanted"), ("compare", "a", "b")):
        in_two, in_many = harness.side_by_side(*(harness.xcheck(*command, "--repo", r) for r in (small, large)), runs=9)
        yield harness.at_most(f"`{' '.join(command)}` among 10,000 experiments, against two", in_many, in_two, 1.5)
    usual, tenfold = (_costs(folder / str(frames), frames) for frames in (_USUAL, 10 * _USUAL))
    for name in usual:
        yield harness.at_most(f"`{name}` on 20,000 frames, against 2,000", tenfold[name], usual[name], 10)


def _add_experiments(repo: Path, count: int) -> None:
    batch = FrameBatch(["0", "1"], {"output": np.eye(2, dtype=np.float32)})
    filing = Filing(tags="nightly")
    with Repo(repo, create=True) as store:
        store.connection.execute("PRAGMA synchronous = OFF")
        store.connection.execute("PRAGMA journal_mode = MEMORY")
        for number in range(count):
            named = dataclasses.replace(filing, name=f"run-{number}", tags=f"nightly,build-{number}")
            with Recording(store, named, named.new_experiment(Provenance(), batch)) as recording:
                recording.add(batch)


def _costs(folder: Path, frames: int) -> dict[str, harness.Cost]:
    folder.mkdir()
    rng, repo = np.random.default_rng(0), folder / "xcheck.db"
    np.save(folder / "inputs.npy", rng.random((frames, 32, 32, 3), np.float32))
    np.save(folder / "port.npy", rng.dirichlet(np.ones(len(samples.CLASSES)), frames).astype(np.float32))
    commands = [
        ("run", samples.model_path("float.tflite"), "--data", folder / "inputs.npy", "--name", "a"),
        ("import", folder / "port.npy", "--like", "a", "--name", "b"),
        ("compare", "a", "b", "--show", "all"),
        ("export", "a", "--output", folder / "a.csv"),
        ("inputs", "a", folder / "inputs"),
        ("explain", "a", "b"),
        ("bundle", "a", "b", "--output", folder / "a.zip"),
        ("doctor",),
    ]
    costs = {command[0]: harness.cost(harness.xcheck(*command, "--repo", repo)) for command in commands}
    costs["merge"] = harness.cost(harness.xcheck("merge", repo, "--repo", folder / "merged.db"))
    return costs | {"rm": harness.cost(harness.xcheck("rm", "a", "--repo", repo))}
