"""Writes an H.264 video with its source's timestamps and sound."""

import contextlib
import math
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import torch
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, VideoReformatter

from fastseg import files
from fastseg.video.soundtrack import Soundtrack
from fastseg.video.source import Source

CONTAINERS = {".mp4": "mp4", ".m4v": "mp4", ".mov": "mov", ".mkv": "matroska"}
# With B-frames, an MP4 whose last frames are far apart would state too short a length.
ENCODER_OPTIONS = {"preset": "veryfast", "crf": "20", "bf": "0"}
# x264's AVX-512 lookahead gives the same frames different bytes from one run to the next.
REPEATABLE = {"x264-params": "asm=avx2"} if torch.backends.cpu.get_cpu_capability() == "AVX512" else {}
# The pictures keep their times, though AAC and Opus begin a packet before the first one.
MUXER_OPTIONS = {"avoid_negative_ts": "disabled"}
LEAD_IN_SECONDS = 0.05

# A recording reaches the disk in pieces of half a second, which play without an index.
LIVE_ENCODER_OPTIONS = ENCODER_OPTIONS | {"tune": "zerolatency", "g": "60"}
LIVE_MUXER_OPTIONS = {
    "flush_packets": "1",
    "max_interleave_delta": "500000",
    "cluster_time_limit": "500",
    "frag_duration": "500000",
    # The header needs a packet of each track, and a trailer's index would grow in memory.
    "movflags": "empty_moov+delay_moov+default_base_moof+skip_trailer",
}
# MP4 counts a pause in 31 bits, which at a webcam's microseconds would be half an hour.
LIVE_TIME_BASE = Fraction(1, 1000)

# No track can be added after the header, which therefore waits this many seconds for announced sound.
SOUND_WAIT, LIVE_SOUND_WAIT = 120.0, 1.0


class VideoWriter:
    """A live source's video grows under its own name. A file's appears at `finish`, or not at all.

    Make it before the source is read, to catch the first sound. It holds no file until the first frame.
    """

    def __init__(self, path: Path, source: Source) -> None:
        self._path, self._source, self._format = path, source, CONTAINERS[path.suffix.lower()]
        self._sound = Soundtrack(source, self._format)
        self._encoder: _Encoder | None = None
        self._draft: files.Draft | None = None
        self._held: list[av.Packet] | None = []  # until the header is written
        self._start = self._last = 0.0

    def write(self, rgb: np.ndarray, timestamp: float) -> None:
        """A frame of another size than the first is scaled to that."""
        with files.reporting(self._path, av.FFmpegError):
            if self._encoder is None:
                self._encoder = _Encoder(self._open(), self._source, *rgb.shape[:2])
                self._start = timestamp - (0 if self._source.live else LEAD_IN_SECONDS)
            self._last = timestamp
            packets = self._encoder.packets(rgb, timestamp)
            if self._held is not None and self._sound_is_awaited():
                self._held += packets
            else:
                self._mux(packets, sound_until=self._end)

    def finish(self, cut: bool = False) -> None:
        """Completes the file. Its sound ends with the last frame if the source was `cut` short."""
        if self._encoder is None:
            return
        with files.reporting(self._path, av.FFmpegError):
            self._mux(self._encoder.last_packets(), sound_until=self._end if cut else math.inf)
            self._encoder.container.mux(self._sound.last_packets())
            self._encoder.container.close()
        if self._draft:
            self._draft.publish()

    def close(self) -> None:
        """Frees everything. Without `finish`, a recording keeps what it has and a file's video is gone."""
        if self._encoder:
            with contextlib.suppress(av.FFmpegError):
                self._encoder.container.close()
        if self._draft:
            self._draft.close()
        self._sound.close()
        self._encoder = self._draft = self._held = None

    @property
    def _end(self) -> float:
        return self._last + 1 / float(self._source.rate)

    def _sound_is_awaited(self) -> bool:
        in_time = self._last - self._start < (LIVE_SOUND_WAIT if self._source.live else SOUND_WAIT)
        return in_time and self._source.audio is not None and not self._sound.heard_since(self._start)

    def _open(self) -> av.container.OutputContainer:
        files.make_folder_for(self._path)
        self._draft = None if self._source.live else files.Draft(self._path)
        path, options = (self._draft.path, MUXER_OPTIONS) if self._draft else (self._path, LIVE_MUXER_OPTIONS)
        # Absolute, so that FFmpeg takes no "name:" for a protocol.
        return av.open(str(path.absolute()), "w", self._format, container_options=options)

    def _mux(self, packets: list[av.Packet], sound_until: float) -> None:
        assert self._encoder
        container = self._encoder.container
        if self._held is not None:
            self._sound.add_to(container, self._start)
            packets, self._held = self._held + packets, None
        for packet in self._sound.packets(sound_until):
            container.mux(packet)
        container.mux(packets)


class _Encoder:
    def __init__(
        self, container: av.container.OutputContainer, source: Source, height: int, width: int
    ) -> None:
        self.container = container
        self._time_base = LIVE_TIME_BASE if source.live else source.time_base
        self._stream = container.add_stream(
            "libx264", source.rate, LIVE_ENCODER_OPTIONS if source.live else ENCODER_OPTIONS | REPEATABLE
        )
        assert isinstance(self._stream, av.VideoStream)
        codec = self._stream.codec_context
        codec.height, codec.width = height, width
        codec.pix_fmt = "yuv444p" if height % 2 or width % 2 else "yuv420p"  # 4:2:0 needs even sides
        codec.time_base, codec.sample_aspect_ratio = self._time_base, source.pixel_aspect
        codec.colorspace, codec.color_range = Colorspace.ITU709, ColorRange.MPEG
        codec.color_primaries, codec.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
        codec.thread_type = "SLICE" if source.live else "FRAME"  # each frame thread holds back a frame
        self._reformatter = VideoReformatter()
        self._last_pts = -1

    def packets(self, rgb: np.ndarray, timestamp: float) -> list[av.Packet]:
        frame = self._reformatter.reformat(
            av.VideoFrame.from_numpy_buffer(rgb, "rgb24"),
            self._stream.width,
            self._stream.height,
            self._stream.pix_fmt,
            dst_colorspace=Colorspace.ITU709,
            dst_color_range=ColorRange.MPEG,
        )
        frame.time_base = self._time_base
        frame.pts = self._last_pts = max(round(Fraction(timestamp) / self._time_base), self._last_pts + 1)
        return self._stream.encode(frame)

    def last_packets(self) -> list[av.Packet]:
        return self._stream.encode(None)
