"""The processes below this one, whichever session they have moved to. Only Linux can tell; elsewhere there are none."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time
from collections.abc import Iterable
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36
_KILL_SECONDS = 10  # a process that waits on a dead device cannot be ended


def adopt_orphans() -> None:
    """From now on, the children of a descendant that dies stay below this process."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def descendants(ancestor: int) -> list[int]:
    """The ids of those that still run."""
    children: dict[int, list[int]] = {}
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, ValueError):
            state, parent, *_ = (entry / "stat").read_bytes().rpartition(b")")[2].split()
            if state != b"Z":
                children.setdefault(int(parent), []).append(int(entry.name))
    found = children.pop(ancestor, [])
    for pid in found:
        found += children.pop(pid, [])
    return found


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def kill_descendants() -> None:
    deadline = time.monotonic() + _KILL_SECONDS
    while (living := descendants(os.getpid())) and time.monotonic() < deadline:
        send(living, signal.SIGKILL)
        time.sleep(0.01)
    with contextlib.suppress(ChildProcessError, AttributeError):  # nothing is left to collect, or this is Windows
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
