"""Whatever `stream` is given, as sources. Frames from the caller's own code are a source too."""

import os
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import av
from PIL import Image

from fastseg.errors import InputError
from fastseg.video.source import Picture, Source
from fastseg.video.sources import source_of


class IterableSource(Source):
    def __init__(self, frames: Iterable[Any], name: str) -> None:
        super().__init__(name)
        self._frames = frames

    def pictures(self) -> Iterator[Picture]:
        """A frame's time is when the iterable gave it."""
        self.state, start = "running", None
        for frame in self._frames:
            now = time.perf_counter()
            start = start or now
            yield Picture(
                frame, now - start, os.fspath(frame) if isinstance(frame, os.PathLike | str) else None
            )

    def close(self) -> None:
        self._frames = ()  # so that a generator ends, and frees what it holds


def sources_of(given: Any, *, timeout: float, reconnect: bool, gpu: int | None) -> list[Source]:
    """A single source is opened here, so that a bad one raises at once."""
    several = isinstance(given, list | tuple) and not any(map(_is_frame, given))

    def source(item: Any, name: str) -> Source:
        if isinstance(item, Source):
            return item
        if isinstance(item, str | os.PathLike) or (
            hasattr(type(item), "__index__") and not hasattr(item, "__len__")
        ):
            return source_of(item, timeout=timeout, reconnect=reconnect, patient=several, gpu=gpu)
        if _is_frame(item):
            return IterableSource([item], name)
        if isinstance(item, Iterable) and not isinstance(item, bytes | bytearray | Mapping):
            return IterableSource(item, name)
        raise InputError(
            "a source must be a path, a URL, a camera's number or an iterable of frames, "
            f"not {type(item).__name__}"
        )

    if several:
        return [source(item, f"frames {i}") for i, item in enumerate(given)]
    single = source(given, "frames")
    single.open()
    return [single]


def _is_frame(item: Any) -> bool:
    """An array of four dimensions is an iterable of frames."""
    return isinstance(item, Image.Image | av.VideoFrame) or 0 < len(getattr(item, "shape", ())) <= 3
