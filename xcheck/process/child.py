"""Child processes that cannot outlive their timeout, their caller's Ctrl-C, or leave children of their own."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from xcheck.records.errors import InputError, ToolError, ToolTimeoutError

LOG_TAIL_BYTES = 16_000


@dataclass(frozen=True)
class Finished:
    status: int
    log: str  # the end of standard output and standard error, interleaved


def start(command: Sequence[str], **popen_arguments: Any) -> subprocess.Popen[bytes]:
    """Start a child in a process group of its own, so that `stop` reaches whatever it starts."""
    try:
        return subprocess.Popen(command, start_new_session=True, **popen_arguments)
    except OSError as error:
        raise InputError(f"Cannot start {command[0]}: {error.strerror}. Check that it is installed.") from None


def stop(child: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        if hasattr(os, "killpg"):
            os.killpg(child.pid, signal.SIGKILL)
        else:
            child.kill()
    child.wait()


def tail(log: IO[bytes]) -> str:
    log.seek(max(0, log.seek(0, os.SEEK_END) - LOG_TAIL_BYTES))
    return log.read().decode(errors="replace").strip()


def describe_status(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    name = {number.value: number.name for number in signal.Signals}.get(-status, f"signal {-status}")
    return f"was killed by {name}" + (", perhaps for lack of memory" if name == "SIGKILL" else "")


def run(
    command: Sequence[str],
    *,
    what: str,
    timeout: float | None,
    log_path: Path | None = None,
    check: bool = True,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
) -> Finished:
    """Run a command to its end. `what` names it in errors, and `env` is added to this process's environment."""
    where = f" Its log is {log_path}." if log_path else ""
    with log_path.open("w+b") if log_path else tempfile.TemporaryFile() as log:
        environment = {**os.environ, **(env or {})}
        child = start(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=cwd, env=environment)
        try:
            status = child.wait(timeout)
        except subprocess.TimeoutExpired:
            message = f"{what} was stopped after {timeout:g} s. Raise the timeout if it needs longer.{where}"
            raise ToolTimeoutError(message, tail(log)) from None
        finally:
            stop(child)
        if check and status:
            raise ToolError(f"{what} {describe_status(status)}.{where}", tail(log))
        return Finished(status, tail(log))
