"""Random weights that give a mask with many classes, as trained ones do."""

import torch
from torch import Tensor, nn

from fastseg.probe import main_output


@torch.no_grad()
def enliven(model: nn.Module, side: int = 128) -> nn.Module:
    """Keeps activations near unit size. torch's own initialisation lets them fade, which hides errors."""
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    if any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules()):
        model.train()(torch.randn(4, 3, side, side))
    return model.eval()


@torch.no_grad()
def centre(model: nn.Module, x: Tensor) -> None:
    """Shifts the last convolution's biases so that no class wins everywhere in `x`."""
    bias = [layer.bias for layer in model.modules() if isinstance(layer, nn.Conv2d)][-1]
    assert bias is not None
    bias -= main_output(model(x)).mean((0, 2, 3))
