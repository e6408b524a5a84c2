"""Which frames go to the network, and when.

Each source has a thread. The rest runs in the consumer's `next`, so a frame is chosen as late as it can be
and nothing is computed for a consumer that is not there. A GPU gets its next batches before a hand-over.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeAlias

from fastseg.errors import InputError
from fastseg.framing import FrameRequest
from fastseg.painting import Colour
from fastseg.runner import Runner
from fastseg.video.feed import Arrival, Feed, Reading
from fastseg.video.images import Images
from fastseg.video.iterables import IterableSource
from fastseg.video.result import Result
from fastseg.video.segmenter import Segmenter
from fastseg.video.source import Source

Runners: TypeAlias = dict[int, Runner]  # by batch size
FILES_AT_ONCE = 4
MOST_LIVE_SOURCES = 1024
STOP_SECONDS = 2.0  # for all threads to end; only a caller's own iterable can take longer


class _Moment(NamedTuple):
    time: float
    away: float  # how long the consumer had spent between its calls by then


class _Batch(NamedTuple):
    arrivals: list[Arrival]
    masks: Callable[[], list[Any]]
    began: _Moment


class _Build(NamedTuple):
    key: tuple[FrameRequest, int]  # the kind of frame, and the most in a batch
    runners: Future[Runners]


class Pipeline:
    def __init__(
        self, sources: list[Source], reading: Reading, segmenter: Segmenter, palette: Sequence[Colour]
    ) -> None:
        self._changed = threading.Condition()
        self.feeds = [
            Feed(s, i, reading, self._changed, alone=len(sources) == 1) for i, s in enumerate(sources)
        ]
        self._files = deque(feed for feed in self.feeds if _is_file(feed))
        self._active = [feed for feed in self.feeds if not _is_file(feed)]
        if len(self._active) > MOST_LIVE_SOURCES:
            raise InputError(
                f"a stream takes at most {MOST_LIVE_SOURCES} live sources, not {len(self._active)}"
            )
        self._most_at_once = len(self._active) + min(len(self._files), FILES_AT_ONCE)
        self._segmenter, self._palette = segmenter, palette
        self._builds: dict[Feed, _Build] = {}
        self._builder = ThreadPoolExecutor(1, "fastseg build")
        self._started: deque[_Batch] = deque()
        self._done: deque[tuple[Arrival, Any, _Moment]] = deque()
        # Seconds that the consumer has spent between its calls: in all, and lately for one result.
        self._away = self._pace = 0.0
        self._left_at: float | None = None
        self._closed = False
        for feed in self._active:
            feed.thread.start()
        self._retire()

    def next(self) -> Result | None:
        """None at the end, unless a source failed: then its error is raised."""
        if self._left_at is not None:
            gone = time.perf_counter() - self._left_at
            self._away, self._pace = self._away + gone, (self._pace + gone) / 2
        while not self._closed:
            while self._wants_batch() and self._start_batch():
                pass
            if self._done:
                if result := self._hand_over(*self._done.popleft()):
                    self._left_at = time.perf_counter()
                    return result
            elif self._started:
                arrivals, masks, began = self._started.popleft()
                self._done.extend(
                    (arrival, mask, began) for arrival, mask in zip(arrivals, masks(), strict=True)
                )
            elif not self._wait():
                if failure := next((feed.failure for feed in self.feeds if feed.failure), None):
                    raise failure
                break
        return None

    def close(self) -> None:
        """Any thread may call this."""
        with self._changed:
            self._closed, running, unread = True, list(self._active), list(self._files)
            self._files.clear()
            self._segmenter.stop()
            for feed in running:
                feed.source.stop()
                feed.discard_waiting()
            self._changed.notify_all()
        for feed in unread:
            feed.source.close()
        deadline = time.perf_counter() + STOP_SECONDS
        for feed in running:
            feed.release(max(0, deadline - time.perf_counter()))
        building = any(not build.runners.done() for build in list(self._builds.values()))
        self._builder.shutdown(wait=not building, cancel_futures=True)

    def _wants_batch(self) -> bool:
        if not self._started and not self._done:
            return True
        return len(self._started) + bool(self._done) < self._segmenter.batches_at_once

    def _start_batch(self) -> bool:
        """Takes the frames that are ready, of one kind, from the sources that have waited longest.

        False if there is nothing to do for now.
        """
        with self._changed:
            self._retire()
            heads = [feed.waiting[0] for feed in self._active if self._is_ready(feed)]
        ahead = len(self._done) + sum(len(batch.arrivals) for batch in self._started)
        chosen: list[Arrival] = []
        runners: Runners = {}
        for arrival in sorted(heads, key=lambda arrival: (arrival.feed.under_way, arrival.feed.served_at)):
            # A live frame stays where a newer one can replace it, if the consumer would come to it too late.
            if arrival.feed.drops and (ahead + len(chosen)) * self._pace > arrival.feed.interval / 2:
                break  # nor may a file take its turn
            built = self._runners_for(arrival)
            if built is None and not chosen:
                return True  # time may have passed, so look again
            if built and (not chosen or built is runners):
                chosen, runners = [*chosen, arrival], built
                if len(chosen) == max(runners):
                    break
        if not chosen:
            return False
        del chosen[max(size for size in runners if size <= len(chosen)) :]
        began = _Moment(time.perf_counter(), self._away)
        frames = [arrival.feed.take(arrival) for arrival in chosen]
        self._started.append(_Batch(chosen, self._segmenter.start(runners[len(chosen)], frames), began))
        return True

    def _is_ready(self, feed: Feed) -> bool:
        stills = (other for other in self._active if isinstance(other.source, Images))
        if isinstance(feed.source, Images) and feed is not next(stills):  # they keep their order
            return False
        return bool(feed.waiting) and (feed not in self._builds or self._builds[feed].runners.done())

    def _runners_for(self, arrival: Arrival) -> Runners | None:
        """None for a bad frame, and for the first of its kind, which may be stale once that is built."""
        feed = arrival.feed
        try:
            # Image files differ in size too often for batches to be worth building.
            key = (
                self._segmenter.kind(feed.frame_of(arrival)),
                1 if arrival.picture.path else self._most_at_once,
            )
            known = next(
                (b for b in (self._builds.get(feed), *self._builds.values()) if b and b.key == key), None
            )
            self._builds[feed] = known or _Build(key, self._build(*key))
            return known.runners.result() if known and known.runners.done() else None
        except InputError as error:
            feed.reject(arrival, error)
            return None

    def _build(self, kind: FrameRequest, most_frames: int) -> Future[Runners]:
        """On another thread, if there are running sources that it would hold up."""
        if self._builds and len(self._active) > 1:
            future = self._builder.submit(self._segmenter.build, kind, most_frames)
            future.add_done_callback(lambda _: self._notify())
        else:
            future = Future()
            future.set_result(self._segmenter.build(kind, most_frames))
        return future

    def _notify(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _wait(self) -> bool:
        """Until there is something to do. False once every source has ended."""
        with self._changed:
            self._retire()
            if self._active and not self._closed and not any(map(self._is_ready, self._active)):
                self._changed.wait()
            return bool(self._active)

    def _retire(self) -> None:
        """Lets the next files take the place of those that have ended."""
        for feed in [feed for feed in self._active if feed.finished and not feed.waiting]:
            feed.release()
            self._active.remove(feed)
            self._builds.pop(feed, None)
        while self._files and len(self._active) < self._most_at_once:
            self._active.append(self._files.popleft())
            self._active[-1].thread.start()

    def _hand_over(self, arrival: Arrival, mask: Any, began: _Moment) -> Result | None:
        """None if the consumer has kept a live result waiting, and there is a newer frame."""
        feed, picture, now = arrival.feed, arrival.picture, time.perf_counter()
        kept = self._away - began.away
        # A file's frames are read ahead and wait for the consumer, which is no delay of theirs.
        latency = now - picture.decoded_at if feed.drops or feed.source.live else now - began.time - kept
        feed.under_way -= 1
        with self._changed:
            if feed.drops and feed.waiting and kept > feed.interval:
                feed.dropped += 1
                return None
            dropped, feed.delivered, feed.served_at = arrival.index - feed.delivered, feed.delivered + 1, now
        return Result(
            mask, arrival.index, picture.timestamp, picture.wall_time, latency, dropped,
            feed.source.name, feed.place, picture.path, self._palette, feed.frame_of(arrival),
        )  # fmt: skip


def _is_file(feed: Feed) -> bool:
    """Whether nothing is lost by reading it later."""
    return not (feed.source.live or feed.drops or isinstance(feed.source, IterableSource))
