"""A sweep's folder of jobs. Each job writes a repo of its own there, which is merged once it has ended."""

import contextlib
import dataclasses
import json
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import msgspec

from xcheck.engine.replay import seal_if_needed
from xcheck.features.build.cache import digest_of
from xcheck.features.sweep import folder as files
from xcheck.features.sweep.folder import JobStatus, Order, Outcome
from xcheck.features.sweep.plan import Run
from xcheck.formats.files import absolute
from xcheck.formats.model_files import model_hash, split_selector
from xcheck.process.child import tail
from xcheck.recording.filing import Filing
from xcheck.records.errors import InputError, quietly
from xcheck.records.experiment import Experiment, Provenance, Status
from xcheck.records.frames import FrameBatch
from xcheck.records.plain import from_plain, to_plain
from xcheck.store.merge import copy_experiments
from xcheck.store.repo import Repo

RECEIPT = "sweep"
# Of Python's report of a crash, only the innermost calls say anything.
_CRASH_NOISE = re.compile(r'((?:^  File ".*", line \d+ in .*\n){2})(?:  File .*\n?)+|^Extension modules: .*', re.M)


@dataclass(frozen=True)
class Receipt:
    """How a job ended, stored with its experiment. A later sweep knows by `key` that the cell is unchanged."""

    key: str
    file: str
    status: JobStatus
    reason: str = ""
    log: str = ""
    warnings: tuple[str, ...] = ()
    seconds: float | None = None
    timeout: float = 0
    timed_alone: bool = True
    size_bytes: int | None = None


@dataclass(frozen=True)
class Recorded:
    experiment: Experiment
    receipt: Receipt
    reused: bool = False


@dataclass(eq=False)
class Job:
    run: Run
    folder: Path
    is_adopted: bool = False  # an earlier sweep started it

    @property
    def outcome(self) -> Outcome | None:
        return files.read_if_written(self.folder / files.OUTCOME, Outcome)

    @property
    def is_complete(self) -> bool:
        return (outcome := self.outcome) is not None and outcome.status == "complete"

    def end(self, status: JobStatus, reason: str) -> None:
        """Give the outcome for a supervisor that could not."""
        files.write(self.folder / files.OUTCOME, Outcome(status, reason))


def receipt_of(store: Repo, experiment: Experiment) -> Receipt | None:
    stored = store.attachment(experiment, RECEIPT)
    with contextlib.suppress(TypeError):
        return from_plain(Receipt, stored)
    return None


class JobFolders:
    """`root` is private to this user, since what it holds is trusted as this user's own work."""

    def __init__(self, root: Path, store: Repo, file: Path) -> None:
        self.root, self._store, self._file = root, store, file
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        if any(root.iterdir()) and not _is_private(root):
            raise InputError(
                f"{root} is not private to you, so its jobs cannot be trusted. Remove it, or use --work-dir."
            )
        with contextlib.suppress(OSError):  # some file systems have no modes
            root.chmod(0o700)
        orders = root.glob(f"*/{files.ORDER}")
        self._left = {order.key: file.parent for file in orders if (order := files.read_if_written(file, Order))}

    def adopt(self, run: Run) -> Job | None:
        """The job that an earlier sweep left for this very run."""
        folder = self._left.pop(run.key, None)
        return Job(run, folder, is_adopted=True) if folder else None

    def create(self, run: Run, like: Experiment | None, *, timed_alone: bool) -> Job:
        folder = self.root / f"job-{os.urandom(6).hex()}"
        folder.mkdir()
        order = Order(
            key=run.key,
            file=self._file.name,
            folder=str(self._file.parent),
            timed_alone=timed_alone,
            run=run.arguments,
            build=run.build,
            calibrate=run.calibrate,
            like=like.id if like else None,
            snapshot=self._snapshot(like) if like else None,
        )
        files.write(folder / files.ORDER, order)
        return Job(run, folder)

    def collect(self, job: Job) -> Recorded:
        """Merge the experiment of a job that has ended. Its name, frames and receipt enter the repo together."""
        order, outcome = files.read(job.folder / files.ORDER, Order), files.read(job.folder / files.OUTCOME, Outcome)
        log = "" if outcome.status == "complete" else _log(job.folder)
        ended = msgspec.structs.asdict(outcome)
        receipt = Receipt(
            order.key, self._file.name, log=log, timeout=order.run["timeout"], timed_alone=order.timed_alone, **ended
        )
        try:
            experiment = self._merge(job, receipt)
        except InputError as error:
            receipt = dataclasses.replace(receipt, status="failed", reason=f"{receipt.reason} {error}".strip())
            for damaged in job.folder.glob(f"{files.REPO}*"):
                damaged.unlink()
            experiment = self._merge(job, receipt)
        seal_if_needed(self._store, experiment)
        (job.folder / files.OUTCOME).unlink()  # first, so that half a folder is never taken for a finished job
        shutil.rmtree(job.folder, ignore_errors=True)
        return Recorded(experiment, receipt)

    def remove(self) -> None:
        shutil.rmtree(self.root, ignore_errors=True)

    def remove_if_done(self) -> None:
        """Jobs that were not collected stay, for the next sweep to pick up."""
        if not any(self.root.glob(f"*/{files.ORDER}")):
            self.remove()

    def _merge(self, job: Job, receipt: Receipt) -> Experiment:
        with quietly(), Repo(job.folder / files.REPO, create=True) as own:
            experiment = own.named(job.run.name) or self._placeholder(own, job.run)
            if experiment.status != "complete":
                if receipt.status == "complete":
                    raise InputError("Its results were lost before they were merged.")
                status: Status = "interrupted" if receipt.status == "interrupted" else "failed"
                error = f"{receipt.reason}\n{receipt.log.removesuffix(f'Error: {receipt.reason}')}".strip()
                own.writer().end(dataclasses.replace(experiment, status=status, error=error))
            own.attach(experiment, RECEIPT, to_plain(receipt))
            copy_experiments(own, self._store, [experiment], take_names=True)
        return self._store.find(experiment)

    def _placeholder(self, own: Repo, run: Run) -> Experiment:
        """An experiment to hold the log of a job that never reached its first frame."""
        model = absolute(split_selector(run.arguments["model"])[0], self._file.parent)
        digest = model_hash(model) if model.exists() else None
        # Its options tell a report what to take out of the log.
        options = json.loads(json.dumps(run.arguments["options"], default=str))
        provenance = Provenance(run.runtime, options=options, model=str(model), model_hash=digest)
        filing = Filing(run.name, tags=run.arguments["tags"], meta=run.arguments.get("meta"))
        experiment = filing.new_experiment(provenance, FrameBatch([]))
        own.writer().begin(experiment)
        return experiment

    def _snapshot(self, like: Experiment) -> str:
        """A repo that holds just enough of `like`. Jobs copy the file, so SQLite is never shared between machines."""
        folder = self.root / f"like-{digest_of(like.id)[:16]}"
        if not folder.exists():
            draft = self.root / f"draft-{os.urandom(6).hex()}"
            with quietly(), Repo(draft / files.REPO, create=True) as snapshot:
                copy_experiments(self._store, snapshot, [like], prefix="like ", outputs=False)
            draft.rename(folder)
        return folder.name


def _is_private(folder: Path) -> bool:
    """A folder that came with a clone or an archive is not."""
    found = folder.lstat()
    return os.name != "posix" or (found.st_uid == os.getuid() and not found.st_mode & 0o077)


def _log(folder: Path) -> str:
    try:
        with (folder / files.LOG).open("rb") as log:
            return _CRASH_NOISE.sub(lambda match: match[1] or "", tail(log)).strip()
    except FileNotFoundError:
        return ""
