"""Inputs for two models that come with no data. They can show a fault, and never its absence."""

import re
from collections.abc import Sequence

import numpy as np

from xcheck.datasets.shapes import image_shape
from xcheck.engine.engine import Engine
from xcheck.engine.session import Session
from xcheck.features.build.cache import BuildCache, digest_of
from xcheck.formats.files import replacing
from xcheck.records.experiment import Experiment
from xcheck.records.tensors import Array, TensorSpec

_FRAMES = 64
_FOLDER = "generated"
_OWN_FILE = re.compile(rf"[/\\]{_FOLDER}[/\\][0-9a-f]{{16}}\.npz$")
_PATCHES, _PATCH_SIDE = 8, 16
_FREE_AXIS = 16


def generate(reference: Engine, port: Engine | None) -> tuple[str, str | None]:
    """The data's path, and for an image the preprocessing that keeps it within both models' input ranges."""
    sides = [_inputs(engine) for engine in (reference, port) if engine]
    specs, random = sides[0], np.random.default_rng(0)
    ranges = [_common_range(alike) for alike in zip(*(side for side in sides if len(side) == len(specs)))]
    preprocess = None
    if len(specs) == 1 and (shape := image_shape(specs[0])) and shape.channels == 3:
        (low, high), arrays = ranges[0], {specs[0].name: _pictures(random)}
        preprocess = f"raw,mean={-low * 255 / (high - low) + 0:.6g},std={255 / (high - low):.6g}"
    else:
        arrays = {spec.name: _values(spec, *ends, random) for spec, ends in zip(specs, ranges)}
    path = BuildCache().folder / _FOLDER / f"{digest_of(repr([specs, ranges]))[:16]}.npz"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as scratch, scratch.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)
    return str(path), preprocess


def is_generated(experiment: Experiment) -> bool:
    """By its path alone, so that it still holds on another machine."""
    return bool(_OWN_FILE.search(experiment.provenance.data or ""))


def _inputs(engine: Engine) -> tuple[TensorSpec, ...]:
    with Session(engine) as session:
        return session.inputs


def _common_range(specs: Sequence[TensorSpec]) -> tuple[float, float]:
    """Plain integers wider than a byte may be indices, so they get 0 and 1."""
    ranges = [ends for spec in specs if (spec.scale or spec.dtype in ("uint8", "int8")) and (ends := spec.real_range())]
    low, high = max((ends[0] for ends in ranges), default=0.0), min((ends[1] for ends in ranges), default=1.0)
    return (low, high) if low < high else ranges[0]


def _pictures(random: np.random.Generator) -> Array:
    """Patches of color, since a model gives much the same answer to all pictures of noise."""
    patches = random.uniform(0, 1, (_FRAMES, _PATCHES, _PATCHES, 3)) ** random.uniform(0.3, 3, (_FRAMES, 1, 1, 3))
    return np.asarray(255 * patches, np.uint8).repeat(_PATCH_SIDE, axis=1).repeat(_PATCH_SIDE, axis=2)


def _values(spec: TensorSpec, low: float, high: float, random: np.random.Generator) -> Array:
    shape = [size or (_FREE_AXIS if axis else 1) for axis, size in enumerate(spec.shape)]
    values = random.uniform(low, high, (_FRAMES, *shape)).astype(np.float32)
    return values if spec.scale or np.dtype(spec.dtype).kind == "f" else np.rint(values).astype(spec.dtype)
