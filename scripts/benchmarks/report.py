"""The HTML report of 50,000 flagged frames, against the plain `compare`."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

import xcheck
from scripts.benchmarks import harness
from scripts.benchmarks.synthetic import record, softmax_blocks
from xcheck import samples
from xcheck.samples.drawing import write_images

_FRAMES, _DRAWINGS = 50_000, 500


def measure(folder: Path) -> Iterator[harness.Figure]:
    repo = folder / "xcheck.db"
    for name, noise in {"a": 0.0, "unrelated": 30.0}.items():
        record(repo, name, softmax_blocks(_FRAMES, noise=noise))
    yield from _report(repo, "a", "unrelated", "50,000 flagged frames of 1,000 classes")
    _run_on_images(folder, repo)
    yield from _report(repo, "rgb", "bgr", "50,000 flagged images, with thumbnails and the cause")


def _run_on_images(folder: Path, repo: Path) -> None:
    write_images(folder / "images", _DRAWINGS)
    drawings = np.stack([Image.open(path).resize((32, 32)) for path in sorted((folder / "images").rglob("*.png"))])
    np.save(folder / "frames.npy", np.tile(drawings, (_FRAMES // _DRAWINGS, 1, 1, 1)))
    for name, preprocess in {"rgb": "unit", "bgr": "unit,channels=bgr"}.items():
        xcheck.run(samples.model_path("float.onnx"), folder / "frames.npy", preprocess=preprocess, name=name, repo=repo)


def _report(repo: Path, a: str, b: str, what: str) -> Iterator[harness.Figure]:
    page, command = repo.with_name("report.html"), harness.xcheck("compare", a, b, "--repo", repo)
    plain, report = harness.side_by_side(command, [*command, "--output", page], runs=3)
    yield harness.at_most(f"{what}: time against plain compare", report, plain, 10)
    megabytes = page.stat().st_size / 1e6
    yield harness.Figure("The same, size", f"{megabytes:.1f} MB", "under 5 MB", megabytes < 5)
