"""Decides which runs need a job, and sees those jobs through: references first, then their ports."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from xcheck.features.sweep import folder as files
from xcheck.features.sweep.jobs import Job, JobFolders, Receipt, Recorded, receipt_of
from xcheck.features.sweep.plan import Run
from xcheck.records.errors import InputError, counted, note, warn
from xcheck.store.repo import Repo

Records = dict[Run, Recorded]


class Scheduler(Protocol):
    def shares_machine(self, jobs: int) -> bool:
        """Whether one of that many untimed jobs may run beside another job."""

    def can_follow(self, job: Job) -> bool:
        """Whether it can wait for an unfinished job of an earlier sweep."""

    def run(self, jobs: Sequence[Job]) -> Iterator[Job]:
        """Each job once it has an outcome."""

    def cancel(self) -> None:
        """Stop every job, and return once they have gone."""


def with_ports(references: Sequence[Run]) -> list[Run]:
    return [run for reference in references for run in (reference, *reference.ports)]


def unchanged(store: Repo, runs: Sequence[Run], file: str, retry: Sequence[str]) -> Records:
    """The runs that an earlier sweep has settled. Refuses a name that is not a sweep's to take."""
    records = {}
    for run in runs:
        experiment = None if run.unavailable else store.named(run.name)
        if experiment is None:
            continue
        receipt = receipt_of(store, experiment)
        if receipt is None and not run.arguments.get("replace"):
            raise InputError(
                f"{run.entry.where}: The name {run.name} is taken by an experiment that no sweep made. "
                "Choose another, or add replace = true to move it to the new experiment."
            )
        if receipt and receipt.key == run.key and _stands(receipt, run, retry):
            records[run] = Recorded(experiment, receipt, reused=True)
        elif receipt and receipt.file != file:
            warn(
                f"{file} takes the name {run.name} from {receipt.file}. That experiment stays, as {experiment.id[:12]}."
            )
    return records


def _stands(receipt: Receipt, run: Run, retry: Sequence[str]) -> bool:
    if "all" in retry or receipt.status in (*retry, "interrupted") or run.reads_unknown_files:
        return False
    has_longer = bool(receipt.timeout) and not 0 < run.timeout <= receipt.timeout
    return not (receipt.status == "timeout" and has_longer)


def is_sound(run: Run, records: Records) -> bool:
    return run in records and records[run].receipt.status == "complete"


@dataclass
class Schedule:
    """`records` starts with what is unchanged, and gains each run as its job ends."""

    folders: JobFolders
    executor: Scheduler
    records: Records
    _open: list[Job] = field(default_factory=list)
    _done: int = 0
    _total: int = 0

    def complete(self, references: Sequence[Run]) -> None:
        self._total = len(self._due(with_ports(references)))
        try:
            self._run(self._due(references))
            self._run(self._due([port for each in references if is_sound(each, self.records) for port in each.ports]))
        except KeyboardInterrupt:
            self._give_up()
            raise

    def _due(self, runs: Sequence[Run]) -> list[Run]:
        return [run for run in runs if run not in self.records and not run.unavailable]

    def _run(self, runs: Sequence[Run]) -> None:
        is_shared = self.executor.shares_machine(sum(not run.is_timed for run in runs))
        jobs = [self._adopt(run) or self._create(run, is_shared) for run in runs]
        self._open = list(jobs)
        for job in jobs:
            if job.is_complete or (job.outcome and not self.executor.can_follow(job)):
                self._collect(job)
        for job in self.executor.run(list(self._open)):
            self._collect(job)

    def _adopt(self, run: Run) -> Job | None:
        job = self.folders.adopt(run)
        if job is None or job.outcome or self.executor.can_follow(job):
            return job
        if not (job.folder / files.TICKET).exists():  # else the ticket is needed to cancel it
            shutil.rmtree(job.folder, ignore_errors=True)
        return None

    def _create(self, run: Run, is_shared: bool) -> Job:
        like = run.like or (self.records[run.reference].experiment if run.reference else None)
        return self.folders.create(run, like, timed_alone=run.is_timed or not is_shared)

    def _collect(self, job: Job) -> None:
        self.records[job.run] = recorded = self.folders.collect(job)
        self._open.remove(job)
        self._done += 1
        took = "" if recorded.receipt.seconds is None else f", {recorded.receipt.seconds:.1f} s"
        note(f"[{self._done}/{self._total}] {job.run.name}: {recorded.receipt.status}{took}")

    def _give_up(self) -> None:
        """A job that fails from here on may do so because it is being stopped, so only sound ones are kept."""
        ended = [job for job in self._open if job.outcome]
        self.executor.cancel()
        for job in list(self._open):
            if job.is_complete or (job in ended and job.outcome):
                self._collect(job)
        self.folders.remove()
        note(f"Kept {counted(len(self.records), 'finished run')}. The same command goes on from there.")
