"""Timestamps in seconds from a source's first picture, which never go back."""

import time
from fractions import Fraction

import av

# FFmpeg makes these up, and with B-frames they come out of order.
WITHOUT_PRESENTATION_TIMES = ("avi", "asf")
# A live stream that leaps further than this beyond the time that has passed has set its clock.
LEAP_SECONDS = 2.0


def _has(container: av.ContainerFormat, flag: av.format.Flags) -> bool:
    return bool(container.flags & flag.value)  # type: ignore[operator]


class Clock:
    last: float | None = None
    _origin: float | None = None  # the time that the container states for second 0
    _last_audio = float("-inf")

    def time_of(self, frame: av.VideoFrame) -> float:
        raise NotImplementedError

    def time_of_audio(self, packet: av.Packet) -> float:
        """Follows on from the last packet where the stream's clock has gone back, or says nothing."""
        tick = packet.time_base or 0
        now = self.last or 0.0
        if packet.pts is not None and self._origin is not None:
            now = float(packet.pts * tick) - self._origin
        if now <= self._last_audio:
            now = self._last_audio + float((packet.duration or 0) * tick)
        self._last_audio = now
        return now


class FileClock(Clock):
    def __init__(self, container: av.ContainerFormat, time_base: Fraction, rate: Fraction) -> None:
        self._by_decoding_time = container.name in WITHOUT_PRESENTATION_TIMES
        # In MPEG streams, the clock starts again where recordings were joined.
        self._may_restart = _has(container, av.format.Flags.ts_discont)
        self._tick, self._interval = time_base, 1 / float(rate)

    def time_of(self, frame: av.VideoFrame) -> float:
        ticks = frame.dts if self._by_decoding_time else frame.pts
        now = 0.0 if self.last is None else self.last + self._interval  # all there is for a raw stream
        if ticks is not None:
            stated, last = float(ticks * self._tick), self.last or 0.0
            if self._origin is None or (self._may_restart and stated - self._origin <= last):
                self._origin = stated - now
            now = max(stated - self._origin, last)
        self.last = now
        return now


class LiveClock(Clock):
    """The camera's own times while they make sense, and else the time that has really passed."""

    _arrived = 0.0

    def connect(self, container: av.ContainerFormat, time_base: Fraction) -> None:
        self._origin, self._tick = None, time_base
        # For multipart JPEG, FFmpeg counts frames at an assumed rate.
        self._stamped = not _has(container, av.format.Flags.no_timestamps)

    def time_of(self, frame: av.VideoFrame) -> float:
        before, self._arrived = self._arrived, time.perf_counter()
        now = 0.0 if self.last is None else self.last + self._arrived - before
        if self._stamped and frame.pts is not None:
            stated = float(frame.pts * self._tick)
            if self._origin is None or not (self.last or 0) < stated - self._origin < now + LEAP_SECONDS:
                self._origin = stated - now
            now = stated - self._origin
        self.last = now
        return now
