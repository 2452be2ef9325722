"""`run`: a model over a data set, into a new experiment."""

import dataclasses
from collections.abc import Mapping
from contextlib import closing

from xcheck.adapters.base import Runtime
from xcheck.datasets.choosing import choose_feeder
from xcheck.datasets.feeder import Feeder, load_preprocess
from xcheck.datasets.hooks import HookSpec, names_code
from xcheck.datasets.sources import open_source
from xcheck.records.errors import InputError, check_at_least, warn
from xcheck.records.experiment import Experiment, ExperimentRef, PathLike, Tags
from xcheck.records.frames import Progress
from xcheck.records.limits import MAX_JOBS
from xcheck.store.repo import Repo
from xcheck.workflows.execution.engine import DEFAULT_TIMEOUT, Engine, batch_axis
from xcheck.workflows.execution.pipeline import Pipeline
from xcheck.workflows.execution.postprocess import Postprocess
from xcheck.workflows.recording.filing import Filing
from xcheck.workflows.recording.liked import Liked
from xcheck.workflows.recording.provenance import describe
from xcheck.workflows.running.job import Job, free_the_name, recording_failure
from xcheck.workflows.running.labeling import Labeling
from xcheck.workflows.running.resume import find_resumable
from xcheck.workflows.running.trial import AccuracyTrial


def run(
    model: PathLike,
    data: PathLike | None = None,
    *,
    labels: PathLike | None = None,
    classes: PathLike | None = None,
    preprocess: HookSpec | None = None,
    postprocess: HookSpec | None = None,
    class_offset: int | None = None,
    box_order: str | None = None,
    like: ExperimentRef | None = None,
    runtime: str | None = None,
    options: Mapping[str, object] | None = None,
    python: PathLike | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    task: str | None = None,
    name: str | None = None,
    replace: bool = False,
    tags: Tags = None,
    top_k: int = 5,
    keep: str = "full",
    scores: str = "auto",
    limit: int | None = None,
    batch_size: int | None = None,
    jobs: int | None = None,
    repeat: int = 1,
    profile: bool = False,
    no_fallback: bool = False,
    resume: bool = False,
    allow_code: bool = False,
    repo: PathLike | None = None,
    progress: Progress | None = None,
) -> Experiment:
    """Run a model on every frame of `data` and store the results. The arguments are the options of `xcheck run`."""
    _check_usage(data or like, limit, batch_size, jobs, repeat, timeout, resume and not name)
    filing = Filing(name, replace, tags, task, scores, class_offset, classes, top_k, keep, box_order=box_order)
    engine = Engine.choose(model, runtime, options, python, timeout)
    liked = Liked(like, repo, (preprocess, postprocess), allow_code)
    loaded_preprocess = load_preprocess(liked.preprocess)
    loaded_postprocess = Postprocess.load(liked.postprocess, engine.model, filing.named_classes)
    task = task or (loaded_postprocess.task if loaded_postprocess else None)
    filing, engine = dataclasses.replace(filing, like=liked.experiment, task=task), engine.like(liked.experiment)
    source = open_source(data or liked.data(), any_files=names_code(liked.preprocess))
    indices = liked.indices(source, is_own_data=data is not None)[:limit]
    labeling = Labeling(source, labels, liked.labels)
    with Repo(repo, create=True) as store:
        earlier = find_resumable(store, filing) if resume else None
        if earlier is None:
            filing.check_name(store)
        filing = free_the_name(store, filing, earlier)
        with recording_failure(store, filing, engine, is_new=earlier is None):
            opened = engine.open()
        with closing(opened):
            feeder = Feeder(opened.inputs, loaded_preprocess)
            size = _batch_size(engine, opened, batch_size)
            pipeline = Pipeline(engine, source, indices, feeder, loaded_postprocess, size)
            with recording_failure(store, filing, engine, is_new=earlier is None):
                trial = AccuracyTrial(pipeline, opened, filing, labeling)
                feeder = choose_feeder(engine.model, opened.inputs, loaded_preprocess, source, trial)
                pipeline = dataclasses.replace(pipeline, feeder=feeder)
                provenance = describe(pipeline, opened, labeling.path, jobs or pipeline.default_jobs(), no_fallback)
            experiment = Job(store, filing, pipeline, opened, labeling, repeat, progress).record(provenance, earlier)
        if profile and store.attachment(experiment, "profile") is None:
            from xcheck.workflows.profiling.profiling import record_profile

            record_profile(store, experiment, pipeline)
        return experiment


def _check_usage(
    data: object,
    limit: int | None,
    batch_size: int | None,
    jobs: int | None,
    repeat: int,
    timeout: float,
    is_lost: bool,
) -> None:
    for flag, value in {"--limit": limit, "--batch-size": batch_size, "--jobs": jobs, "--repeat": repeat}.items():
        check_at_least(flag, value, 1)
    check_at_least("--timeout", timeout, 0)
    if jobs and jobs > MAX_JOBS:
        raise InputError(f"--jobs {jobs} is above the limit of {MAX_JOBS}. Use about one per core.")
    if not data:
        raise InputError("There is nothing to run on. Give --data PATH, or --like EXP to use another run's frames.")
    if is_lost:
        raise InputError("--resume needs --name, to know which run to continue.")


def _batch_size(engine: Engine, runtime: Runtime, requested: int | None) -> int:
    fixed = batch_axis(runtime)
    if fixed and requested not in (None, fixed):
        warn(
            f"{engine.model.name} has a fixed batch size of {fixed}, so --batch-size {requested} has no effect. "
            "To choose one, export the model with a free first axis on every input."
        )
    return fixed or requested or engine.adapter.default_batch_size(engine.options)
