"""Everything that `segment` takes, as one kind of tensor."""

import os
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from fastseg.errors import InputError, one_line


class Frames(NamedTuple):
    pixels: Tensor  # N x H x W x C, uint8 or uint16
    batched: bool
    to_numpy: bool  # whether results go back as NumPy arrays
    decoded: bool = False  # by us, so the channels are known to be in RGB order


def as_frames(image: Any, grey: bool = False) -> Frames:
    """Files and PIL images are converted to one channel if `grey`, and to RGB otherwise."""
    decoded = isinstance(image, str | os.PathLike | Image.Image)
    if decoded:
        image = _decode(image, grey)
    pixels = as_tensor(image)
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


def as_tensor(array: Any) -> Tensor:
    if isinstance(array, Tensor):
        return array
    try:
        if isinstance(array, np.ndarray):  # torch takes neither negative strides nor read-only memory
            return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
        if hasattr(array, "__dlpack__"):
            return torch.from_dlpack(array)
        if hasattr(array, "__cuda_array_interface__"):
            return torch.as_tensor(array, device="cuda")
    except (TypeError, BufferError, RuntimeError) as error:
        raise InputError(f"the array cannot be read: {one_line(error)}") from error
    raise InputError(
        f"an image must be an array, a tensor, a PIL image or a path, not {type(array).__name__}"
    )


def _sides(pixels: Tensor) -> str:
    return " x ".join(map(str, pixels.shape)) or "a single number"


def _decode(source: str | os.PathLike[str] | Image.Image, grey: bool) -> np.ndarray:
    try:
        if isinstance(source, Image.Image):
            return _upright_pixels(source, grey)
        with Image.open(source) as opened:
            return _upright_pixels(opened, grey)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(
            f"cannot read the image {source}: {getattr(error, 'strerror', None) or one_line(error)}"
        ) from error


def _upright_pixels(image: Image.Image, grey: bool) -> np.ndarray:
    image = ImageOps.exif_transpose(image)
    if image.mode == "F":
        raise ValueError("its pixels are floating-point, so their range is unknown")
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16 bits to 8 instead of scaling them
        return np.asarray(image).clip(0, 65535).astype(np.uint16)[..., None].repeat(1 if grey else 3, 2)
    return np.atleast_3d(np.array(image.convert("L" if grey else "RGB")))
