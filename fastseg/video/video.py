"""A video file, a webcam or a URL as a source."""

import logging
import math
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import av

from fastseg.errors import InputError
from fastseg.video.address import Address, Refused
from fastseg.video.clocks import FileClock, LiveClock
from fastseg.video.nvdec import NeedsSoftware
from fastseg.video.reader import Reader
from fastseg.video.source import Picture, Source
from fastseg.video.url import PLAYLISTS

log = logging.getLogger("fastseg")

FIRST_PAUSE, LONGEST_PAUSE = 0.25, 4.0  # seconds between attempts to connect
STALL_SECONDS, MOST_HELD_FRAMES = 0.5, 2
CATCH_UP = 1.02  # the speed at which a playlist's segments play, so that no delay builds up


class Video(Source):
    def __init__(
        self, address: Address, timeout: float, reconnect: bool, patient: bool, gpu: int | None
    ) -> None:
        super().__init__(address.name)
        self.live = address.live
        self._address, self._timeout, self._gpu = address, timeout, gpu
        self._reconnect, self._patient = reconnect, patient
        self._reader: Reader | None = None
        self._has_opened = False
        self._live_clock = LiveClock()
        self._handed_over: Counter[type] = Counter()  # a file's frames and audio packets
        self._pause = FIRST_PAUSE

    def open(self) -> None:
        if self._reader:
            return
        # On another thread, because a Ctrl-C that lands in FFmpeg's interrupt callback is lost.
        with ThreadPoolExecutor(1, "fastseg-open") as pool:
            try:
                pool.submit(self._connect).result()
            except KeyboardInterrupt:
                self.stop()
                pool.submit(self.close)
                raise

    def pictures(self) -> Iterator[Picture]:
        while not self.stopping.is_set():
            try:
                was_live = self.live and self._has_opened
                reader = self._reader or self._connect()
                if was_live and not reader.live:  # a broadcast that has become its own recording
                    return
                yield from self._newest(reader) if reader.live else self._every(reader)
                if not (self.live and self._reconnect):
                    return
                raise self._address.unreadable("it closed the connection")
            except NeedsSoftware:
                self._gpu = None
            except InputError as error:
                if self.stopping.is_set():
                    return
                if not self._tries_again(error):
                    self.error = str(error)
                    raise
                self._note_outage(error)
            self.close()
            if self.error:
                self.stopping.wait(self._pause)
                self._pause = min(2 * self._pause, LONGEST_PAUSE)

    def close(self) -> None:
        reader, self._reader = self._reader, None
        if reader:
            with self._address.discretion():
                reader.close()

    def _connect(self) -> Reader:
        if self.state == "waiting":
            self.state = "connecting"
        try:
            reader = self._reader = Reader(self._address, self._timeout, self.stopping, self._gpu)
        except NeedsSoftware:
            self._gpu = None
            return self._connect()
        self.audio = reader.audio
        if not self._has_opened:
            self.live, self.rate, self.expected_frames = reader.live, reader.rate, reader.expected_frames
            self.pixel_aspect = reader.pixel_aspect
            if not reader.live:  # live times fall between the ticks of a coarse time base
                self.time_base = reader.time_base
        if self.state == "reconnecting":
            self.reconnections += 1
            log.info("%s is back", self.name)
        self.state, self.error, self._has_opened, self._pause = "running", None, True, FIRST_PAUSE
        return reader

    def _tries_again(self, error: InputError) -> bool:
        """A wrong password is not repeated until the account locks. One that has worked may work again."""
        hopeful = self._has_opened or (self._patient and not isinstance(error, Refused))
        return self.live and self._reconnect and hopeful

    def _note_outage(self, error: InputError) -> None:
        if self.error is None:
            log.warning("%s; trying again", str(error))  # a record would keep its traceback alive
        self.error = str(error)
        self.state = "reconnecting" if self._has_opened else "connecting"

    def _every(self, reader: Reader) -> Iterator[Picture]:
        """A file that is opened again, in software, goes on from where it was."""
        clock, seen = FileClock(reader.format, reader.time_base, reader.rate), Counter[type]()
        for item in reader.items:
            if self.stopping.is_set():
                return
            timestamp = clock.time_of(item) if isinstance(item, av.VideoFrame) else clock.time_of_audio(item)
            seen[type(item)] += 1
            if seen[type(item)] > self._handed_over[type(item)]:
                self._handed_over[type(item)] += 1
                if isinstance(item, av.VideoFrame):
                    yield Picture(item, timestamp)
                elif self.on_audio:
                    self.on_audio(item, timestamp)

    def _newest(self, reader: Reader) -> Iterator[Picture]:
        clock = self._live_clock
        clock.connect(reader.format, reader.time_base)
        in_segments = reader.format.name in PLAYLISTS
        due, last = 0.0, 0.0
        is_stale = _Staleness(reader)
        for item in reader.items:
            if isinstance(item, av.Packet):
                if self.on_audio:
                    self.on_audio(item, clock.time_of_audio(item))
                continue
            timestamp = clock.time_of(item)
            if in_segments:  # or else the newest frame would be the only one seen of each
                now = time.perf_counter()
                due, last = max(due + (timestamp - last) / CATCH_UP, now), timestamp
                if self.stopping.wait(due - now):
                    return
            yield Picture(item, timestamp, stale=not in_segments and is_stale(timestamp))


class _Staleness:
    """Tells the frames of a live source that are old when they are decoded.

    Some piled up during probing, or since `open`. That ends with the first frame that is waited for, or
    with as many as can have piled up. Others were held by FFmpeg through a stall.
    """

    def __init__(self, reader: Reader) -> None:
        self._reader, self._began = reader, time.perf_counter()
        self._piled_up = int((self._began - reader.caught_up_at) * 2 * reader.rate)
        self._held, self._delay = 0, math.inf

    def __call__(self, timestamp: float) -> bool:
        delay = time.perf_counter() - timestamp
        if abs(delay - self._delay) > STALL_SECONDS:
            self._held = MOST_HELD_FRAMES if delay > self._delay else 0
        self._delay, self._piled_up, self._held = delay, self._piled_up - 1, self._held - 1
        return self._held >= 0 or (self._piled_up >= 0 and self._reader.caught_up_at <= self._began)
