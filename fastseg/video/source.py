"""What every source of frames is."""

import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, Literal

import av

DEFAULT_RATE = Fraction(25)


@dataclass(frozen=True)
class Picture:
    content: Any  # an av.VideoFrame, or anything that `segment` takes as one image
    timestamp: float  # seconds from the source's first frame; it never goes back
    path: str | None = None  # of an image file
    stale: bool = False  # whether it piled up before a live source was first read
    decoded_at: float = field(default_factory=time.perf_counter)
    wall_time: float = field(default_factory=time.time)


class Source:
    """One thread calls `open`, `pictures` and `close`. Any thread may call `stop` and read the attributes."""

    name: str  # without a password
    live = False  # whether frames come at their own pace; `open` may find that a URL is a file
    state: Literal["waiting", "connecting", "running", "reconnecting", "ended", "stopped", "failed"] = (
        "waiting"
    )
    error: str | None = None  # why it failed, or why it is not connected
    reconnections = 0

    # Known once it is open.
    rate = DEFAULT_RATE
    time_base = Fraction(1, 90000)
    pixel_aspect = Fraction(1)  # of the upright picture
    expected_frames: int | None = None
    audio: av.AudioStream | None = None
    # Called on the reading thread with each packet of `audio`, and its time on the pictures' clock.
    on_audio: Callable[[av.Packet, float], None] | None = None

    def __init__(self, name: str) -> None:
        self.name = name
        self.stopping = threading.Event()

    def open(self) -> None:
        """Raises InputError if the source cannot be read. Does nothing if it is open."""

    def pictures(self) -> Iterator[Picture]:
        """Opens if need be. Ends with the source or soon after `stop`, and raises InputError on a failure."""
        raise NotImplementedError

    def stop(self) -> None:
        self.stopping.set()

    def close(self) -> None:
        """Frees the file, camera or connection."""
