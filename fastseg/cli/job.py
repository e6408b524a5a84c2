"""One input of a run, from its first result to its finished video."""

import contextlib
import math
from pathlib import Path

from fastseg.cli.inputs import Input
from fastseg.outputs.background import Background
from fastseg.video.result import Result
from fastseg.video.source import Source
from fastseg.video.stream import Stream
from fastseg.video.writer import VideoWriter

OVER = ("ended", "failed")


class Job:
    def __init__(self, item: Input, source: Source, video: Path | None) -> None:
        self.input, self.source = item, source
        self.frames = 0
        self.start = 0.0  # the timestamp of its first result
        self.due_at = math.inf  # when a camera should have given all that was asked for, by time.monotonic
        self.limited = False  # whether it has had all the frames that were asked for
        self.wrote_video = False
        self._writer = VideoWriter(video, source) if video else None
        self._encoding: Background | None = None

    @property
    def broken(self) -> bool:
        """Whether it is a file that cannot be read whole."""
        return self.source.state == "failed" and not self.source.live and not self.limited

    def is_over(self, stream: Stream, place: int) -> bool:
        """Whether no more results will count."""
        if self.limited:
            return True
        if self.source.state not in OVER:
            return False
        status = stream.status_of(place)
        return status.state in OVER and self.frames >= status.frames

    def write(self, result: Result) -> None:
        if writer := self._writer:
            self._encoding = self._encoding or Background()
            self._encoding.submit(lambda: writer.write(result.overlay(), result.timestamp))

    def finish(self) -> None:
        """Completes the video with the frames so far, unless the input is broken."""
        with contextlib.closing(self):
            if self._writer and self._encoding and not self.broken:
                self._encoding.wait()
                self._writer.finish(cut=self.source.state != "ended" or self.source.stopping.is_set())
                self.wrote_video = True

    def close(self) -> None:
        if self._encoding:
            self._encoding.close()
        if self._writer:
            self._writer.close()
        self._writer = self._encoding = None
        self.source.audio = None  # its decoder would stay for as long as the run
