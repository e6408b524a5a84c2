"""Reads a video file, and notices when it is not whole."""

from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import av

from fastseg.errors import InputError
from fastseg.video.picture import orientation
from fastseg.video.source import DEFAULT_RATE, Picture, Source

COVER_ART = av.stream.Disposition.attached_pic
# FFmpeg makes these up, and with B-frames they come out of order.
WITHOUT_PRESENTATION_TIMES = ("avi", "asf")
# How much sooner than its header says a whole file may end, beyond the longest pause between its frames.
SLACK_SECONDS = 0.1


class _Clock:
    """Seconds from the first frame, which never go back."""

    def __init__(self, container: av.ContainerFormat, time_base: Fraction, rate: Fraction) -> None:
        self._by_decoding_time = container.name in WITHOUT_PRESENTATION_TIMES
        # In MPEG streams, the clock starts again where recordings were joined.
        self._may_restart = bool(container.flags & av.format.Flags.ts_discont.value)  # type: ignore[operator]
        self._tick, self._interval = time_base, 1 / float(rate)
        self._origin: float | None = None
        self.last: float | None = None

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


class VideoFile(Source):
    _opened = False

    def open(self) -> None:
        if self._opened:
            return
        try:
            # Absolute, so that FFmpeg takes no "name:" for a protocol.
            self._container = av.open(str(Path(self.name).absolute()), metadata_errors="replace")
        except av.InvalidDataError as error:
            raise self._unreadable("it is not a video, or it is damaged or cut short") from error
        except av.FFmpegError as error:
            raise self._unreadable(error.strerror) from error
        stream = self._container.streams.best("video")
        if (
            not isinstance(stream, av.VideoStream)
            or stream.codec_context is None
            or stream.disposition & COVER_ART
        ):
            self._container.close()
            raise self._unreadable("it has no video stream that can be decoded")
        self._stream, self._opened = stream, True
        stream.thread_type = "AUTO"
        self.rate = stream.guessed_rate or DEFAULT_RATE
        self.time_base = stream.time_base or 1 / self.rate
        self.pixel_aspect = stream.sample_aspect_ratio or Fraction(1)
        self.expected_frames = (
            stream.frames or round((self._container.duration or 0) / av.time_base * self.rate) or None
        )

    def pictures(self) -> Iterator[Picture]:
        self.open()
        self.state = "running"
        clock = _Clock(self._container.format, self.time_base, self.rate)
        try:
            for frame in self._frames():
                if self.stopping.is_set():
                    return
                if clock.last is None and orientation(frame)[0]:
                    self.pixel_aspect = 1 / self.pixel_aspect
                yield Picture(frame, clock.time_of(frame))
        except av.FFmpegError as error:
            raise self._unreadable(
                f"it is damaged after {clock.last or 0:.2f} s ({error.strerror})"
            ) from error
        if clock.last is None:
            raise self._unreadable("it has no frames")

    def close(self) -> None:
        if self._opened:
            self._container.close()

    def _frames(self) -> Iterator[av.VideoFrame]:
        """FFmpeg takes the end of a cut file for the end of the video, so this checks the length too."""
        end, pause, cut = 0.0, 0.0, False
        for packet in self._container.demux():
            if packet.pts is not None and packet.time_base:
                ends_at = float((packet.pts + (packet.duration or 0)) * packet.time_base)
                pause, end = max(pause, ends_at - end if end else 0), max(end, ends_at)
            if packet.stream is self._stream:
                cut = packet.is_corrupt if packet.size else cut
                yield from self._stream.decode(packet)
        promised = (self._container.duration or 0) / av.time_base
        if cut or (end and end + pause + SLACK_SECONDS < promised):
            raise self._unreadable(f"it is cut short, at {end:.2f} s of {promised:.2f} s")

    def _unreadable(self, cause: str | None) -> InputError:
        return InputError(f"cannot read the video {self.name}: {cause}")
