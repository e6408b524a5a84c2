"""Everything that `segment` takes, as one kind of tensor."""

import contextlib
import os
import warnings
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fastseg.arrays import as_tensor
from fastseg.errors import InputError
from fastseg.framing import check_untiled
from fastseg.images.reading import Intake, check_header, read

__all__ = ["Frames", "Intake", "as_frames", "check_header"]


class Frames(NamedTuple):
    pixels: Tensor  # N x H x W x C, uint8 or uint16
    batched: bool
    to_numpy: bool  # whether results go back as NumPy arrays
    decoded: bool = False  # by us, so the channels are known to be in RGB order


def as_frames(image: Any, intake: Intake = Intake()) -> Frames:  # noqa: B008
    decoded = isinstance(image, str | os.PathLike | Image.Image)
    if decoded:
        image = read(image, intake)
    elif not intake.large and len(getattr(image, "shape", ())) in (3, 4):
        check_untiled(*image.shape[-3:-1])  # before any copy
    pixels = _uncopied(image) if intake.large else as_tensor(image)
    if pixels.ndim not in (3, 4):
        raise InputError(f"an image must be H x W x C or N x H x W x C, not {_sides(pixels)}")
    if pixels.dtype not in (torch.uint8, torch.uint16):
        raise InputError(
            f"an image must be uint8 or uint16, not {str(pixels.dtype).removeprefix('torch.')}; "
            "for a normalised tensor, call the compiled model itself"
        )
    if not pixels.numel():
        raise InputError(f"the image is empty: {_sides(pixels)}")
    batched = pixels.ndim == 4
    return Frames(
        pixels if batched else pixels[None], batched, pixels.is_cpu and pixels is not image, decoded
    )


def _uncopied(image: Any) -> Tensor:
    """Planar arrays and read-only maps of files stay where they are, since nothing writes to a frame."""
    if isinstance(image, np.ndarray):
        with contextlib.suppress(TypeError, ValueError), warnings.catch_warnings(action="ignore"):
            return torch.from_numpy(image)
    return as_tensor(image)


def _sides(pixels: Tensor) -> str:
    return " x ".join(map(str, pixels.shape)) or "a single number"
