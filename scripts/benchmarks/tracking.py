"""Searching and browsing 10,000 experiments, a history of 1,000 points, and how well steps are found."""

import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import xcheck
from scripts.benchmarks import harness
from scripts.benchmarks.synthetic import record, softmax_blocks
from xcheck import samples
from xcheck.features.history.changes import latency_levels
from xcheck.features.ui.server import application
from xcheck.recording.filing import Filing
from xcheck.recording.recording import Recording
from xcheck.records.errors import quietly
from xcheck.records.experiment import Provenance
from xcheck.records.frames import FrameBatch
from xcheck.store.repo import Repo

_NIGHTS, _SERIES, _RUNS = 60, 1000, 120


def measure(folder: Path) -> Iterator[harness.Figure]:
    small, large = folder / "small.db", folder / "large.db"
    _add_nights(large, {"long": 1000} | {f"cell-{number}": 100 for number in range(90)})
    for repo in (small, large):
        for name, noise in {"a": 0.0, "b": 1e-4}.items():
            record(repo, name, softmax_blocks(100, noise=noise))
    where = ("--where", "top1 < 0.7 and meta.sdk in ('7', '8') and series like 'cell-1%'")
    lists = harness.xcheck("list", "--repo", small), harness.xcheck("list", *where, "--repo", large)
    plain, searched = harness.side_by_side(*lists, runs=9)
    yield harness.at_most("`list --where` among 10,000 experiments, against `list` of two", searched, plain, 1.5)
    address, slowest = max(_pages(large), key=lambda found: found[1].seconds)
    yield harness.at_most(f"The site's slowest page there, `{address}`, against the same", slowest, plain, 2)
    first = xcheck.list(where="series = 'long'", limit=1, repo=large).experiments[0].id
    history = harness.xcheck("history", "long", "--against", first, "--repo", large)
    harness.cost(history)
    one, whole = harness.side_by_side(harness.xcheck("compare", first, "long", "--repo", large), history, runs=9)
    yield harness.at_most("`history` of 1,000 points with known distances, against one `compare`", whole, one, 3)
    yield from _step_rates(folder)


def _add_nights(repo: Path, series: dict[str, int]) -> None:
    """Each series loses accuracy and speed halfway."""
    rng, names = np.random.default_rng(0), [str(frame) for frame in range(100)]
    scores = rng.dirichlet(np.ones(10), 100).astype(np.float32)
    with Repo(repo, create=True) as store:
        store.connection.execute("PRAGMA synchronous = OFF")
        store.connection.execute("PRAGMA journal_mode = MEMORY")
        for name, night, is_late in ((name, n, 2 * n >= count) for name, count in series.items() for n in range(count)):
            latencies = [rng.normal(1 + is_late, 0.03)] * len(names)
            outputs = {"output": np.concatenate([scores[:50], np.roll(scores[50:], is_late, axis=1)])}
            batch = FrameBatch(names, outputs, labels=scores.argmax(axis=1).tolist(), latencies_ms=latencies)
            filing = Filing(name, replace=True, meta={"sdk": night // 7})
            with Recording(store, filing, filing.new_experiment(Provenance(), batch)) as recording:
                recording.add(batch)


def _pages(repo: Path) -> Iterator[tuple[str, harness.Cost]]:
    client = application(repo).test_client()
    addresses = ["/", "/?sort=-top1&page=100", "/?q=cell-4", "/?where=meta.sdk>3", "/series", "/history?name=long"]
    for address in [*addresses, "/experiment?id=long", "/compare?a=a&b=b", "/sweeps"]:
        times = []
        for _ in range(5):
            began = time.perf_counter()
            assert client.get(address).status_code == 200
            times.append(time.perf_counter() - began)
        yield address, harness.Cost(statistics.median(times), 0)


def _step_rates(folder: Path) -> Iterator[harness.Figure]:
    """Each night's latency is drawn from those of real runs."""
    rng = np.random.default_rng(0)
    np.save(folder / "frames.npy", rng.random((200, 32, 32, 3), np.float32))
    model, options = samples.model_path("float.tflite"), {"data": folder / "frames.npy", "repo": folder / "runs.db"}
    with quietly():
        measured = np.array([xcheck.run(model, **options).latency_ms.p50 for _ in range(_RUNS)])
    steady = sum(len(latency_levels(np.log(rng.choice(measured, _NIGHTS)))) > 1 for _ in range(_SERIES)) / _SERIES
    yield harness.Figure("Steady series of 60 nights that show a step", f"{steady:.1%}", "at most 2%", steady <= 0.02)
    found = 0
    for night in rng.integers(5, _NIGHTS - 4, _SERIES):
        series = rng.choice(measured, _NIGHTS) + 3 * measured.std() * (np.arange(_NIGHTS) >= night)
        found += any(abs(level.start - night) <= 1 for level in latency_levels(np.log(series)))
    what = f"Steps of 3 standard deviations ({3 * measured.std() / measured.mean():.0%}) found within one night"
    yield harness.Figure(what, f"{found / _SERIES:.1%}", "at least 95%", found >= 0.95 * _SERIES)
