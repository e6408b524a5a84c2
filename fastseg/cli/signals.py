"""Ctrl-C and kills."""

import contextlib
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

ECHO_SECONDS = 1.0  # `timeout` and other launchers deliver one signal twice


@contextlib.contextmanager
def unwinding_on_kills() -> Iterator[None]:
    """A kill or a closed terminal unwinds as Ctrl-C does, and leaves no partial file."""
    kills = (s for s in signal.Signals if s.name in ("SIGTERM", "SIGHUP"))
    with _replacing(kills, signal.SIG_DFL, signal.default_int_handler):
        yield


@contextlib.contextmanager
def noting_signals() -> Iterator[Callable[[], bool]]:
    """The first Ctrl-C or kill is only noted, so that it tears no output. The second raises."""
    noted: list[float] = []

    def note(*_: object) -> None:
        noted.append(time.monotonic())
        if noted[-1] - noted[0] > ECHO_SECONDS:
            raise KeyboardInterrupt

    with _replacing(signal.Signals, signal.default_int_handler, note):
        yield lambda: bool(noted)


@contextlib.contextmanager
def _replacing(signals: Iterable[signal.Signals], old: Any, new: Any) -> Iterator[None]:
    """The handler of those signals that have the `old` one."""
    chosen = [each for each in signals if signal.getsignal(each) == old]
    for each in chosen:
        signal.signal(each, new)
    try:
        yield
    finally:
        for each in chosen:
            signal.signal(each, old)
