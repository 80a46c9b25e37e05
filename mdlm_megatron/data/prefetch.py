"""Fetches and verifies the shards of the coming steps, on threads."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress

from mdlm_megatron.data.shard_file import ShardFile

_THREADS = 4
_CLOSING_SECONDS = 10


class Prefetcher:
    """Only a help: the step that needs a shard fetches it if it is not there, and it is that step which fails."""

    def __init__(self, files: Callable[[int], Iterable[ShardFile]], fetch: Callable[[ShardFile], None], ahead: int):
        self._files, self._fetch, self._ahead = files, fetch, ahead
        self._step = self._planned = 0
        self._queue: deque[ShardFile] = deque()
        self._changed, self._closed = threading.Condition(), False
        self._work = threading.Semaphore(0)
        # Daemons, so that a download that hangs does not keep a failed job alive.
        jobs = [self._plan, *[self._download] * _THREADS] if ahead else []
        self._threads = [threading.Thread(target=job, name="prefetch", daemon=True) for job in jobs]
        for thread in self._threads:
            thread.start()

    def reached(self, step: int) -> None:
        with self._changed:
            if not self._step <= step <= self._planned + 1:
                self._planned = step - 1
                self._queue.clear()
            self._step = step
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._work.release(_THREADS)
        deadline = time.monotonic() + _CLOSING_SECONDS
        for thread in self._threads:
            thread.join(deadline - time.monotonic())

    def _plan(self) -> None:
        asked: set[ShardFile] = set()
        while True:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._closed or (self._step and self._planned < self._step + self._ahead)
                )
                if self._closed:
                    return
                step = self._planned = self._planned + 1
            if step % self._ahead == 0:
                asked.clear()  # by now the cache may have dropped a shard that is seldom read
            for file in self._files(step):
                if file not in asked:
                    asked.add(file)
                    self._queue.append(file)
                    self._work.release()

    def _download(self) -> None:
        while self._work.acquire() and not self._closed:
            with suppress(Exception):  # an emptied queue too
                self._fetch(self._queue.popleft())
