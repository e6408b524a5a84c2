"""Random weights that give a mask with many classes, as trained ones do."""

import torch
from torch import Tensor, nn

from fastseg.probe import main_output


@torch.no_grad()
def enliven(model: nn.Module, side: int = 128, channels: int = 3) -> nn.Module:
    """Keeps activations near unit size. torch's own initialisation lets them fade, which hides errors."""
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
    _set_statistics(model, torch.randn(4, channels, side, side))
    return model.eval()


@torch.no_grad()
def centre(model: nn.Module, x: Tensor) -> None:
    """Shifts the last convolution's biases so that no class wins everywhere in `x`.

    BatchNorm sees the picture first. On the statistics of noise, a deep model's values outgrow FP16.
    """
    small = nn.functional.interpolate(x[:1], (256, 256), mode="bilinear")
    _set_statistics(model, torch.cat([small, small.flip(1, 2), -small.mT, torch.randn_like(small)]))
    bias = [layer.bias for layer in model.modules() if isinstance(layer, nn.Conv2d)][-1]
    assert bias is not None
    bias -= main_output(model(x)).mean((0, 2, 3))


def _set_statistics(model: nn.Module, batch: Tensor) -> None:
    norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1.0
    if norms:
        model.train()(batch)
        model.eval()
