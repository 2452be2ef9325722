"""Watches over one job's task, here or on a cluster's node: keeps its timeout, and ends whatever it leaves behind.

A task that crashes or hangs in native code can do neither, and its workers have process groups of their own.
"""

import contextlib
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

from xcheck.features.sweep import folder as files
from xcheck.process.child import describe_status
from xcheck.process.descendants import adopt_orphans, descendants, kill_descendants, send

_GRACE_SECONDS = 2.0
_STOPPED = (130, -signal.SIGTERM, -signal.SIGINT)


def program(module: str, folder: Path | str) -> list[str]:
    """-P keeps files in the current folder from shadowing modules."""
    return [sys.executable, "-P", "-u", "-m", f"xcheck.features.sweep.{module}", str(folder)]


def supervise(job_folder: str, *, with_parent: bool = False) -> None:
    """Run the job and write its outcome, unless it is told to stop. `with_parent`: stop when standard input closes."""
    folder, events, began = Path(job_folder), queue.SimpleQueue[str](), time.monotonic()
    timeout = files.read(folder / files.ORDER)["run"]["timeout"]
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: events.put("stop"))
    if hasattr(signal, "SIGUSR2"):  # submitit would end a job on this early warning of its time limit
        signal.signal(signal.SIGUSR2, lambda *_: None)
    adopt_orphans()
    for earlier in (files.REPO, f"{files.REPO}-journal", files.REPORT):  # Slurm may run a preempted job again
        (folder / earlier).unlink(missing_ok=True)
    with (folder / files.LOG).open("ab") as log:
        task = subprocess.Popen(program("task", folder), stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    threading.Thread(target=_report, args=(task.wait, events, "exit"), daemon=True).start()
    if with_parent:
        threading.Thread(target=_report, args=(lambda: os.read(0, 1), events, "stop"), daemon=True).start()
    try:
        event = events.get(timeout=min(timeout, threading.TIMEOUT_MAX) if timeout else None)
    except queue.Empty:
        event = "timeout"
    if event != "exit":
        _stop(task, for_log=event == "timeout")
    report = files.read(folder / files.REPORT)
    if report.get("status") != "complete":
        kill_descendants()  # a sound job may have started a server that others share, as adb does
    if outcome := _outcome(report, event, task.returncode, timeout):
        files.write(folder / files.OUTCOME, outcome | {"seconds": round(time.monotonic() - began, 2)})


def _report(wait: Any, events: "queue.SimpleQueue[str]", event: str) -> None:
    wait()
    events.put(event)


def _stop(task: "subprocess.Popen[bytes]", *, for_log: bool) -> None:
    """`for_log` first ends what the task waits for, so that it can report what that had printed."""
    steps = [task.terminate, task.kill]
    if for_log and (helpers := descendants(task.pid)):
        steps.insert(0, lambda: send(helpers, signal.SIGTERM))
    for step in steps:
        step()
        with contextlib.suppress(subprocess.TimeoutExpired):
            task.wait(_GRACE_SECONDS)
            return


def _outcome(report: dict[str, Any], event: str, status: int | None, timeout: float) -> dict[str, Any] | None:
    if report.get("status") == "complete":
        return report
    if event == "timeout":
        reason = f"It timed out, and was stopped after {timeout:g} s. Raise the timeout if it needs longer."
        return {"status": "timeout", "reason": reason}
    if event == "stop" or status is None or status in _STOPPED:
        return None
    return report or {"status": "failed", "reason": f"Its process {describe_status(status)}."}


if __name__ == "__main__":
    supervise(sys.argv[1], with_parent=True)
