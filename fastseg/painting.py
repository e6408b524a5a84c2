"""Masks as colours over their frames."""

import colorsys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from fastseg import extension
from fastseg.arrays import as_tensor
from fastseg.errors import InputError
from fastseg.images import Intake, as_frames
from fastseg.target import Target

Colour: TypeAlias = tuple[int, int, int]


def _colour(index: int) -> Colour:
    """Steps of the golden angle keep the hues of neighbouring ids far apart."""
    red, green, blue = colorsys.hsv_to_rgb(
        (0.58 + index * 0.618034) % 1, (0.65, 0.95)[index % 2], (1, 0.75, 0.9)[index % 3]
    )
    return round(255 * red), round(255 * green), round(255 * blue)


DEFAULT_PALETTE = tuple(map(_colour, range(256)))


def overlay(frame: Any, mask: Any, palette: Sequence[Colour] = DEFAULT_PALETTE, opacity: float = 0.5) -> Any:
    """An H x W x 3 uint8 frame with its mask's colours blended over it, where the frame is.

    Ids past the palette's end start it again. Of C x H x W masks, one for each label, a pixel shows the
    first that is set, and no colour if none is.
    """
    frames = as_frames(frame, Intake(large=True))
    pixels = frames.pixels.contiguous()
    if pixels.is_cuda and Target.of(pixels.device).cuda_problem:
        return overlay(as_tensor(frame).cpu(), mask, palette, opacity).to(pixels.device)
    ids = as_tensor(mask).to(pixels.device)
    if frames.batched or pixels.dtype != torch.uint8 or pixels.shape[3] != 3:
        raise InputError("the frame must be H x W x 3, in uint8")
    if ids.ndim not in (2, 3) or ids.shape[-2:] != pixels.shape[1:3] or ids.is_floating_point():
        raise InputError(
            f"the mask must be integers of the frame's height and width, not {ids.dtype} {tuple(ids.shape)}"
        )
    if not 0 <= opacity <= 1:
        raise InputError(f"opacity must be from 0 to 1, not {opacity}")
    labelled, ids = ids.max(0) if ids.ndim == 3 else (None, ids)
    ids = (ids if ids.dtype == torch.uint8 else ids.int()).contiguous()
    colours, out = palette_table(palette).to(pixels.device), torch.empty_like(pixels)
    job = extension.native.OverlayJob(
        extension.image(pixels, 3),
        extension.image(ids[None, ..., None], 1),
        extension.image(out, 3),
        colours.data_ptr(),
        len(colours),
        round(256 * opacity),
    )
    extension.run(job, pixels.device)
    result = out[0] if labelled is None else torch.where(labelled[..., None] != 0, out[0], pixels[0])
    return result.numpy() if frames.to_numpy else result


def palette_table(palette: Any) -> Tensor:
    try:
        table = torch.as_tensor(np.asarray(palette))
    except (TypeError, ValueError):
        table = torch.empty(0)
    if (
        table.ndim != 2
        or table.shape[1] != 3
        or table.is_floating_point()
        or table.min() < 0
        or table.max() > 255
    ):
        raise InputError("a palette must be a list of [red, green, blue], each a whole number from 0 to 255")
    return table.to(torch.uint8).contiguous()
