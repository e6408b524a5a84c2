"""The benchmark's models, with random weights, and its cases."""

from typing import NamedTuple

import segmentation_models_pytorch as smp
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.segmentation import fcn_resnet50

from fastseg.bench import untrained
from fastseg.bench.untrained import enliven

CLASSES = 21


class FCN8s(nn.Module):
    """FCN-8s on VGG-16 as published: 100-pixel padding, learned deconvolutions and crops."""

    def __init__(self, classes: int = CLASSES, width: int = 64, dense: int = 4096) -> None:
        super().__init__()
        self.blocks, inputs = nn.ModuleList(), 3
        for factor, depth in [(1, 2), (2, 2), (4, 3), (8, 3), (8, 3)]:
            block = nn.Sequential()
            for _ in range(depth):
                padding = 1 if self.blocks or block else 100
                block.extend([nn.Conv2d(inputs, factor * width, 3, padding=padding), nn.ReLU(True)])
                inputs = factor * width
            self.blocks.append(block.append(nn.MaxPool2d(2, 2, ceil_mode=True)))
        self.fc = nn.Sequential(
            nn.Conv2d(inputs, dense, 7),
            nn.ReLU(True),
            nn.Conv2d(dense, dense, 1),
            nn.ReLU(True),
            nn.Conv2d(dense, classes, 1),
        )
        self.score4, self.score3 = nn.Conv2d(8 * width, classes, 1), nn.Conv2d(4 * width, classes, 1)
        self.up5, self.up4 = (nn.ConvTranspose2d(classes, classes, 4, 2, bias=False) for _ in range(2))
        self.up3 = nn.ConvTranspose2d(classes, classes, 16, 8, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        pools, y = [], x
        for block in self.blocks:
            y = block(y)
            pools.append(y)
        y = self.up5(self.fc(y))
        y = self.up4(y + _crop(self.score4(pools[3]), 5, y))
        y = self.up3(y + _crop(self.score3(pools[2]), 9, y))
        return _crop(y, 31, x)


def _crop(x: Tensor, offset: int, like: Tensor) -> Tensor:
    return x[:, :, offset : offset + like.shape[2], offset : offset + like.shape[3]]


class StreetLabels(nn.Module):
    """The 66-label street-scene classifier for 576 x 768: two conv-ReLU-pool stages and two dense layers."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(3, 16, 8, padding="same"), nn.Conv2d(16, 24, 4, padding="same")
        self.fc1, self.fc2 = nn.Linear(24 * 36 * 48, 1024), nn.Linear(1024, 66)

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(F.relu(self.conv1(x)), 4)
        x = F.max_pool2d(F.relu(self.conv2(x)), 4)
        return torch.sigmoid(self.fc2(F.relu(self.fc1(x.flatten(1)))))


def centre(model: nn.Module, x: Tensor) -> None:
    """Random weights favour one class, except in the models that do not end in a convolution."""
    if not isinstance(model, FCN8s | StreetLabels):
        untrained.centre(model, x)


def build(name: str) -> nn.Module:
    torch.manual_seed(0)
    if name == "street-labels":
        return StreetLabels().eval()
    if name == "fcn8s-vgg16":
        return enliven(FCN8s())
    if name == "fcn-resnet50":
        return enliven(fcn_resnet50(weights_backbone=None))
    return enliven(smp.PAN(name.removeprefix("pan-"), encoder_weights=None, classes=CLASSES))


class Case(NamedTuple):
    model: str
    height: int
    width: int
    batch: int = 1

    def __str__(self) -> str:
        return f"{self.model}-{self.height}x{self.width}" + f"-batch{self.batch}" * (self.batch > 1)


SUITE = [
    Case("pan-resnet18", 512, 512),
    Case("pan-resnet34", 512, 512),
    Case("pan-resnet50", 512, 512),
    Case("pan-resnet34", 1024, 2048),
    Case("fcn-resnet50", 512, 512),
    Case("fcn-resnet50", 1024, 2048),
    Case("fcn8s-vgg16", 500, 500),
    Case("street-labels", 576, 768),
]
# Sizes that are no multiples of a tile, and portrait ones. The street-label classifier takes one size only.
OTHER_SIZES = [
    Case("pan-resnet18", 368, 496),
    Case("pan-resnet34", 720, 400),
    Case("pan-resnet50", 481, 641),
    Case("pan-resnet34", 1080, 1920),
    Case("fcn-resnet50", 375, 500),
    Case("fcn-resnet50", 1280, 720),
    Case("fcn8s-vgg16", 500, 375),
]
