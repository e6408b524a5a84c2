"""The frames that are timed. Their content matters, because the mask kernel skips cells with one winner."""

from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from fastseg.images import Intake, as_frames
from fastseg.ir import Shape
from fastseg.plan import check_size

REGIONS = 24


def frames(shape: Shape, image: Path | Image.Image | None = None) -> Tensor:
    """N x H x W x C in uint8: copies of the image, or of a synthetic picture, at this size."""
    check_size("the frame", shape)
    pixels = _synthetic(shape) if image is None else _resized(image, shape)
    return (255 * pixels).round().byte().permute(0, 2, 3, 1).expand(shape.n, -1, -1, -1).contiguous()


def _resized(image: Path | Image.Image, shape: Shape) -> Tensor:
    pixels = as_frames(image, Intake(shape.c, deep=False)).pixels.permute(0, 3, 1, 2)
    return F.interpolate(
        pixels.float() / torch.iinfo(pixels.dtype).max, shape.hw, mode="bilinear", antialias=True
    )


def _synthetic(shape: Shape) -> Tensor:
    """Polygons of one colour each, under smooth shading and a little grain."""
    generator = torch.Generator().manual_seed(0)

    def random(*sides: int) -> Tensor:
        return torch.rand(sides, generator=generator)

    places = torch.cartesian_prod(torch.linspace(0, 1, shape.h), torch.linspace(0, 1, shape.w))
    region = torch.cdist(places, random(REGIONS, 2)).argmin(1).view(1, *shape.hw)
    colours = random(REGIONS, shape.c)[region].permute(0, 3, 1, 2)
    shading = F.interpolate(random(1, shape.c, 9, 9), shape.hw, mode="bilinear")
    return 0.75 * colours + 0.2 * shading + 0.05 * random(1, shape.c, *shape.hw)
