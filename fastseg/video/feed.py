"""One source, its thread, and the frames that wait for the network."""

import logging
import math
import threading
import time
from collections import deque
from dataclasses import dataclass, replace
from numbers import Real

from fastseg.errors import InputError, one_line
from fastseg.images import Intake
from fastseg.video.frame import Converter, Frame
from fastseg.video.iterables import IterableSource
from fastseg.video.result import Status
from fastseg.video.source import Picture, Source

READ_AHEAD = 4  # frames, of a source that loses none
JITTER = 0.05  # of an interval of `max_fps`, by which a rounded timestamp may come early
log = logging.getLogger("fastseg")


@dataclass(frozen=True)
class Reading:
    drop: bool | None
    max_fps: float | None
    order: str
    intake: Intake

    def __post_init__(self) -> None:
        if self.max_fps is not None and not (isinstance(self.max_fps, Real) and 0 < self.max_fps < math.inf):
            raise InputError(f"max_fps must be a number above 0, not {self.max_fps!r}")


@dataclass(eq=False)
class Arrival:
    feed: "Feed"
    index: int
    picture: Picture
    frame: Frame | None  # a live picture is converted only if it is not dropped


class Feed:
    """`changed` guards the queue and the counts, and is shared by all the feeds of a stream."""

    def __init__(
        self, source: Source, place: int, reading: Reading, changed: threading.Condition, alone: bool
    ) -> None:
        self.source, self.place = source, place
        self.waiting: deque[Arrival] = deque()
        self.finished = False
        self.failure: BaseException | None = None
        self.interval = 1 / float(source.rate)  # between its frames, as measured
        self.read = self.delivered = self.dropped = 0
        self.under_way = 0  # frames that have been taken, and not yet handed over
        self.served_at = 0.0
        self._reading, self._changed, self._alone = reading, changed, alone
        self._convert = self._new_converter()
        self.thread = threading.Thread(target=self._read, name="fastseg source", daemon=True)

    @property
    def drops(self) -> bool:
        return self.source.live if self._reading.drop is None else self._reading.drop

    @property
    def status(self) -> Status:
        """A source has not ended while results of it are still to come."""
        source, state = self.source, self.source.state
        if state in ("ended", "failed") and self.delivered + self.dropped < self.read:
            if not source.stopping.is_set():
                state = "running"
            elif state == "ended":
                state = "stopped"
        return Status(source.name, state, source.error, self.delivered, self.dropped, source.reconnections)

    def discard_waiting(self) -> None:
        self.dropped += len(self.waiting)
        self.waiting.clear()

    def frame_of(self, arrival: Arrival) -> Frame:
        if arrival.frame is None:
            arrival.frame = self._convert(arrival.picture.content)
        return arrival.frame

    def release(self, patience: float | None = None) -> None:
        """Waits for the thread, and lets go of the converter, which has threads of its own."""
        if self.thread.is_alive() and self.thread is not threading.current_thread():
            self.thread.join(patience)
        self._convert = self._new_converter()

    def take(self, arrival: Arrival) -> Frame:
        self._remove(arrival)
        self.under_way += 1
        return self.frame_of(arrival)

    def _remove(self, arrival: Arrival) -> None:
        with self._changed:
            if arrival in self.waiting:
                self.waiting.remove(arrival)
                self._changed.notify_all()
            else:  # a newer frame has just replaced it
                self.dropped -= 1

    def reject(self, arrival: Arrival, error: Exception) -> None:
        self._remove(arrival)
        self._skip(arrival, error)

    def _skip(self, arrival: Arrival, error: Exception) -> None:
        """A bad image file costs only itself. Any other bad frame ends its source."""
        with self._changed:
            self.dropped += 1
            if arrival.picture.path:
                self.failure = self.failure or error
                log.warning("Skipped %s: %s", arrival.picture.path, one_line(error))
            else:
                self._fail(error)
                self.source.stop()
                self.discard_waiting()
            self._changed.notify_all()

    def _new_converter(self) -> Converter:
        return Converter(
            self._reading.order, self._reading.intake, lent=isinstance(self.source, IterableSource)
        )

    def _read(self) -> None:
        try:
            self._drain()
        except BaseException as error:
            self._fail(error)
        finally:
            self.source.close()
            with self._changed:
                if self.source.state != "failed":
                    self.source.state = "stopped" if self.source.stopping.is_set() else "ended"
                self.finished = True
                self._changed.notify_all()

    def _drain(self) -> None:
        stopping, last_slot, last_time, start = self.source.stopping, -1, None, time.perf_counter()
        for index, picture in enumerate(self.source.pictures()):
            if stopping.is_set():
                return
            self.read += 1
            if last_time is None:
                start = picture.decoded_at
            else:
                self.interval += (picture.timestamp - last_time - self.interval) / 8
            last_time = picture.timestamp
            slot = (
                math.floor(picture.timestamp * self._reading.max_fps + JITTER)
                if self._reading.max_fps and not picture.path
                else index
            )
            if slot <= last_slot or (picture.stale and self.drops):
                with self._changed:
                    self.dropped += 1
                continue
            last_slot = slot
            # A file that drops frames plays at its own speed, as a camera would.
            if (
                self.drops
                and not self.source.live
                and (early := start + picture.timestamp - time.perf_counter()) > 0
            ):
                stopping.wait(early)
                picture = replace(picture, decoded_at=time.perf_counter(), wall_time=time.time())
            self._post(Arrival(self, index, picture, None))

    def _post(self, arrival: Arrival) -> None:
        # Files that may take gigabytes each are not decoded ahead.
        waits = self.drops or (self._reading.intake.large and arrival.picture.path)
        if not waits or self._convert.is_borrowed(arrival.picture.content):
            try:
                self.frame_of(arrival)
            except InputError as error:
                return self._skip(arrival, error)
            arrival.picture = replace(arrival.picture, content=None)
        with self._changed:
            if self.drops:
                self.discard_waiting()
            self._changed.wait_for(lambda: len(self.waiting) < READ_AHEAD or self.source.stopping.is_set())
            if not self.source.stopping.is_set():
                self.waiting.append(arrival)
                self._changed.notify_all()

    def _fail(self, error: BaseException) -> None:
        self.failure = self.failure or error
        self.source.state, self.source.error = "failed", one_line(error)
        if not self._alone:  # the error itself is raised only once the others have ended
            log.warning("The source %s failed: %s", self.source.name, self.source.error)
