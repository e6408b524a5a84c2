"""Encoder-decoders on VGG-16 that unpool: each value goes back to where its max pool found it."""

import torch.nn.functional as F
from torch import Tensor, nn

from fastseg.ir import Pair
from fastseg.models.layers import crop, pad_to, vgg16_stages


def _block(
    kind: type[nn.Conv2d | nn.ConvTranspose2d], channels: list[Pair], kernel: int = 3
) -> nn.Sequential:
    block = nn.Sequential()
    for inputs, outputs in channels:
        layer = kind(inputs, outputs, kernel, padding=int(kernel == 3))
        block.extend([layer, nn.BatchNorm2d(outputs), nn.ReLU(True)])
    return block


def _mirrored(stages: list[list[Pair]]) -> list[list[Pair]]:
    return [[(outputs, inputs) for inputs, outputs in reversed(stage)] for stage in reversed(stages)]


class _Unpooling(nn.Module):
    def __init__(
        self, encoder: list[nn.Module], middle: nn.Module, decoder: list[nn.Module], head: nn.Module
    ):
        super().__init__()
        self.encoder, self.middle = nn.ModuleList(encoder), middle
        self.decoder, self.head = nn.ModuleList(decoder), head

    def forward(self, x: Tensor) -> Tensor:
        pools = []
        for block in self.encoder:
            y = block(x)
            x, indices = F.max_pool2d(y, 2, ceil_mode=True, return_indices=True)
            pools.append((indices, y.shape[2:]))
        x = self.middle(x)
        for block, (indices, size) in zip(self.decoder, reversed(pools), strict=True):
            x = block(F.max_unpool2d(x, indices, (2, 2), output_size=size))
        return self.head(x)


class SegNet(_Unpooling):
    """Badrinarayanan, Kendall and Cipolla, 2017: 13 convolutions down, and 13 up."""

    def __init__(self, classes: int = 21, width: int = 64) -> None:
        down = vgg16_stages(width)
        up = _mirrored(down)
        up[-1].pop()  # the head takes its place
        super().__init__(
            [_block(nn.Conv2d, stage) for stage in down],
            nn.Identity(),
            [_block(nn.Conv2d, stage) for stage in up],
            nn.Conv2d(width, classes, 3, padding=1),
        )


class DeconvNet(_Unpooling):
    """Noh, Hong and Han, 2015: VGG-16 with its dense layers, and its mirror image in deconvolutions."""

    def __init__(self, classes: int = 21, width: int = 64, dense: int = 4096) -> None:
        down = vgg16_stages(width)
        up = _mirrored(down)
        up[-1][-1] = (width, width)
        super().__init__(
            [_block(nn.Conv2d, stage) for stage in down],
            _Dense(8 * width, dense),
            [_block(nn.ConvTranspose2d, stage) for stage in up],
            nn.Conv2d(width, classes, 1),
        )


class _Dense(nn.Module):
    def __init__(self, channels: int, dense: int) -> None:
        super().__init__()
        self.fc6, self.fc7 = _block(nn.Conv2d, [(channels, dense)], 7), _block(nn.Conv2d, [(dense, dense)], 1)
        self.deconv6 = _block(nn.ConvTranspose2d, [(dense, channels)], 7)

    def forward(self, x: Tensor) -> Tensor:
        y = self.deconv6(self.fc7(self.fc6(pad_to(x, (7, 7)))))
        # Unpooling asks whether a view is contiguous, which would tie a trace to sizes that need no crop.
        return crop(y, 0, x).clone()
