"""The benchmark's models, with random weights, and its cases."""

from typing import NamedTuple

import segmentation_models_pytorch as smp
import torch
from torch import Tensor, nn
from torchvision.models.segmentation import fcn_resnet50, lraspp_mobilenet_v3_large

from fastseg import Preprocess
from fastseg.bench import untrained
from fastseg.bench.untrained import enliven
from fastseg.models import FCN8s, StreetLabels

CLASSES = 21


def centre(model: nn.Module, x: Tensor) -> None:
    """Random weights favour one class, except in the models that do not end in a convolution."""
    if not isinstance(model, FCN8s | StreetLabels):
        untrained.centre(model, x)


def _fcn8s() -> nn.Module:
    """With dense deconvolutions, as learned ones are, and the same input as the other models."""
    model = FCN8s(CLASSES)
    model.preprocess = Preprocess()
    for layer in model.modules():
        if isinstance(layer, nn.ConvTranspose2d):
            layer.reset_parameters()
    return model


def build(name: str) -> nn.Module:
    torch.manual_seed(0)
    if name == "street-labels":
        return StreetLabels().eval()
    if name == "fcn8s-vgg16":
        return enliven(_fcn8s())
    if name == "fcn-resnet50":
        return enliven(fcn_resnet50(weights_backbone=None))
    if name == "lraspp-mobilenet_v3":
        return enliven(lraspp_mobilenet_v3_large(weights_backbone=None))
    if name == "coarse-150-classes":
        return enliven(nn.Sequential(nn.Conv2d(3, 32, 16, 16), nn.ReLU(), nn.Conv2d(32, 150, 1)))
    decoder, _, encoder = name.partition("-")
    return enliven(smp.create_model(decoder, encoder, encoder_weights=None, classes=CLASSES))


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
# Each decoder and each kind of encoder.
FAMILIES = [
    Case(name, 512, 512)
    for name in [
        "unet-resnet34",
        "unet-vgg16",
        "unet-efficientnet-b0",
        "unetplusplus-resnet34",
        "fpn-resnet34",
        "fpn-resnext50_32x4d",
        "pspnet-resnet34",
        "linknet-resnet34",
        "deeplabv3-resnet34",
        "deeplabv3plus-mobilenet_v2",
        "lraspp-mobilenet_v3",
    ]
]
# The models with a target on a CPU, from 352x480 to 1080p.
CPU_SIZES = [
    Case("example", 352, 480),
    Case("example", 512, 512),
    Case("example", 1080, 1920),
    Case("pan-resnet18", 352, 480),
    Case("pan-resnet18", 1080, 1920),
    Case("pan-resnet50", 352, 480),
    Case("fcn8s-vgg16", 352, 480),
    Case("deeplabv3plus-mobilenet_v2", 720, 1280),
    Case("lraspp-mobilenet_v3", 1080, 1920),
]
