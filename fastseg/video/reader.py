"""Reads a video file, and notices when it is not whole."""

import os
import time
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

from fastseg.errors import InputError
from fastseg.video.picture import Display, orientation

COVER_ART = av.stream.Disposition.attached_pic
DEFAULT_RATE = Fraction(25)
# How much sooner than its header says a whole file may end, beyond the longest pause between its frames.
SLACK_SECONDS = 0.1


class Picture(NamedTuple):
    rgb: np.ndarray
    timestamp: float  # seconds from the first frame
    decoded_at: float  # by time.perf_counter


class VideoReader:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"the source must be the path of a video file, not {type(path).__name__}")
        if "://" in str(path):  # not quoted, because it may hold a password
            raise InputError("the source must be the path of a video file, not a URL")
        self.path = os.fspath(path)
        try:
            # Absolute, so that FFmpeg takes no "name:" for a protocol.
            self._container = av.open(str(Path(path).absolute()), metadata_errors="replace")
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
            self.close()
            raise self._unreadable("it has no video stream that can be decoded")
        self._stream = stream
        stream.thread_type = "AUTO"
        self.rate: Fraction = stream.guessed_rate or DEFAULT_RATE
        self.time_base: Fraction = stream.time_base or 1 / self.rate
        self.pixel_aspect: Fraction = stream.sample_aspect_ratio or Fraction(1)
        self.expected_frames = (
            stream.frames or round((self._container.duration or 0) / av.time_base * self.rate) or None
        )

    def __iter__(self) -> Iterator[Picture]:
        display, origin, last = Display(), 0.0, None
        try:
            for frame in self._frames():
                decoded_at = time.perf_counter()
                if last is None and orientation(frame)[0]:
                    self.pixel_aspect = 1 / self.pixel_aspect
                # A raw stream has no clock, and that of joined recordings starts again.
                timestamp = 0.0 if last is None else last + 1 / float(self.rate)
                if frame.pts is not None:
                    if last is None or frame.time - origin <= last:
                        origin = frame.time - timestamp
                    timestamp = frame.time - origin
                yield Picture(display.rgb(frame), last := timestamp, decoded_at)
        except av.FFmpegError as error:
            raise self._unreadable(f"it is damaged after {last or 0:.2f} s ({error.strerror})") from error
        if last is None:
            raise self._unreadable("it has no frames")

    def close(self) -> None:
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
        return InputError(f"cannot read the video {self.path}: {cause}")
