"""Threads for asynchronous calls."""

import queue
import threading
import traceback
from collections.abc import Callable

_IDLE_SECONDS = 10


class ThreadPool:
    """A pool in which no job waits for another, since a job may block on a later one.

    Unlike ThreadPoolExecutor's, its threads end when idle and never hold up the process's exit.
    """

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._idle = 0
        self._closed = False

    def submit(self, job: Callable[[], object]) -> None:
        with self._lock:
            self._jobs.put(job)
            if self._idle:
                self._idle -= 1
                return
        threading.Thread(target=self._work, name="nbdist-collective", daemon=True).start()

    def _work(self) -> None:
        while job := self._next_job():
            try:
                job()
            except Exception:
                traceback.print_exc()
            del job  # It may hold tensors.
            with self._lock:
                if self._closed:
                    return
                self._idle += 1

    def _next_job(self) -> Callable[[], object] | None:
        while True:
            try:
                return self._jobs.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                with self._lock:
                    if self._idle:
                        self._idle -= 1
                        return None

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for _ in range(self._idle):
                self._jobs.put(None)
            self._idle = 0
