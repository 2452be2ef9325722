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
from collections.abc import Callable
from pathlib import Path

from xcheck.features.sweep import folder as files
from xcheck.features.sweep.folder import Order, Outcome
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
    timeout = files.read(folder / files.ORDER, Order).run["timeout"]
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
    outcome = files.read_if_written(folder / files.REPORT, Outcome)
    if outcome is None or outcome.status != "complete":
        kill_descendants()  # a sound job may have started a server that others share, as adb does
        outcome = _failure(outcome, event, task.returncode, timeout)
    if outcome:
        outcome.seconds = round(time.monotonic() - began, 2)
        files.write(folder / files.OUTCOME, outcome)


def _report(wait: Callable[[], object], events: "queue.SimpleQueue[str]", event: str) -> None:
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


def _failure(report: Outcome | None, event: str, status: int | None, timeout: float) -> Outcome | None:
    if event == "timeout":
        reason = f"It timed out, and was stopped after {timeout:g} s. Raise the timeout if it needs longer."
        return Outcome("timeout", reason)
    if event == "stop" or status is None or status in _STOPPED:
        return None
    return report or Outcome("failed", f"Its process {describe_status(status)}.")


if __name__ == "__main__":
    supervise(sys.argv[1], with_parent=True)
