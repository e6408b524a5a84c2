"""A mask for each frame of one or many sources."""

import asyncio
import threading
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from fastseg.video.pipeline import Pipeline
from fastseg.video.result import Result, Status


class Stream:
    """An iterator of results, for `for` and `async for`.

    It stops its threads and frees its sources at the end, after an error, with its `with` block, and when
    nothing refers to it any more.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._lock = threading.Lock()
        self._waiter = ThreadPoolExecutor(1, "fastseg async")
        self._awaited: Future[Result | None] | None = None
        # No thread refers to the stream itself, or leaving a loop would not free it.
        self._close = weakref.finalize(self, _close, pipeline, self._waiter)

    @property
    def status(self) -> list[Status]:
        """Of each source, in the order that they were given."""
        return [feed.status for feed in self._pipeline.feeds]

    def close(self) -> None:
        """Any thread may call this. It ends the iteration."""
        self._close()

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> Result:
        result = None
        try:
            result = _next(self._pipeline, self._lock)
        finally:
            if result is None:
                self.close()
        if result is None:
            raise StopIteration
        return result

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def __aiter__(self) -> "Stream":
        return self

    async def __anext__(self) -> Result:
        """A wait that is cancelled, as by a time-out, leaves its result for the next one."""
        if not self._close.alive:
            raise StopAsyncIteration
        self._awaited = awaited = self._awaited or self._waiter.submit(_next, self._pipeline, self._lock)
        await asyncio.wait([asyncio.wrap_future(awaited)])
        self._awaited = None
        if awaited.exception() or awaited.result() is None:
            await asyncio.to_thread(self.close)
        if result := awaited.result():
            return result
        raise StopAsyncIteration

    async def __aenter__(self) -> "Stream":
        return self

    async def __aexit__(self, *_: Any) -> None:
        await asyncio.to_thread(self.close)


def _next(pipeline: Pipeline, lock: threading.Lock) -> Result | None:
    with lock:
        return pipeline.next()


def _close(pipeline: Pipeline, waiter: ThreadPoolExecutor) -> None:
    pipeline.close()
    waiter.shutdown(wait=False)
