"""Calls into another Python interpreter, which needs only numpy. Its crash or hang is an error here, with its log."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import math
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from xcheck.process import child
from xcheck.process.channel import offer_memory, receive, send
from xcheck.records.errors import InputError, ToolError, ToolTimeoutError, warn
from xcheck.records.tensors import Array

# Marks where the channel starts, after whatever a vendor's wrapper script has printed.
_GREETING = "xcheck-worker-ready"
# Lines of Python's crash report that would push the runtime's own last words out of sight.
_CRASH_NOISE = re.compile(
    r'^(Extension modules: .*|  File ".*(worker_main|adapters.hosting)\.py", line \d+ in .*|)\n?', re.M
)
_WATCH_SECONDS = 0.1
_PIPE_BYTES = 2**20  # the most that Linux gives by default


class Worker:
    """One worker process. `timeout` bounds each call; `borrow` names modules whose packages it loads from here.

    Without `python`, it runs under this interpreter and finds the modules that this process finds. With `holding`,
    it starts as after a `hold` of that target.
    """

    def __init__(
        self,
        python: str | None,
        *,
        what: str,
        timeout: float | None,
        borrow: Sequence[str] = (),
        log_path: Path | None = None,
        holding: str | None = None,
    ) -> None:
        self.timeout = timeout
        self._what = f"{what} under {python}" if python else what
        self._where = f" Its log is {log_path}." if log_path else ""
        self._timed_out, self._greeted, self._deadline = False, False, math.inf
        self._turn, self._ended = threading.Lock(), threading.Event()
        specs = (importlib.util.find_spec(module.partition(".")[0]) for module in ("xcheck", *borrow))
        packages = {spec.name: spec.origin for spec in specs if spec and spec.origin}
        script = str(Path(__file__).with_name("worker_main.py"))
        own_modules = {} if python else {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        self._log = log_path.open("a+b") if log_path else tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        mark, self._shares = os.urandom(8).hex(), False  # until it says that the memory has reached it
        self._memory: Array | None
        descriptor, self._memory = offer_memory(mark) or (-1, None)
        inherited = [descriptor] if descriptor >= 0 else []
        arguments = [json.dumps(packages), _GREETING, holding or "", str(descriptor), mark]
        try:
            self._child = child.start(
                [python or sys.executable, script, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                pass_fds=inherited,
                # Unbuffered in C too, or a native library's last words would never reach the log.
                env={**os.environ, **own_modules, "PYTHONUNBUFFERED": "1"},
            )
        finally:
            for opened in inherited:
                os.close(opened)
        _widen(self._child.stdin, self._child.stdout)
        threading.Thread(target=self._watch, daemon=True).start()

    def call(self, target: str, /, *arguments: Any, **keywords: Any) -> Any:
        """Call `module:function` there and return its result."""
        return self._exchange("call", target, arguments, keywords)

    def hold(self, target: str, /, *arguments: Any, **keywords: Any) -> None:
        """Call `module:function` there and keep its result there, for `method`."""
        self._exchange("hold", target, arguments, keywords)

    def method(self, name: str, /, *arguments: Any, **keywords: Any) -> Any:
        """Call a method of the held object, or read an attribute of it."""
        return self._exchange("method", name, arguments, keywords)

    def is_alive(self) -> bool:
        return self._child.poll() is None

    def printed(self) -> str:
        """The end of its log."""
        return "" if self._log.closed else _CRASH_NOISE.sub("", child.tail(self._log)).strip()

    def clear_log(self) -> None:
        self._log.truncate(self._log.seek(0))  # the worker writes at the same position

    def kill(self) -> None:
        """End the worker now. Another thread that waits on a call gets an error."""
        if not self._ended.is_set():  # or its id may be another process's by now
            child.stop(self._child)
            self._ended.set()

    def close(self) -> None:
        self.kill()
        self._memory = None
        for stream in (self._child.stdin, self._child.stdout, self._log):
            with contextlib.suppress(OSError):
                assert stream is not None
                stream.close()

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _exchange(self, *request: Any) -> Any:
        with self._turn:
            self._deadline = time.monotonic() + (self.timeout or math.inf)
            try:
                reply = self._round_trip(request)
            except (EOFError, OSError, ValueError):
                raise self._death() from None
            except BaseException:
                self.kill()  # its answer would come out of turn
                raise
            finally:
                self._deadline = math.inf
        for message in reply["warnings"]:
            warn(message)
        if "error" not in reply:
            return reply["value"]
        if reply["bad_input"]:
            raise InputError(reply["error"])
        raise ToolError(f"{self._what} failed: {reply['error']}{self._where}", self.printed())

    def _round_trip(self, request: Any) -> Any:
        assert self._child.stdin is not None
        assert self._child.stdout is not None
        while not self._greeted:
            line = self._child.stdout.readline()
            if not line:
                raise EOFError
            self._greeted = line.strip() == _GREETING.encode()
        memory = self._memory
        send(self._child.stdin, request, memory if self._shares else None)
        reply = receive(self._child.stdout, memory)
        self._shares = reply["shares"]
        return reply

    def _watch(self) -> None:
        """One thread for all calls: a timer for each would cost more than a small model's inference."""
        while not self._ended.wait(_WATCH_SECONDS):
            if time.monotonic() > self._deadline:
                self._timed_out = True
                self.kill()

    def _death(self) -> ToolError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(5)
        self.kill()
        log = self.printed()
        if self._timed_out:
            message = (
                f"{self._what} gave no answer in {self.timeout:g} s and was stopped. Raise --timeout if it is slow."
            )
            return ToolTimeoutError(message + self._where, log)
        cure = " Install numpy for that interpreter." if "No module named 'numpy'" in log else ""
        if not self._greeted:
            cure = " Check that it is a Python interpreter, 3.9 or later."
        return ToolError(f"{self._what} {child.describe_status(self._child.returncode)}.{cure}{self._where}", log)


def _widen(*pipes: Any) -> None:
    """So that a frame crosses in one piece, not in turns of 64 KB."""
    if sys.platform == "linux":
        import fcntl

        for pipe in pipes:
            with contextlib.suppress(PermissionError):  # this user's pipes hold their share already
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
