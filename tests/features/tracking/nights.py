"""A series of nights of the demo model, with faults from chosen nights on."""

import numpy as np

import xcheck
from tests.features.explain.toys import device, load

BROKEN_FROM, SLOW_FROM, NIGHTS = 6, 9, 12


def record_night(name, scores, milliseconds, *, like=None, names=None, repo=None, **options):
    with xcheck.record(name, replace=True, like=like, repo=repo, **options) as recorder:
        for place, row in enumerate(scores):
            recorder.log(names[place] if names else f"frame{place}", row, latency_ms=milliseconds)
    return recorder.experiment


def record_nights(models, drawings, repo):
    """From one night on the port is fed BGR, and from a later one it is 13 times slower. Returns the nights' ids."""
    xcheck.run(models["float.tflite"], drawings, preprocess="unit", name="reference", profile=True, repo=repo)
    names = sorted(path.relative_to(drawings).as_posix() for path in drawings.rglob("*.*"))
    pixels, rng, identifiers = load(drawings) / 255, np.random.default_rng(0), []
    outputs = device("int8")(pixels), device("int8")(pixels[..., ::-1])
    for night in range(NIGHTS):
        meta = {"sdk": "2.3" if night >= BROKEN_FROM else "2.2", "governor": "save" if night >= SLOW_FROM else "fast"}
        milliseconds = rng.normal(1, 0.02) * (13 if night >= SLOW_FROM else 1)
        options = {"like": "reference", "names": names, "meta": meta, "tags": "npu", "precision": "int8"}
        port = record_night("port", outputs[night >= BROKEN_FROM], milliseconds, repo=repo, **options)
        xcheck.compare("reference", port, delta=0.5, flag="delta", save=True, repo=repo)
        identifiers.append(port.id)
    return identifiers
