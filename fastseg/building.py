"""The conditions under which models are traced and engines are built."""

import contextlib
import gc
import io
import logging
import threading
import warnings
from collections.abc import Iterator

import torch

_LOCK = threading.RLock()


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        yield


@contextlib.contextmanager
def building() -> Iterator[None]:
    """One thread at a time, because tracing and graph capture change state that the process shares."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_LOCK)
        # A collection could destroy a CUDA graph, which ends a capture, or switch threads inside
        # `ast.parse`, which breaks parallel kernel compilation on Python 3.11.
        stack.enter_context(without_collections())
        # What is built outlives the call, so the caller's modes must not reach it.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch._C._DisableAutocast())
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        yield


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """When torch.export fails, it logs pages and prints its partial graph. We report the cause in a line."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
