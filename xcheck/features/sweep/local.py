"""Runs jobs on this machine."""

import contextlib
import queue
import subprocess
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence

from xcheck.features.sweep import folder as files
from xcheck.features.sweep.jobs import Job
from xcheck.features.sweep.supervisor import program
from xcheck.process import child

_STOP_SECONDS = 20


class LocalExecutor:
    def __init__(self, jobs: int) -> None:
        self._most = jobs
        self._running: dict[Job, subprocess.Popen[bytes]] = {}
        self._ended: queue.SimpleQueue[Job] = queue.SimpleQueue()

    def shares_machine(self, jobs: int) -> bool:
        return min(self._most, jobs) > 1

    def can_follow(self, job: Job) -> bool:
        return False  # a local job stops with the sweep that started it

    def run(self, jobs: Sequence[Job]) -> Iterator[Job]:
        """Each job as it ends. Timed ones come last and alone: not even the merging of another goes on meanwhile."""
        waiting = deque(job for job in jobs if not job.run.is_timed)
        self._fill(waiting)
        while self._running:
            ended = self._wait()
            if self._most > 1:
                self._fill(waiting)
            yield ended
            self._fill(waiting)
        for job in jobs:
            if job.run.is_timed:
                self._start(job)
                yield self._wait()

    def cancel(self) -> None:
        """Closing its input tells a supervisor to stop, which also happens if this process is killed."""
        for supervisor in self._running.values():
            assert supervisor.stdin is not None
            supervisor.stdin.close()
        deadline = time.monotonic() + _STOP_SECONDS
        for supervisor in self._running.values():
            with contextlib.suppress(subprocess.TimeoutExpired):
                supervisor.wait(max(0, deadline - time.monotonic()))
            child.stop(supervisor)
        self._running.clear()

    def _fill(self, waiting: deque[Job]) -> None:
        while waiting and len(self._running) < self._most:
            self._start(waiting.popleft())

    def _start(self, job: Job) -> None:
        with (job.folder / files.LOG).open("ab") as log:
            command = program("supervisor", job.folder)
            supervisor = child.start(command, stdin=subprocess.PIPE, stdout=log, stderr=log)
        self._running[job] = supervisor

        def announce_end() -> None:
            supervisor.wait()
            self._ended.put(job)

        threading.Thread(target=announce_end, daemon=True).start()

    def _wait(self) -> Job:
        job = self._ended.get()
        supervisor = self._running.pop(job)
        assert supervisor.stdin is not None
        supervisor.stdin.close()
        child.stop(supervisor)
        if not job.outcome and supervisor.returncode:
            job.end("failed", f"Its supervising process {child.describe_status(supervisor.returncode)}.")
        elif not job.outcome:
            job.end("interrupted", "Another program told it to stop.")
        return job
