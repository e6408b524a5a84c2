"""Keeps standard output for JSON alone."""

import atexit
import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def printing_to_stderr() -> Iterator[int]:
    """Whatever prints: Python, C or a child process. Gives a descriptor of the real standard output."""
    original = os.dup(1)
    _divert()
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield original
    finally:
        _divert(original)
        os.close(original)


def divert_at_exit() -> None:
    """Some libraries print as the process ends."""
    atexit.register(_divert)


def _divert(descriptor: int = 2) -> None:
    sys.stdout.flush()
    ctypes.CDLL(None).fflush(None)
    os.dup2(descriptor, 1)
