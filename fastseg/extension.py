"""The compiled C++ and CUDA module, and tensors as it takes them."""

from typing import TypeAlias

import torch
from torch import Tensor

try:
    import fastseg._native as native
except ModuleNotFoundError as error:
    raise ImportError(
        f"{__file__} has no built extension beside it. In a checkout, install with `pip install -e .`; "
        "after a plain `pip install .`, start Python in another folder."
    ) from error

Job: TypeAlias = (
    native.PreprocessJob | native.MaskJob | native.OverlayJob | native.PyramidJob | native.RgbJob
    | native.ViewJob | native.DenseJob | native.ChannelsJob | native.WindowJob | native.WinnersJob
    | native.UnpoolJob | native.StatisticsJob | native.GroupNormJob | native.AcrossJob
)  # fmt: skip


def image(tensor: Tensor, channels: int) -> native.Image:
    """An N x H x W x pitch tensor, or some channels of one, which the caller keeps alive."""
    batch, height, width, pitch = tensor.shape
    pitch = pitch if tensor.is_contiguous() else tensor.stride(2)  # torch gives a side of 1 any stride
    kind = native.Type.__members__[str(tensor.dtype).removeprefix("torch.")]
    return native.Image(tensor.data_ptr(), kind, batch, height, width, channels, pitch)


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def run(job: Job, device: torch.device, chained: bool = False) -> None:
    """On a GPU, this only queues the job on torch's current stream."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            native.run_on_gpu(job, device.index, torch.cuda.current_stream().cuda_stream, chained)
    else:
        native.run_on_cpu(job, torch.get_num_threads())


def convolve(job: native.ConvJob, device: torch.device) -> None:
    """Queues the Hopper convolution on torch's current stream."""
    with torch.cuda.device(device):
        native.convolve_on_hopper(job, device.index, torch.cuda.current_stream().cuda_stream)
