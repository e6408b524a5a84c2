"""Random weights that give a mask with many classes, as trained ones do."""

import torch
from torch import Tensor, nn

from fastseg.probe import main_output


@torch.no_grad()
def enliven(model: nn.Module, side: int = 128, channels: int = 3) -> nn.Module:
    """Keeps activations near unit size. torch's own initialisation lets them fade, which hides errors.

    Frozen layers, such as a pretrained encoder's, stay as they are.
    """
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d) and not _is_frozen(layer):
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
    scores = main_output(model(x))
    if scores.ndim != 4:  # a classifier's labels do not compete
        return
    if scores.min() >= 0 and scores.max() <= 1:  # probabilities
        scores = scores.logit(1e-6)
    bias = [layer.bias for layer in model.modules() if isinstance(layer, nn.Conv2d)][-1]
    assert bias is not None
    bias -= scores.mean((0, 2, 3))


def _is_frozen(layer: nn.Module) -> bool:
    return any(not parameter.requires_grad for parameter in layer.parameters())


def _set_statistics(model: nn.Module, batch: Tensor) -> None:
    norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 0.0 if _is_frozen(norm) else 1.0
    if norms:
        model.train()(batch)
        model.eval()
