"""Frames to masks, one at a time and tile by tile."""

import threading
from collections.abc import Callable, Sequence

import torch

from fastseg.framing import FrameRequest
from fastseg.runner import Runner
from fastseg.tiling import Tiler
from fastseg.video.frame import Frame
from fastseg.video.segmenter import Segmenter


class TiledSegmenter(Segmenter):
    def __init__(
        self,
        tiler: Callable[[FrameRequest], Tiler],
        device: torch.device,
        threshold: float | None,
        on_device: bool,
    ) -> None:
        super().__init__(lambda kind: tiler(kind).runner, device, threshold, on_device)
        self._tiler, self._stopping = tiler, threading.Event()

    @property
    def batches_at_once(self) -> int:
        return 0

    def kind(self, frame: Frame) -> FrameRequest:
        """A decoder's planes become RGB first, since a tile could part a pixel from its colour."""
        kind = super().kind(frame)
        return (
            kind._replace(shape=(1, *frame.yuv.upright, 3), dtype=torch.uint8, yuv=None)
            if frame.yuv
            else kind
        )

    def build(self, kind: FrameRequest, most_frames: int) -> dict[int, Runner]:
        return super().build(kind, 1)

    def start(self, runner: Runner, frames: Sequence[Frame]) -> Callable[[], list]:
        (frame,) = frames
        if frame.ready:
            frame.ready.synchronize()
        pixels = torch.from_numpy(frame.rgb()) if frame.yuv else frame.parts[0]
        masks = self._tiler(self.kind(frame))(pixels[None], self._stopping)
        return lambda: self._each(masks.to(self._device if self._on_device else "cpu"), shared=False)

    def stop(self) -> None:
        self._stopping.set()
