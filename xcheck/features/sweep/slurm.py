"""Runs jobs as Slurm job arrays, submitted through submitit.

Their fate is read from `squeue`: submitit asks `sacct`, which knows nothing on a cluster without accounting.
"""

import contextlib
import importlib.util
import os
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from xcheck.features.sweep import folder as files
from xcheck.features.sweep.folder import JobStatus, Ticket
from xcheck.features.sweep.jobs import Job
from xcheck.features.sweep.settings import check_resources
from xcheck.features.sweep.supervisor import supervise
from xcheck.process.worker import Worker
from xcheck.records.errors import InputError, ToolError, counted, missing_package, note, warn

_ARRAY_SIZE = 1000  # Slurm's MaxArraySize is 1001 unless a site raises it
_FASTEST_POLL, _SLOWEST_POLL = 0.5, 30.0
_SILENCE_SECONDS = 300  # of the controller, before the sweep gives up
_NFS_SECONDS = 60  # until a node's file shows here
_CANCEL_SECONDS = 45
# The cell's status and its reason, by the state in which its job ended.
_ENDINGS: dict[str, tuple[JobStatus, str]] = {
    "COMPLETED": ("interrupted", "ended without a result; check that the nodes share the folder of --work-dir"),
    "CANCELLED": ("interrupted", "was cancelled"),
    "PREEMPTED": ("interrupted", "was preempted"),
    "NODE_FAIL": ("interrupted", "lost its node"),
    "BOOT_FAIL": ("interrupted", "lost its node"),
    "DEADLINE": ("interrupted", "missed its deadline"),
    "GONE": ("interrupted", "left the queue without a result"),
    "TIMEOUT": ("timeout", "timed out; raise --time"),
    "OUT_OF_MEMORY": ("failed", "ran out of memory; raise --memory"),
    "FAILED": ("failed", "failed; check that the nodes share this Python and the folder of --work-dir"),
}
_NEVER_STARTS = ("PartitionConfig", "PartitionTimeLimit", "PartitionNodeLimit", "PartitionDown", "BadConstraints")


class _Task(NamedTuple):
    id: str = ""
    state: str = "GONE"
    reason: str = ""


def check_installed() -> None:
    if importlib.util.find_spec("submitit") is None:
        raise missing_package("--executor slurm", "submitit")
    if missing := [name for name in ("sbatch", "srun", "squeue", "scancel") if not shutil.which(name)]:
        raise InputError(f"--executor slurm needs Slurm's {missing[0]}, which is not on the PATH. Use a login node.")


class SlurmExecutor:
    """`resources` come from the command line, and win over a run's own. `jobs` limits each array."""

    def __init__(self, root: Path, resources: Mapping[str, Any], jobs: int | None) -> None:
        self._root, self._resources, self._most = root, resources, jobs or _ARRAY_SIZE
        self._ended_at: dict[Job, float] = {}

    def shares_machine(self, jobs: int) -> bool:
        return True

    def can_follow(self, job: Job) -> bool:
        return (job.folder / files.TICKET).exists()

    def run(self, jobs: Sequence[Job]) -> Iterator[Job]:
        """Each job as it leaves the queue."""
        self._pick_up([job for job in jobs if job.is_adopted])
        self._submit([job for job in jobs if not job.is_adopted])
        waiting, pause = {job: _ticket(job.folder) for job in jobs}, _FASTEST_POLL
        while waiting:
            tasks = _patient_queue({ticket.name for ticket in waiting.values()})
            for job, ticket in list(waiting.items()):
                task = tasks.get(ticket, _Task())
                if not self._has_ended(job, task):
                    continue
                if job.is_adopted and not job.outcome and task.state == "FAILED":
                    job.is_adopted = False  # that sweep may have died before it had written all of submitit's files
                    self._submit([job])
                    waiting[job] = _ticket(job.folder)
                    continue
                self._conclude(job, task)
                del waiting[job]
                pause = max(_FASTEST_POLL, pause / 2)
                yield job
            time.sleep(pause if waiting else 0)
            pause = min(pause * 1.1, _SLOWEST_POLL)

    def cancel(self) -> None:
        cancel_jobs(self._root)

    def _pick_up(self, jobs: Sequence[Job]) -> None:
        """Of an earlier sweep's jobs, those that were lost since are submitted afresh."""
        tasks = _patient_queue({_ticket(job.folder).name for job in jobs}) if jobs else {}
        for job in jobs:
            state = tasks.get(_ticket(job.folder), _Task()).state
            is_lost = state in _ENDINGS and _ENDINGS[state][0] == "interrupted"
            job.is_adopted = bool(job.outcome) or not is_lost
        if count := sum(job.is_adopted for job in jobs):
            note(f"Picking up {counted(count, 'job')} that an earlier sweep submitted.")

    def _submit(self, jobs: Sequence[Job]) -> None:
        arrays: dict[tuple[tuple[str, str | bool], ...], list[Job]] = defaultdict(list)
        for job in jobs:
            options = check_resources({**job.run.entry.settings.slurm, **self._resources})
            arrays[tuple((options | ({"exclusive": True} if job.run.is_timed else {})).items())].append(job)
        for options_of_array, members in arrays.items():
            for first in range(0, len(members), _ARRAY_SIZE):
                self._submit_array(members[first : first + _ARRAY_SIZE], dict(options_of_array))

    def _submit_array(self, jobs: Sequence[Job], options: Mapping[str, str | bool]) -> None:
        # The name is on disk before the jobs exist, so that they can be found whenever this process dies.
        name = f"xcheck-{os.urandom(6).hex()}"
        for index, job in enumerate(jobs):
            files.write(job.folder / files.TICKET, Ticket(name, index))
        parameters = {"job_name": name, "array_parallelism": self._most, "additional_parameters": dict(options)}
        folders = [str(job.folder) for job in jobs]
        with Worker(sys.executable, what="sbatch", timeout=None) as worker:
            array, refusal = worker.call(f"{__name__}:submit_array", str(self._root), folders, parameters)
        if array is None:
            for job in jobs:
                shutil.rmtree(job.folder, ignore_errors=True)
            self.cancel()
            said = "; ".join(line.rpartition("error: ")[2] for line in refusal.strip().splitlines())
            kind = InputError if "invalid" in said.lower() or "not available" in said else ToolError
            cure = "Check that `sinfo` answers, and the partition, time, memory and accelerators."
            raise kind(f"Slurm refused the jobs: {said}. {cure}")
        note(f"Submitted {counted(len(jobs), 'job')} to Slurm as {array}.")

    def _has_ended(self, job: Job, task: _Task) -> bool:
        if task.state not in _ENDINGS:
            if task.reason in _NEVER_STARTS:
                warn(f"Slurm holds jobs back ({task.reason}), perhaps for good. Check --partition and --time.")
            return False
        if job.outcome or task.state != "COMPLETED":
            return True
        return time.monotonic() - self._ended_at.setdefault(job, time.monotonic()) > _NFS_SECONDS

    def _conclude(self, job: Job, task: _Task) -> None:
        """Slurm's word counts first, since a job that it ends may see only that its helpers died."""
        if job.is_complete or (job.outcome and task.state in ("COMPLETED", "GONE", "FAILED")):
            return
        with contextlib.suppress(OSError), (job.folder / files.LOG).open("ab") as log:
            printed = (self._root / "submitit" / f"{task.id}_0_log.out").read_bytes().splitlines(keepends=True)
            log.writelines(line for line in printed if not line.startswith((b"submitit INFO", b"submitit WARNING")))
        status, what = _ENDINGS[task.state]
        job.end(status, f"Its Slurm job {task.id} {what}.".replace("  ", " "))


def submit_array(root: str, folders: list[str], parameters: dict[str, Any]) -> tuple[str | None, str]:
    """The array's id, or Slurm's refusal. It runs in a worker, since submitit must change the environment."""
    import submitit

    executor = submitit.SlurmExecutor(Path(root, "submitit"))
    executor.update_parameters(
        **parameters,
        time=None,  # the partition's default, not submitit's five minutes
        wckey=None,
        signal_delay_s=0,
        use_srun=False,
        stderr_to_stdout=True,
    )
    chosen = {key: value for key, value in os.environ.items() if key.startswith(("SLURM_CONF", "SBATCH_"))}
    try:
        with submitit.helpers.clean_env():  # or the jobs would inherit the allocation that the sweep runs in
            os.environ.update(chosen)
            submitted = executor.map_array(supervise, folders)
    except (submitit.core.utils.FailedJobError, submitit.core.utils.FailedSubmissionError) as error:
        return None, str(error)
    return submitted[0].job_id.partition("_")[0], ""


def cancel_jobs(root: Path) -> None:
    """Cancel what is still queued of the jobs under `root`, and wait until it has gone."""
    names = {_ticket(ticket.parent).name for ticket in root.glob(f"*/{files.TICKET}")}
    deadline = time.monotonic() + _CANCEL_SECONDS
    try:
        for name in names:
            _ask("scancel", f"--name={name}")
        while names and time.monotonic() < deadline and any(t.state not in _ENDINGS for t in _queue(names).values()):
            time.sleep(_FASTEST_POLL)
    except ToolError as error:
        warn(f"{error} Cancel the jobs named {', '.join(sorted(names))} yourself.")


def _ticket(folder: Path) -> Ticket:
    return files.read(folder / files.TICKET, Ticket)


def _patient_queue(names: Iterable[str]) -> dict[Ticket, _Task]:
    deadline = time.monotonic() + _SILENCE_SECONDS
    while True:
        try:
            return _queue(names)
        except ToolError as error:
            if time.monotonic() > deadline:
                raise ToolError(f"{error} The jobs go on; the same command picks them up later.") from None
            warn(f"{error} Trying again for {_SILENCE_SECONDS} s.")
            time.sleep(_SLOWEST_POLL / 3)


def _queue(names: Iterable[str]) -> dict[Ticket, _Task]:
    """Each task by its array's name and its index. Slurm forgets a task some minutes after its end."""
    layout = ("--noheader", "--array", "--format=%j|%K|%i|%T|%r")
    listed = _ask("squeue", "--all", "--states=all", f"--name={','.join(sorted(names))}", *layout)
    rows = (line.strip().split("|", 4) for line in listed.splitlines() if line.count("|") >= 4)
    return {Ticket(name, int(index) if index.isdecimal() else 0): _Task(*task) for name, index, *task in rows}


def _ask(*command: str) -> str:
    # A user's defaults for these tools could hide jobs, or ask questions.
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=120, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ToolError(f"{command[0]} failed: {error}.") from None
    if done.returncode:
        raise ToolError(f"{command[0]} failed: {done.stderr.strip()}.")
    return done.stdout
