"""`doctor`: checks every byte of the repo, and tries each runtime on the demo model."""

import sys

import numpy as np

from xcheck import registry, samples
from xcheck.datasets.feeder import from_image
from xcheck.datasets.preprocess import Preprocess
from xcheck.records.catalog import RuntimeInfo
from xcheck.records.errors import XcheckError
from xcheck.records.experiment import Experiment, PathLike
from xcheck.records.frames import Progress
from xcheck.records.health import Health, RuntimeHealth
from xcheck.samples.drawing import draw_images
from xcheck.store.connection import DamageError
from xcheck.store.health import experiment_problems, file_problems
from xcheck.store.location import locate
from xcheck.store.repo import Repo
from xcheck.workflows.execution.engine import Engine, infer_frames
from xcheck.workflows.runtimes import runtimes

_REQUIRED = ("onnxruntime", "litert")
_TRIAL_FRAMES, _LEAST_ACCURACY = 24, 0.7


def doctor(*, repo: PathLike | None = None, progress: Progress | None = None) -> Health:
    """Look for damage in the repo, which is left as it is, and for runtimes that do not work."""
    path = locate(repo)
    problems: list[str] = []
    experiments: list[Experiment] = []
    damaged: list[str] = []
    try:
        if path.exists() or repo is not None:
            with Repo(repo) as store:
                problems += file_problems(store)
                experiments = store.experiments()
                for done, experiment in enumerate(experiments, 1):
                    found = list(experiment_problems(store, experiment))
                    problems, damaged = problems + found, damaged + [experiment.label] * bool(found)
                    if progress:
                        progress(done, len(experiments))
    except DamageError as error:
        problems.append(error.what)
    tried = tuple(_try(info) for info in runtimes().runtimes)
    return Health(
        ok=not problems and all(runtime.status != "broken" for runtime in tried),
        repo=str(path) if path.exists() else None,
        experiments=len(experiments),
        problems=tuple(dict.fromkeys(problems)),
        damaged=tuple(damaged),
        unfinished=tuple(f"{e.label} ({e.status})" for e in experiments if e.status != "complete"),
        runtimes=tried,
    )


def _try(info: RuntimeInfo) -> RuntimeHealth:
    if not info.available:
        return RuntimeHealth(info.name, "broken" if info.name in _REQUIRED else "absent", None, info.problem)
    model = next((f"float{suffix}" for suffix in info.formats if f"float{suffix}" in samples.MODEL_NAMES), None)
    if model is None or registry.load("runtime", info.name).toolchain:  # those run what their own stage has built
        return RuntimeHealth(info.name, "installed", info.version, None)
    drawings = list(draw_images(_TRIAL_FRAMES))
    try:
        # In a worker, so that a runtime which crashes on this CPU is a finding rather than the end.
        with Engine.choose(samples.model_path(model), info.name, python=sys.executable).opened() as runtime:
            [spec] = runtime.inputs
            results = infer_frames(
                runtime, [{spec.name: from_image(image, spec, Preprocess("unit"))} for image, _ in drawings]
            )
    except XcheckError as error:
        return RuntimeHealth(info.name, "broken", info.version, str(error))
    accuracy = np.mean(
        [next(iter(outputs.values())).argmax() == label for outputs, (_, label) in zip(results, drawings)]
    )
    if accuracy < _LEAST_ACCURACY:
        return RuntimeHealth(
            info.name, "broken", info.version, f"It gets only {accuracy:.0%} of the demo's images right."
        )
    return RuntimeHealth(info.name, "works", info.version, None)
