"""Batches of frames to masks. On a GPU, upload, network and download each have a CUDA stream."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fastseg.errors import InputError
from fastseg.framing import FrameRequest
from fastseg.runner import Runner
from fastseg.video.frame import Frame

LARGEST_BATCH = 8
BATCH_BYTES = 2**30  # of activations; a network that large gains nothing from a batch


class Segmenter:
    def __init__(
        self,
        runner: Callable[[FrameRequest], Runner],
        device: torch.device,
        threshold: float | None,
        on_device: bool,
    ) -> None:
        self._runner, self._device, self._threshold, self._on_device = runner, device, threshold, on_device
        self._batch = torch.empty(0)
        self._streams = [torch.cuda.Stream(device) for _ in range(3)] if device.type == "cuda" else []

    @property
    def batches_at_once(self) -> int:
        """One for each CUDA stream. On a CPU, a second batch would only hold up the first one's results."""
        return len(self._streams)

    def kind(self, frame: Frame) -> FrameRequest:
        """Equal for frames that can share a batch."""
        return FrameRequest((1, *frame.shape), frame.dtype, frame.order, "mask", self._threshold, frame.yuv)

    def build(self, kind: FrameRequest, most_frames: int) -> dict[int, Runner]:
        """For batches of 1, 2, 4 and so on."""
        runners, size = {1: self._runner(kind)}, 2
        one_frame = runners[1].engine.memory_bytes
        while size <= min(most_frames, LARGEST_BATCH, BATCH_BYTES // one_frame):
            try:
                runner = self._runner(kind._replace(shape=(size, *kind.shape[1:])))
                runner.build()
            except InputError:  # the model takes no such batch, or there is no room for it
                break
            runners[size], size = runner, 2 * size
        return runners

    def start(self, runner: Runner, frames: Sequence[Frame]) -> Callable[[], list]:
        """Returns what waits for the masks."""
        kind, shape = self.kind(frames[0]), (len(frames), *frames[0].shape)

        def take(y: Tensor) -> Tensor:
            return kind.result(y, runner.static.ranks[0]).clone(memory_format=torch.contiguous_format)

        if self._streams:
            return self._start_on_gpu(runner, frames, shape, take)
        # Kept, because the first write to fresh memory costs more than the copy.
        if (self._batch.shape, self._batch.dtype) != (shape, kind.dtype):
            with torch.inference_mode(False):
                self._batch = torch.empty(shape, dtype=kind.dtype, device=self._device)
        for frame, place in zip(frames, self._batch, strict=True):
            frame.pack_into(place)
        (masks,) = runner(self._batch, take)
        return lambda: self._each(masks, shared=len(frames) > 1)

    def stop(self) -> None:
        """Cuts short any work that takes long. Its masks must not be used."""

    def _start_on_gpu(
        self,
        runner: Runner,
        frames: Sequence[Frame],
        shape: tuple[int, ...],
        take: Callable[[Tensor], Tensor],
    ) -> Callable[[], list]:
        """torch keeps pinned memory for reuse, and knows when its copies have ended."""
        upload, network, download = self._streams
        with torch.cuda.stream(upload):
            batch = torch.empty(shape, dtype=frames[0].dtype, device=self._device)
            for frame, place in zip(frames, batch, strict=True):
                if frame.ready:
                    upload.wait_event(frame.ready)
                    frame.pack_into(place)
                    frame.parts[0].record_stream(upload)
                else:
                    pinned = torch.empty(frame.shape, dtype=frame.dtype, device="cpu", pin_memory=True)
                    place.copy_(frame.pack_into(pinned), non_blocking=True)
        network.wait_stream(upload)
        batch.record_stream(network)
        with torch.cuda.stream(network):
            (masks,), ticket = runner.engine.submit(batch, take)
        download.wait_stream(network)
        if not self._on_device:
            masks.record_stream(download)
            with torch.cuda.stream(download):
                masks = masks.to("cpu", non_blocking=True)
        done = download.record_event()

        def finish() -> list:
            done.synchronize()
            if not runner.engine.overflowed(ticket):
                return self._each(masks, shared=True)
            batch.record_stream(torch.cuda.current_stream(self._device))
            (again,) = runner.rerun(batch, take)
            return self._each(again if self._on_device else again.cpu(), shared=True)

        return finish

    def _each(self, masks: Tensor, shared: bool) -> list:
        """Copies, so that a result holds neither pinned memory nor its neighbours' masks."""
        own = [mask.clone() if shared else mask for mask in masks]
        if masks.is_cuda:
            masks.record_stream(torch.cuda.current_stream(self._device))
        return own if self._on_device else [mask.numpy() for mask in own]
