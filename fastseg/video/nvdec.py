"""Decoding on an NVIDIA GPU, where the frames stay."""

import contextlib
from collections.abc import Iterator

import av
import torch
from av.codec.hwaccel import HWAccel

from fastseg.video.picture import HDR

FORMATS = ("nv12", "p010le", "p016le")


class NeedsSoftware(Exception):
    """The stream must be opened again without the GPU."""


@contextlib.contextmanager
def accelerator(gpu: int | None) -> Iterator[HWAccel | None]:
    """What `av.open` takes, inside this block, as `hwaccel`. It is None if NVDEC is out of reach."""
    with contextlib.ExitStack() as stack:
        found = None
        if gpu is not None and torch.cuda.is_available():
            # FFmpeg cannot set up the primary context once torch has, so it takes the thread's current one.
            options = {"primary_ctx": "0", "current_ctx": "1"}
            # For a profile or a size that NVDEC lacks, or with no session left, FFmpeg goes on in software.
            wanted = HWAccel("cuda", str(gpu), True, options, is_hw_owned=True)  # type: ignore[arg-type]
            with contextlib.suppress(av.FFmpegError, RuntimeError):
                stack.enter_context(torch.cuda.device(gpu))
                torch.cuda.mem_get_info(gpu)  # a thread has no current context until a call needs one
                av.CodecContext.create("h264", "r", wanted)  # fails here, and not after connecting
                found = wanted
        yield found


def on_gpu(frame: av.VideoFrame) -> bool:
    return frame.format.name == "cuda"


def usable(frame: av.VideoFrame) -> bool:
    """Tone mapping is on the host, and PyAV's chroma plane lacks the last row or column of an odd size."""
    return (
        frame.sw_format is not None
        and frame.sw_format.name in FORMATS
        and frame.color_trc not in HDR
        and frame.width % 2 == frame.height % 2 == 0
    )
