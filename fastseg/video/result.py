"""What a stream gives."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from fastseg.painting import Colour, overlay
from fastseg.video.frame import Frame


@dataclass(frozen=True, eq=False)
class Result:
    mask: Any = field(repr=False)  # a NumPy array, or a tensor with `on_device`
    index: int  # among its source's frames, dropped ones included
    timestamp: float  # seconds from its source's first frame
    wall_time: float  # seconds since the epoch, when the frame was decoded
    latency: float  # seconds from then to its hand-over, less the time that a file's frame waits for its turn
    dropped: int  # how many of its source's earlier frames gave no result
    source: str
    source_index: int
    path: str | None  # of an image file
    palette: Sequence[Colour] = field(repr=False)
    _frame: Frame = field(repr=False)

    @cached_property
    def frame(self) -> np.ndarray:
        """RGB, upright. It is made when it is first asked for."""
        return self._frame.rgb()

    def overlay(self, opacity: float = 0.5) -> np.ndarray:
        """The frame with the mask's colours over it."""
        return overlay(self.frame, self.mask, self.palette, opacity)

    def __getstate__(self) -> dict[str, Any]:
        """A decoder's planes cannot leave the process."""
        return {name: value for name, value in vars(self).items() if name != "frame"} | {
            "_frame": Frame([torch.from_numpy(self.frame)])
        }


class Status(NamedTuple):
    source: str
    state: str  # "waiting", "connecting", "running", "reconnecting", "ended", "stopped" or "failed"
    error: str | None  # why it failed, or why it is not connected
    frames: int  # results so far
    dropped: int
    reconnections: int
