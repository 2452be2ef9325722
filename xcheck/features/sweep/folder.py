"""The files through which a sweep and one of its jobs talk. The supervisor imports this, so it stays light."""

import json
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

ORDER = "order.json"  # from the sweep: what to run
TICKET = "ticket.json"  # from the Slurm executor: how to find the job in the queue
REPORT = "report.json"  # from the task, if it lives to write one
OUTCOME = "outcome.json"  # from the supervisor: the job has ended
REPO = "repo.db"
LOG = "job.log"

JobStatus = Literal["complete", "failed", "timeout", "interrupted"]
Message = TypeVar("Message", bound=msgspec.Struct)


class Order(msgspec.Struct, frozen=True):
    key: str
    file: str
    folder: str
    timed_alone: bool
    run: dict[str, Any]  # like `build` and `calibrate`, the arguments of that function
    build: dict[str, Any] | None
    calibrate: dict[str, Any] | None
    like: str | None
    snapshot: str | None  # the folder of a repo that holds `like`


class Ticket(msgspec.Struct, frozen=True):
    name: str
    index: int


class Outcome(msgspec.Struct):
    status: JobStatus
    reason: str = ""
    warnings: tuple[str, ...] = ()
    seconds: float | None = None
    size_bytes: int | None = None


def write(path: Path, message: msgspec.Struct) -> None:
    """By a rename, so that a reader on another machine sees all of it or none."""
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(msgspec.structs.asdict(message), default=str), encoding="ascii")
    draft.replace(path)


def read(path: Path, kind: type[Message]) -> Message:
    return msgspec.convert(json.loads(path.read_bytes()), kind)


def read_if_written(path: Path, kind: type[Message]) -> Message | None:
    try:
        return read(path, kind)
    except (OSError, ValueError, msgspec.ValidationError):
        return None
