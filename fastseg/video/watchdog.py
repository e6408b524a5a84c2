"""Ends a call that is blocked inside FFmpeg, when its source is stopped or its pictures are overdue.

PyAV offers only a fixed time-out for each call. A short one cannot serve as a poll, because an interrupted
demuxer loses its place. So this reaches into PyAV's interrupt callback in two ways. If a later PyAV defeats
both, the fixed time-out remains.
"""

import contextlib
import ctypes
import itertools
import math
import threading
import time
from collections.abc import Iterator

import av

POLL_SECONDS = 0.1


class _Clock(threading.local):
    """Stands in for `time` in the callback, which runs on the blocked thread. Other threads see no change."""

    watchdog: "Watchdog | None" = None
    leaps = itertools.count(1)

    def monotonic(self) -> float:
        if self.watchdog and self.watchdog.expired():
            return time.monotonic() + 2 * self.watchdog.timeout * next(self.leaps)
        return time.monotonic()

    def __getattr__(self, name: str) -> object:
        return getattr(time, name)


_clock = av.container.core.time = _Clock()  # type: ignore[attr-defined]


class Watchdog:
    """One for each connection."""

    def __init__(self, timeout: float, stopping: threading.Event) -> None:
        self.timeout, self._stopping = timeout, stopping
        self._expired, self._closed = False, threading.Event()
        self._guard: threading.Thread | None = None
        self.restart()

    def restart(self) -> None:
        self._deadline = time.monotonic() + self.timeout

    def suspend(self) -> None:
        """For as long as it is not the source that is waited for."""
        self._deadline = math.inf

    def expired(self) -> bool:
        if self._stopping.is_set() or time.monotonic() > self._deadline:
            self._expired = True
        return self._expired

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Covers this thread's calls, above all `av.open`, which has no container to guard yet."""
        _clock.watchdog = self
        try:
            yield
        finally:
            _clock.watchdog = None

    def guard(self, container: av.container.InputContainer) -> None:
        """Keeps the container's time-out off until it is needed.

        While it is on, the callback takes the GIL, several times for each RTP packet. Beside a busy Python
        thread each of those waits 5 ms, and the reader falls behind for good.
        """

        def switch() -> None:
            # The time-out is the container's last field. It is written only if it is seen to be there.
            end = id(container) + av.container.Container.__basicsize__
            timeout, found = ctypes.c_double.from_address(end - ctypes.sizeof(ctypes.c_double)), False
            while not self._closed.wait(POLL_SECONDS):
                if found := found or timeout.value == self.timeout:
                    timeout.value = 0 if self.expired() else -1

        self._guard = threading.Thread(target=switch, name="fastseg-watchdog", daemon=True)
        self._guard.start()

    def close(self) -> None:
        self._closed.set()
        if self._guard:
            self._guard.join()
