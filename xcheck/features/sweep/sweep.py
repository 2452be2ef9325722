"""`sweep`: every reference and port of an experiment file, each run in a process of its own, then compared."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from xcheck.features.build.cache import BuildCache, digest_of, locked
from xcheck.features.sweep import slurm
from xcheck.features.sweep.cells import CellJudge, describe
from xcheck.features.sweep.jobs import JobFolders
from xcheck.features.sweep.local import LocalExecutor
from xcheck.features.sweep.plan import Planner, Run
from xcheck.features.sweep.result import Sweep
from xcheck.features.sweep.schedule import Records, Schedule, Scheduler, unchanged, with_ports
from xcheck.features.sweep.settings import check_resources
from xcheck.formats.files import absolute, existing
from xcheck.records.errors import InputError, check_at_least, check_choice
from xcheck.records.experiment import PathLike
from xcheck.records.limits import MAX_JOBS
from xcheck.records.options import as_list
from xcheck.store.connection import locate
from xcheck.store.repo import Repo


def sweep(
    file: PathLike,
    *,
    jobs: int | None = None,
    executor: str = "local",
    dry_run: bool = False,
    retry: str | Sequence[str] | None = None,
    only: str | Sequence[str] = (),
    timeout: float | None = None,
    meta: Mapping[str, object] | None = None,
    partition: str | None = None,
    time: str | int | None = None,
    memory: str | None = None,
    cpus: int | None = None,
    gpus: str | int | None = None,
    gres: str | None = None,
    account: str | None = None,
    sbatch: Mapping[str, object] | None = None,
    work_dir: PathLike | None = None,
    cache_dir: PathLike | None = None,
    allow_code: bool = False,
    repo: PathLike | None = None,
) -> Sweep:
    """Run and judge an experiment file. The arguments are the options of `xcheck sweep`.

    A broken cell raises nothing: it is in the result, with its log.
    """
    given = {"partition": partition, "time": time, "memory": memory, "cpus": cpus, "gpus": gpus, "gres": gres}
    given |= {"account": account} | {f"sbatch.{key}": str(value) for key, value in (sbatch or {}).items()}
    resources = {key: value for key, value in given.items() if value is not None}
    _check_usage(executor, jobs, timeout, as_list(retry), resources, dry_run)
    path, target = _experiment_file(file), locate(repo)
    patterns = [only] if isinstance(only, str) else list(only)
    references = Planner(path, target, BuildCache(cache_dir), timeout, allow_code, dict(meta or {})).plan(patterns)
    if dry_run:
        return _dry_run(file, target, references, as_list(retry))
    root = _jobs_folder(path, target, work_dir)
    chosen = slurm.SlurmExecutor(root, resources, jobs) if executor == "slurm" else LocalExecutor(jobs or 1)
    # A second sweep of this file into this repo waits here, and then finds the work done.
    with Repo(target, create=True) as store, locked(root.with_name(f"{root.name}-lock")):
        records = unchanged(store, with_ports(references), path.name, as_list(retry))
        _run_jobs(JobFolders(root, store, path), chosen, references, records, is_whole=not patterns)
        cells = [cell for reference in references for cell in CellJudge(store, records, reference, path.parent).cells()]
    return Sweep(os.fspath(file), tuple(cells), tuple(describe(run, records) for run in references), str(target))


def _check_usage(
    executor: str, jobs: int | None, timeout: float | None, retry: list[str], resources: dict[str, Any], dry_run: bool
) -> None:
    check_choice("--executor", executor, ("local", "slurm"))
    check_at_least("--jobs", jobs, 1)
    check_at_least("--timeout", timeout, 0)
    for kind in retry:
        check_choice("--retry", kind, ("failed", "timeout", "all"))
    check_resources(resources)
    if executor == "local" and resources:
        raise InputError(f"--{next(iter(resources)).partition('.')[0]} is for Slurm. Add --executor slurm, or drop it.")
    if executor == "local" and jobs and jobs > MAX_JOBS:
        raise InputError(f"--jobs {jobs} is above the limit of {MAX_JOBS}. Use about one per core.")
    if executor == "slurm" and not dry_run:
        slurm.check_installed()


def _experiment_file(file: PathLike) -> Path:
    path = existing(file, "The experiment file")
    if not path.is_file():
        raise InputError(f"{file} is not a file. Name an experiment file, such as nightly.toml.")
    return path


def _jobs_folder(file: Path, repo: Path, work_dir: PathLike | None) -> Path:
    """The same for each sweep of one file into one repo, so that it finds the jobs of the last."""
    parent = absolute(work_dir).resolve() if work_dir else repo.parent
    if parent.is_file():
        raise InputError(f"--work-dir {work_dir} is a file. Name a folder.")
    parent.mkdir(parents=True, exist_ok=True)
    return parent / f".xcheck-jobs-{digest_of([str(file.resolve()), str(repo)])[:12]}"


def _dry_run(file: PathLike, repo: Path, references: Sequence[Run], retry: Sequence[str]) -> Sweep:
    records: Records = {}
    if repo.exists():
        with Repo(repo) as store:
            records = unchanged(store, with_ports(references), Path(file).name, retry)
    cells = tuple(describe(port, records) for reference in references for port in reference.ports)
    return Sweep(os.fspath(file), cells, tuple(describe(run, records) for run in references), str(repo), dry_run=True)


def _run_jobs(
    folders: JobFolders, executor: Scheduler, references: Sequence[Run], records: Records, *, is_whole: bool
) -> None:
    try:
        Schedule(folders, executor, records).complete(references)
        if is_whole:  # what is left belongs to an older form of the file
            slurm.cancel_jobs(folders.root)
            folders.remove()
    finally:
        if isinstance(executor, LocalExecutor):  # a cluster's jobs outlive an error here, to be picked up
            executor.cancel()
        folders.remove_if_done()
