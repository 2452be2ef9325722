"""Workers under xcheck's own interpreter, kept warm: starting one takes far longer than loading a small model.

This is a cache, and so belongs to the process. No result depends on which worker is handed out.
"""

from __future__ import annotations

import atexit
import os
import threading
from dataclasses import dataclass

from xcheck.process.worker import Worker

_MOST_IDLE = 8


@dataclass
class _Entry:
    worker: Worker
    what: str
    process: int  # a forked child must not talk to its parent's workers
    thread: int = 0
    users: int = 0


class WorkerPool:
    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._lock = threading.Lock()

    def take(self, what: str, holding: str, *, alone: bool) -> Worker:
        """The worker that this thread is using already, unless it wants one `alone`; else an idle or a new one."""
        thread = threading.get_ident()
        with self._lock:
            living = [entry for entry in self._own() if entry.what == what and entry.worker.is_alive()]
            fitting = [] if alone else [entry for entry in living if entry.users and entry.thread == thread]
            fitting += [entry for entry in living if not entry.users]
            if fitting:
                entry = fitting[0]
            else:
                entry = _Entry(Worker(None, what=what, timeout=None, holding=holding), what, os.getpid())
                self._entries.append(entry)
            entry.thread = thread
            entry.users += 1
            return entry.worker

    def give_back(self, worker: Worker) -> None:
        with self._lock:
            for entry in self._own():
                if entry.worker is worker:
                    entry.users -= 1
            idle = [entry for entry in self._own() if not entry.users]
            kept = [entry for entry in idle if entry.worker.is_alive()][-_MOST_IDLE:]
            for entry in idle:
                if entry not in kept:
                    self._entries.remove(entry)
                    entry.worker.close()

    def close(self) -> None:
        for entry in self._own():
            entry.worker.close()

    def _own(self) -> list[_Entry]:
        return [entry for entry in self._entries if entry.process == os.getpid()]


WARM_WORKERS = WorkerPool()
atexit.register(WARM_WORKERS.close)
