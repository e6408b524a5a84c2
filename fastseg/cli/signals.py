"""Ctrl-C and kills during a run."""

import contextlib
import signal
import time
from collections.abc import Callable, Iterator

ECHO_SECONDS = 1.0  # `timeout` and other launchers deliver one signal twice


@contextlib.contextmanager
def noting_signals() -> Iterator[Callable[[], bool]]:
    """The first Ctrl-C or kill is only noted, so that it tears no output. The second raises."""
    noted: list[float] = []

    def note(*_: object) -> None:
        noted.append(time.monotonic())
        if noted[-1] - noted[0] > ECHO_SECONDS:
            raise KeyboardInterrupt

    endings = [s for s in signal.Signals if signal.getsignal(s) is signal.default_int_handler]
    for ending in endings:
        signal.signal(ending, note)
    try:
        yield lambda: bool(noted)
    finally:
        for ending in endings:
            signal.signal(ending, signal.default_int_handler)
