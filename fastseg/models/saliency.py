"""Pixel-wise saliency, from every convolution of a VGG-16 at once."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastseg.ir import Pair
from fastseg.models.layers import vgg16_stages
from fastseg.preprocess import Preprocess

SIZE = (256, 256)


def _channels(width: int) -> list[int]:
    return [outputs for stage in vgg16_stages(width) for _, outputs in stage]


class SaliencyHead(nn.Module):
    """A list of feature maps of any sizes, with these `channels`, to probabilities at `size`."""

    def __init__(
        self,
        classes: int = 1,
        channels: Sequence[int] = tuple(_channels(64)),
        hidden: Sequence[int] = (64, 32),
        size: Pair = SIZE,
    ) -> None:
        super().__init__()
        widths = [sum(channels), *hidden]
        self.size, self.hidden = size, nn.Sequential()
        for inputs, outputs in pairwise(widths):
            self.hidden.extend([nn.Conv2d(inputs, outputs, 1), nn.ReLU(True)])
        self.score = nn.Conv2d(widths[-1], classes, 1)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        columns = torch.cat([F.interpolate(x, self.size, mode="bilinear") for x in maps], 1)
        return torch.sigmoid(self.score(self.hidden(columns)))


class Saliency(nn.Module):
    """An image of any size to probabilities at 256 x 256."""

    preprocess = Preprocess(size=SIZE)

    def __init__(self, classes: int = 1, width: int = 64) -> None:
        super().__init__()
        self.stages = nn.ModuleList(
            nn.ModuleList(nn.Conv2d(inputs, outputs, 3, padding=1) for inputs, outputs in stage)
            for stage in vgg16_stages(width)
        )
        self.head = SaliencyHead(classes, _channels(width))

    def features(self, x: Tensor) -> list[Tensor]:
        """The 13 maps that the head takes."""
        maps: list[Tensor] = []
        for stage in self.stages:
            x = F.max_pool2d(x, 2, ceil_mode=True) if maps else x
            for layer in stage.children():
                x = F.relu(layer(x), inplace=True)
                maps.append(x)
        return maps

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.features(x))
