"""A mask for each frame of a video."""

import os
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastseg.painting import Colour, overlay
from fastseg.video.picture import Display
from fastseg.video.source import Source
from fastseg.video.sources import source_of


@dataclass(frozen=True, eq=False)
class Result:
    mask: np.ndarray = field(repr=False)
    frame: np.ndarray = field(repr=False)  # RGB, upright
    index: int
    timestamp: float  # seconds from the first frame
    source: str
    latency: float  # seconds from the decoded frame to its mask
    palette: Sequence[Colour] = field(repr=False)
    dropped: int = 0  # a file loses no frame

    def overlay(self, opacity: float = 0.5) -> np.ndarray:
        """The frame with the mask's colours over it."""
        return overlay(self.frame, self.mask, self.palette, opacity)


class Stream:
    """An iterator of results. It closes its file at the end, after an error, or with its `with` block."""

    def __init__(
        self,
        source: str | os.PathLike[str],
        segment: Callable[[np.ndarray], np.ndarray],
        palette: Sequence[Colour],
    ) -> None:
        self._reader = source_of(source)
        self._reader.open()
        self._results = _results(self._reader, segment, palette)

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> Result:
        return next(self._results)

    def close(self) -> None:
        self._results.close()
        self._reader.close()

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()


def _results(
    reader: Source, segment: Callable[[np.ndarray], np.ndarray], palette: Sequence[Colour]
) -> Generator[Result, None, None]:
    display = Display()
    try:
        for index, picture in enumerate(reader.pictures()):
            rgb, timestamp, decoded_at = display.rgb(picture.content), picture.timestamp, picture.decoded_at
            mask = segment(rgb)
            yield Result(mask, rgb, index, timestamp, reader.name, time.perf_counter() - decoded_at, palette)
    finally:
        reader.close()
