"""A mask for each frame of one or many sources."""

import asyncio
import threading
import weakref
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from fastseg.video.pipeline import STOP_SECONDS, Pipeline
from fastseg.video.result import Result, Status


class Stream:
    """An iterator of results, for `for` and `async for`.

    It stops its threads and frees its sources at the end, after an error, with its `with` block, and when
    nothing refers to it any more.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._waiter = _Waiter(pipeline)
        self._awaited: Future[Result | None] | None = None
        # No thread refers to the stream itself, or leaving a loop would not free it.
        self._close = weakref.finalize(self, self._waiter.close)

    @property
    def status(self) -> list[Status]:
        """Of each source, in the order that they were given."""
        return [feed.status for feed in self._pipeline.feeds]

    def status_of(self, place: int) -> Status:
        return self._pipeline.feeds[place].status

    def close(self) -> None:
        """Any thread may call this. It ends the iteration."""
        self._close()

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> Result:
        result = None
        try:
            result = self._waiter.next()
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
        while True:
            if not self._close.alive:
                raise StopAsyncIteration
            self._awaited = awaited = self._awaited or self._waiter.later()
            await asyncio.wait([asyncio.wrap_future(awaited)])
            if self._awaited is awaited:  # or else another task has taken it
                break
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


class _Waiter:
    """Waits for results, on the caller's thread or on its own.

    That is a daemon, since Python would wait for an executor's thread before it closed the stream.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._lock = pipeline, threading.Lock()
        self._wanted: SimpleQueue[Future[Result | None] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="fastseg async", daemon=True)

    def next(self) -> Result | None:
        with self._lock:
            return self._pipeline.next()

    def later(self) -> Future[Result | None]:
        if self._thread.ident is None:
            self._thread.start()
        future: Future[Result | None] = Future()
        future.set_running_or_notify_cancel()  # so that nothing can cancel it
        self._wanted.put(future)
        return future

    def close(self) -> None:
        self._pipeline.close()
        self._wanted.put(None)
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(STOP_SECONDS)

    def _serve(self) -> None:
        while future := self._wanted.get():
            try:
                future.set_result(self.next())
            except BaseException as error:
                future.set_exception(error)
