"""Work that goes on beside the stream."""

import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

PICTURE_THREADS = min(os.cpu_count() or 1, 8)  # that encode or decode image files


class Background:
    """Few jobs wait, so a slow disk slows the caller and fills no memory. One thread keeps their order."""

    def __init__(self, threads: int = 1) -> None:
        self._pool = ThreadPoolExecutor(threads, "fastseg-output")
        self._jobs: deque[Future[None]] = deque()
        self._room = 2 * threads + 2

    def submit(self, job: Callable[..., None], *arguments: Any) -> None:
        """Raises the error of an earlier job."""
        while self._jobs and (self._jobs[0].done() or len(self._jobs) >= self._room):
            self._jobs.popleft().result()
        self._jobs.append(self._pool.submit(job, *arguments))

    def wait(self) -> None:
        while self._jobs:
            self._jobs.popleft().result()

    def close(self) -> None:
        """Drops the jobs that have not begun."""
        self._pool.shutdown(cancel_futures=True)
