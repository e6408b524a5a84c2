"""Hands files to workers one at a time, and makes up for workers that die."""

import contextlib
import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from queue import Empty, SimpleQueue
from typing import Any, Protocol

from fastseg.archive.listing import Item
from fastseg.archive.task import Outcome
from fastseg.errors import FastsegError, one_line

ATTEMPTS = 3
TICK_SECONDS = 0.1
PATIENCE_SECONDS = 120  # without any worker, before a warning
log = logging.getLogger(__name__)


class Crew(Protocol):
    size: int
    deaths: tuple[type[BaseException], ...]  # what a future raises if its worker has died

    def hire(self) -> tuple[Any, Future[Any]]:
        """A new worker, and when it is ready."""

    def give(self, worker: Any, item: Item) -> Future[Outcome]: ...


class Threads(contextlib.AbstractContextManager["Threads"]):
    """They share one model, and let one file's decoding and encoding overlap another's network."""

    deaths: tuple[type[BaseException], ...] = ()

    def __init__(self, work: Callable[[Item], Outcome], size: int) -> None:
        self.size, self._work, self._pool = size, work, ThreadPoolExecutor(size, "fastseg file")

    def hire(self) -> tuple[None, Future[None]]:
        return None, self._pool.submit(lambda: None)

    def give(self, worker: None, item: Item) -> Future[Outcome]:
        return self._pool.submit(self._work, item)

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        self._pool.shutdown(wait=kind is not KeyboardInterrupt, cancel_futures=True)


def outcomes(
    crew: Crew, items: Sequence[Item], goes_on: Callable[[], bool]
) -> Iterator[tuple[Item, Outcome]]:
    """One for each item, as they end."""
    waiting, left = deque(items), len(items)
    idle: deque[Any] = deque()
    ended: SimpleQueue[tuple[Any, Item | None, Future[Any]]] = SimpleQueue()
    deaths = Counter[Item | None]()  # under None, those in a row of workers that were starting
    hired = ready = 0
    alone_since = time.monotonic()

    def watch(worker: Any, future: Future[Any], item: Item | None = None) -> None:
        future.add_done_callback(lambda _: ended.put((worker, item, future)))

    while left and goes_on():
        while hired < min(crew.size, left):
            watch(*crew.hire())
            hired += 1
        while waiting and idle:
            watch(idle[0], crew.give(idle.popleft(), waiting[0]), waiting.popleft())
        try:
            worker, item, future = ended.get(timeout=TICK_SECONDS)
        except Empty:
            if not ready and time.monotonic() - alone_since > PATIENCE_SECONDS:
                log.warning("no worker has started yet; the cluster may be busy")
                alone_since = float("inf")
            continue
        try:
            outcome = future.result()
        except crew.deaths as error:
            hired, ready, alone_since = hired - 1, ready - bool(item), time.monotonic()
            deaths[item] += 1
            if item is None:
                if deaths[None] >= ATTEMPTS * crew.size:
                    raise FastsegError(f"the workers die as they start: {one_line(error)}") from error
                continue
            if deaths[item] < ATTEMPTS:
                log.warning("a worker died on %s, which is tried again", item.path)
                waiting.appendleft(item)
                continue
            outcome = Outcome(f"cannot segment {item.path}: {ATTEMPTS} workers died on it")
            log.warning("%s", outcome.error)
        else:
            idle.append(worker)
        if item:
            left -= 1
            yield item, outcome
        else:
            ready, deaths[None] = ready + 1, 0
