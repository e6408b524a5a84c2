"""Writes an H.264 video that appears whole or not at all."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, VideoReformatter

from fastseg.errors import OutputError
from fastseg.video.source import Source

CONTAINERS = {".mp4": "mp4", ".m4v": "mp4", ".mov": "mov", ".mkv": "matroska"}
# With B-frames, an MP4 whose last frames are far apart would state too short a length.
ENCODER_OPTIONS = {"preset": "veryfast", "crf": "20", "bf": "0"}


class VideoWriter:
    """Writes to a hidden file beside `path`, and renames that when the `with` block ends without an error."""

    def __init__(self, path: str | os.PathLike[str], source: Source) -> None:
        self._name, self._path, self._source = os.fspath(path), Path(os.path.realpath(path)), source
        container = CONTAINERS.get(Path(path).suffix.lower())
        with self._reporting():
            if self._path.exists() and self._path.samefile(source.name):
                raise self._unwritable("it is the input")
            if self._path.exists() and not self._path.is_file():
                raise self._unwritable("it is not a file")
            if self._path.exists() and not os.access(self._path, os.W_OK):
                raise self._unwritable("it is read-only")
            if container is None:
                raise self._unwritable(f"its name must end in {', '.join(CONTAINERS)}")
            self._partial = self._path.with_name(f".fastseg-{secrets.token_hex(4)}.partial")
            self._partial.touch(exist_ok=False)  # FFmpeg would find out only at the first frame
            self._container = av.open(str(self._partial), "w", container)
        self._stream: av.VideoStream | None = None
        self._reformatter = VideoReformatter()
        self._last_pts = -1

    def write(self, rgb: np.ndarray, timestamp: float) -> None:
        """A frame of another size than the first is scaled to that."""
        with self._reporting():
            stream = self._stream = self._stream or self._add_stream(*rgb.shape[:2])
            frame = self._reformatter.reformat(
                av.VideoFrame.from_numpy_buffer(rgb, "rgb24"),
                stream.width,
                stream.height,
                stream.pix_fmt,
                dst_colorspace=Colorspace.ITU709,
                dst_color_range=ColorRange.MPEG,
            )
            frame.time_base = self._source.time_base
            frame.pts = self._last_pts = max(
                round(Fraction(timestamp) / self._source.time_base), self._last_pts + 1
            )
            self._container.mux(stream.encode(frame))

    def __enter__(self) -> "VideoWriter":
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        try:
            if kind is None and self._stream:
                with self._reporting():
                    self._container.mux(self._stream.encode(None))
                    self._container.close()
                    self._partial.replace(self._path)
        finally:
            with contextlib.suppress(av.FFmpegError):
                self._container.close()
            self._partial.unlink(missing_ok=True)

    def _add_stream(self, height: int, width: int) -> av.VideoStream:
        stream = self._container.add_stream("libx264", self._source.rate, ENCODER_OPTIONS)
        assert isinstance(stream, av.VideoStream)
        codec = stream.codec_context
        codec.height, codec.width = height, width
        codec.pix_fmt = "yuv444p" if height % 2 or width % 2 else "yuv420p"  # 4:2:0 needs even sides
        codec.time_base, codec.sample_aspect_ratio = self._source.time_base, self._source.pixel_aspect
        codec.colorspace, codec.color_range = Colorspace.ITU709, ColorRange.MPEG
        codec.color_primaries, codec.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
        codec.thread_type = "FRAME"
        return stream

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (OSError, av.FFmpegError) as error:
            raise self._unwritable(error.strerror) from error

    def _unwritable(self, cause: str | None) -> OutputError:
        return OutputError(f"cannot write {self._name}: {cause}")
