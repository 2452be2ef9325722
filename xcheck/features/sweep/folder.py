"""The files through which a sweep and one of its jobs talk. The supervisor imports this, so it stays light."""

import json
from pathlib import Path
from typing import Any

ORDER = "order.json"  # from the sweep: what to run
TICKET = "ticket.json"  # from the Slurm executor: how to find the job in the queue
REPORT = "report.json"  # from the task, if it lives to write one
OUTCOME = "outcome.json"  # from the supervisor: the job has ended
REPO = "repo.db"
LOG = "job.log"


def write(path: Path, content: dict[str, Any]) -> None:
    """By a rename, so that a reader on another machine sees all of it or none."""
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(content, default=str), encoding="ascii")
    draft.replace(path)


def read(path: Path) -> dict[str, Any]:
    """Empty if it was never written."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
