"""A bounded cache for things that are slow to build."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from fastseg.building import building

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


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
