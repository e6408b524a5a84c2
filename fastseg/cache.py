"""A bounded cache for things that are slow to build."""

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Generic, TypeVar

import torch

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

_BUILDING = threading.RLock()


@contextlib.contextmanager
def building() -> Iterator[None]:
    """One thread at a time, because tracing and graph capture change state that the process shares.

    What is built outlives the call, so the caller's inference mode, autocast and default device must not
    reach it.
    """
    with _BUILDING, torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast():
        with torch.device("cpu") if torch.get_default_device().type != "cpu" else contextlib.nullcontext():
            yield


class Cache(Generic[K, V]):
    """Keeps the most recently used values. A hit never waits for another thread's build."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._values: OrderedDict[K, V] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: K, build: Callable[[K], V]) -> V:
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
                return self._values[key]
        with building():
            if key in self._values:
                return self._values[key]
            value = build(key)
            with self._lock:
                self._values[key] = value
                if len(self._values) > self._capacity:
                    self._values.popitem(last=False)
            return value
