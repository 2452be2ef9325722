"""The time that `explain` takes, against a run of the reference on 100 frames."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

import xcheck as library
from scripts.benchmarks.harness import SHARED_DATA, Figure, at_most, cost, side_by_side, xcheck
from xcheck.records.errors import quietly

_TARGET = 15
_PORTS = (
    ("resnet8", "int8.tflite", "cifar10", "raw", ()),
    ("vww", "int8.tflite", "imagenet", "unit", ()),
    ("mobilenet-v1", "uint8.tflite", "imagenet", "inception,crop=0.875", ()),
    ("yolov5n", "int8.onnx", "imagenet", "unit,fit=letterbox,pad=114", ("--postprocess", "yolo", "--limit", 100)),
    ("deeplab", "int8.tflite", "imagenet", "inception,fit=stretch", ("--task", "segmentation", "--limit", 100)),
)
_LARGE = 1_000_000


def measure(folder: Path) -> Iterator[Figure]:
    repo = ("--repo", folder / "xcheck.db")
    for name, quantized, images, preprocess, options in _PORTS:
        models, data = SHARED_DATA / "models" / name, SHARED_DATA / "inputs" / images / "images"
        model = (models / quantized).with_stem("float")
        run = xcheck("run", model, "--data", data, "--preprocess", preprocess, *options, *repo)
        cost([*run, "--name", name])
        bgr = ("--preprocess", f"{preprocess},channels=bgr", "--name", f"{name}-bgr")
        cost(xcheck("run", models / quantized, "--like", name, *bgr, *repo))
        _import_unexplainable(folder, name)
        explains = [xcheck("explain", name, f"{name}-{port}", *repo) for port in ("bgr", "unknown")]
        short, known, unknown = side_by_side([*run, "--limit", 100], *explains, runs=3)
        yield at_most(f"{name}, 8-bit port fed BGR", known, short, _TARGET)
        yield at_most(f"{name}, no cause fits (the longest search)", unknown, short, _TARGET)
        if name == "resnet8":
            _import_large(folder)
            large = cost(xcheck("explain", "large", "large-stuck", *repo))
            yield at_most(f"{_LARGE:,} imported frames, stuck near the end", large, short, _TARGET)


def _import_unexplainable(folder: Path, name: str) -> None:
    reference = library.show(name, repo=folder / "xcheck.db")
    rng, frames = np.random.default_rng(0), reference.frames
    if name == "yolov5n":
        corners, sides = rng.uniform(10, 150, (2, frames, 4, 2))
        scores, classes = rng.uniform(0.25, 1, (frames, 4, 1)), rng.integers(80, size=(frames, 4, 1))
        outputs = np.concatenate([corners, corners + sides, scores, classes], axis=2)
    elif name == "deeplab":
        outputs = rng.integers(21, size=(frames, 3, 3)).repeat(86, axis=1).repeat(86, axis=2)[:, :257, :257]
    else:
        outputs = np.rint(rng.dirichlet(np.full(reference.ranking.width, 0.05), frames) * 256) / 256
    _import(folder, f"{name}-unknown", outputs, like=name)


def _import_large(folder: Path) -> None:
    scores = np.random.default_rng(0).dirichlet(np.full(10, 0.3), _LARGE)
    _import(folder, "large", scores)
    _import(folder, "large-stuck", scores[np.minimum(np.arange(_LARGE), _LARGE - 5000)])


def _import(folder: Path, name: str, scores: np.ndarray, **options: str) -> None:
    np.save(folder / "scores.npy", scores.astype(np.float32))
    with quietly():
        library.import_results(folder / "scores.npy", name=name, repo=folder / "xcheck.db", **options)
