"""A picture in the form that the preprocessing kernel reads. A decoder's planes stay as they are."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import av
import numpy as np
import torch
from av.video.reformatter import ColorRange
from PIL import Image
from torch import Tensor

from fastseg import extension
from fastseg.backends.native import native_yuv
from fastseg.errors import InputError
from fastseg.images import Intake, as_frames
from fastseg.ir import Yuv
from fastseg.video.picture import HDR, Display, orientation

BT601, BT709, BT2020 = (0.299, 0.114), (0.2126, 0.0722), (0.2627, 0.0593)
# By FFmpeg's number for a matrix. It takes one that is not stated, 2, for BT.601.
MATRICES = {1: BT709, 2: BT601, 4: (0.30, 0.11), 5: BT601, 6: BT601, 7: (0.212, 0.087), 9: BT2020}
HALVINGS = {"420": (1, 1), "422": (0, 1), "444": (0, 0), "440": (1, 0), "411": (0, 2), "410": (2, 2)}
PLANAR = re.compile(r"yuvj?(4\d\d)p(?:(\d+)le)?")
INTERLEAVED_BITS = {"nv12": 8, "p010le": 16, "p016le": 16}  # P010 keeps its ten bits at the top
PACKED_STARTS = {"yuyv422": (0, 1, 3), "uyvy422": (1, 0, 2)}  # of Y, U and V in each four bytes
AS_BYTES = (np.arange(2**16) / 257).round().astype(np.uint8)


@dataclass(frozen=True)
class Frame:
    parts: Sequence[Tensor]  # one H x W x C image, or the planes of `yuv`
    yuv: Yuv | None = None
    order: str = "rgb"
    ready: torch.cuda.Event | None = None  # after which parts on a GPU are complete
    in_colour: Callable[[], np.ndarray] | None = None  # the picture, where the model gets it in grey

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.yuv.packed, 1) if self.yuv else tuple(self.parts[0].shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.parts[0].dtype

    def pack_into(self, out: Tensor) -> Tensor:
        rest = out.view(-1)
        for part in self.parts:
            rest[: part.numel()].view(part.shape).copy_(part)
            rest = rest[part.numel() :]
        return out

    def owned(self) -> "Frame":
        """A copy that the producer cannot overwrite, made on a GPU in the order of the current stream."""
        device = self.parts[0].device
        if device.type == "cpu":  # torch would start a pool of threads for each source
            return replace(self, parts=[torch.from_numpy(part.numpy().copy()) for part in self.parts])
        copy = self.pack_into(torch.empty(self.shape, dtype=self.dtype, device=device))
        return replace(self, parts=[copy], ready=torch.cuda.current_stream(device).record_event())

    def rgb(self) -> np.ndarray:
        """H x W x 3 bytes, upright."""
        if self.in_colour:
            return self.in_colour()
        if self.ready:
            self.ready.synchronize()
        if self.yuv:
            samples = self.pack_into(torch.empty(self.shape, dtype=self.dtype, device="cpu"))[None]
            out = torch.empty(1, *self.yuv.upright, 3, dtype=torch.uint8, device="cpu")
            images = extension.image(samples, 1), extension.image(out, 3)
            extension.run(extension.native.RgbJob(*images, native_yuv(self.yuv)), out.device)
            return out[0].numpy()
        pixels = self.parts[0].cpu().numpy()
        pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., :1].repeat(3, 2)
        pixels = AS_BYTES[pixels] if pixels.dtype == np.uint16 else pixels
        return np.ascontiguousarray(pixels[..., ::-1] if self.order == "bgr" else pixels)


class Converter:
    """One for each source, since setting up a conversion costs more than running it."""

    def __init__(self, order: str, intake: Intake, lent: bool = False) -> None:
        """`lent` frames come from the caller's own code, which may write over them."""
        self._order, self._intake, self._lent, self._display = order, intake, lent, Display()
        self._grey = intake.channels == 1

    def is_borrowed(self, content: Any) -> bool:
        """Whether its memory must go back to its producer at once."""
        return self._lent or (isinstance(content, av.VideoFrame) and content.format.name == "cuda")

    def __call__(self, content: Any) -> Frame:
        if not isinstance(content, av.VideoFrame):
            return self._image(content)
        frame = _planes(content) or Frame([torch.from_numpy(self._display.rgb(content))])
        frame = frame.owned() if self._lent and not frame.ready else frame
        if not self._grey:
            return frame
        return replace(self._image(Image.fromarray(frame.rgb())), in_colour=frame.rgb)

    def _image(self, image: Any) -> Frame:
        frames = as_frames(image, self._intake)
        if frames.batched:
            raise InputError("each frame of a stream must be one image of H x W x C, not a batch")
        if not frames.decoded:
            return Frame(frames.pixels.unbind(), order=self._order).owned()
        colour = self._intake._replace(channels=3)
        in_colour = (lambda: Frame(as_frames(image, colour).pixels.unbind()).rgb()) if self._grey else None
        return Frame(frames.pixels.unbind(), in_colour=in_colour)


def _planes(frame: av.VideoFrame) -> Frame | None:
    """None if the kernel cannot read them."""
    on_gpu = frame.format.name == "cuda"
    name = (frame.sw_format or frame.format).name
    if not on_gpu and (
        frame.color_trc in HDR
        or frame.colorspace not in MATRICES
        or any(p.line_size < 0 for p in frame.planes)
    ):
        return None
    if name in PACKED_STARTS:
        rows = torch.frombuffer(bytearray(frame.planes[0]), dtype=torch.uint8).view(frame.height, -1)
        (y, u, v), pairs = PACKED_STARTS[name], (frame.width + 1) // 2
        parts = [rows[:, y::2][:, : frame.width], rows[:, u::4][:, :pairs], rows[:, v::4][:, :pairs]]
        halvings, bits = HALVINGS["422"], 8
    elif (planar := PLANAR.fullmatch(name)) or (
        name in INTERLEAVED_BITS and min(frame.height, frame.width) > 1
    ):
        parts = [torch.from_dlpack(plane.__dlpack__()) for plane in frame.planes]
        halvings, bits = (
            (HALVINGS[planar[1]], int(planar[2] or 8)) if planar else ((1, 1), INTERLEAVED_BITS[name])
        )
    else:
        return None
    transposed, across, down = orientation(frame)
    yuv = Yuv(
        (frame.height, frame.width),
        (parts[1].shape[0], parts[1].shape[1]),
        halvings,
        len(parts) == 2,
        bits,
        MATRICES.get(frame.colorspace, BT601),
        frame.color_range == ColorRange.JPEG or name.startswith("yuvj"),
        (transposed, down < 0, across < 0),
    )
    if not on_gpu:
        return Frame(parts, yuv)
    # FFmpeg fills and reuses its surfaces on the default stream.
    with torch.cuda.stream(torch.cuda.default_stream(parts[0].device)):
        return Frame(parts, yuv).owned()
