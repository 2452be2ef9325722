"""`doctor`: checks every byte of the repo, and tries each runtime."""

import shlex
from dataclasses import dataclass
from typing import Literal

import numpy as np

from xcheck import registry, samples
from xcheck.datasets.feeder import from_image
from xcheck.datasets.preprocess import Preprocess
from xcheck.engine.engine import Engine
from xcheck.engine.session import Session
from xcheck.features.manage.runtimes import RuntimeInfo, runtimes
from xcheck.formats.model_files import DEFAULT_RUNTIMES
from xcheck.records.errors import InputError, ToolError, XcheckError, counted
from xcheck.records.experiment import Experiment, PathLike
from xcheck.records.frames import Progress
from xcheck.records.result import Result
from xcheck.reports.document import Bullets, Commands, Document, Headline, Paragraph, Table
from xcheck.reports.words import MISSING
from xcheck.samples.drawing import draw_images
from xcheck.store.connection import DamageError, locate
from xcheck.store.health import experiment_problems, file_problems
from xcheck.store.repo import Repo

_TRIAL_FRAMES, _LEAST_ACCURACY = 24, 0.7


@dataclass(frozen=True)
class RuntimeHealth:
    name: str
    status: Literal["works", "installed", "absent", "broken"]  # installed: but not tried
    version: str | None
    detail: str | None


@dataclass(frozen=True)
class Health(Result):
    ok: bool
    repo: str | None  # None where there is none yet
    experiments: int
    problems: tuple[str, ...]
    damaged: tuple[str, ...]  # experiments, by label
    unfinished: tuple[str, ...]
    runtimes: tuple[RuntimeHealth, ...]

    @property
    def exit_status(self) -> int:
        return 0 if self.ok else InputError.exit_status if self.problems else ToolError.exit_status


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
                    if found := list(experiment_problems(store, experiment)):
                        problems += found
                        damaged.append(experiment.label)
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
        return RuntimeHealth(
            info.name, "broken" if info.name in DEFAULT_RUNTIMES.values() else "absent", None, info.problem
        )
    model = next((f"float{suffix}" for suffix in info.formats if f"float{suffix}" in samples.MODEL_NAMES), None)
    if model is None or registry.load("runtime", info.name).toolchain:  # those run what their own stage has built
        return RuntimeHealth(info.name, "installed", info.version, None)
    drawings = list(draw_images(_TRIAL_FRAMES))
    try:
        with Session(Engine.choose(samples.model_path(model), info.name)) as session:
            [spec] = session.inputs
            results = session.infer([{spec.name: from_image(image, spec, Preprocess("unit"))} for image, _ in drawings])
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


def document(result: Health) -> Document:
    state = "is damaged" if result.problems else f"is sound, with {counted(result.experiments, 'experiment')}"
    rows = [(each.name, each.status, each.version or MISSING, each.detail or "") for each in result.runtimes]
    rescue = "Restore a copy of the file. Failing that, remove what is damaged and record it again."
    return [
        Headline(f"The repo {result.repo} {state}." if result.repo else "There is no repo yet."),
        Bullets(result.problems),
        Paragraph(rescue if result.problems else ""),
        Bullets(result.unfinished, "Unfinished; `xcheck run --resume` continues a run"),
        Table(("runtime", "status", "version", ""), rows),
        Commands([shlex.join(["xcheck", "rm", *result.damaged])] if result.damaged else []),
    ]
