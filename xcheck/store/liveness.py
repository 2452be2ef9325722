"""Whether the process that writes an experiment is still alive."""

import os
import platform
import time
from pathlib import Path

# A writer on another host cannot be asked, so it counts as dead after this much silence.
SILENCE_SECONDS = 900


def this_host() -> str:
    return platform.node()


def this_process() -> str:
    return _identity(os.getpid()) or str(os.getpid())


def is_alive(host: str | None, process: str | None, heartbeat: float | None) -> bool:
    if host is None or process is None or heartbeat is None:
        return False
    if host != this_host() or os.name != "posix":
        return time.time() - heartbeat < SILENCE_SECONDS
    return _identity(int(process.partition(":")[0])) == process


def _identity(pid: int) -> str | None:
    """The id and, on Linux, the start time, since ids are reused. None for a process that has ended."""
    if Path("/proc/self/stat").exists():
        try:
            state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        except (OSError, ValueError):
            return None
        return None if state == b"Z" else f"{pid}:{int(fields[18])}"
    try:
        if os.name == "posix":
            os.kill(pid, 0)
    except ProcessLookupError:
        return None
    except PermissionError:
        pass
    return str(pid)
