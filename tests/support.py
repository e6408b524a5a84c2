"""Targets, small models and plain-torch oracles that the tests share."""

import copy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fastseg import CompiledModel, Preprocess
from fastseg.runner import Options
from fastseg.target import Card, Target

ROOT = Path(__file__).parent.parent
STREET = ROOT / "examples" / "street"
SHARED = ROOT.parent / "shared"

CPU = Target(torch.device("cpu"))
H100 = Target(torch.device("cpu"), Card("H100, interpreted", 90, 132, 232448))
SIMULATED = replace(H100, hopper=True)
# Without the Hopper kernel, which has tests of its own, so that Triton's convolutions are tested on any card.
# Likewise without TensorRT.
GPU = (
    replace(Target.of("cuda"), hopper=False, tensorrt_problem="not wanted")
    if torch.cuda.is_available()
    else H100
)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_shared = pytest.mark.skipif(not SHARED.exists(), reason="needs third-party files in ../shared")


def compiled(model, target, precision="fp32", preprocess=None, strict=True):
    return CompiledModel(model, Options(target, precision, "auto", strict), preprocess or Preprocess(), None)


class Net(nn.Module):
    """A model from a function of (self, x) and its layers."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)
        self.eval()

    def forward(self, x):
        return self.function(self, x)


def eager(model, *inputs):
    with torch.no_grad():
        return copy.deepcopy(model).eval()(*(x.clone() for x in inputs))


def error(actual, expected):
    """The largest difference, relative to the largest value. NaN if either has one."""
    assert actual.shape == expected.shape
    return float((actual.cpu().float() - expected).abs().max() / expected.abs().max())


def picture(height, width, channels=3, seed=0):
    """Smooth shapes with some noise, so that masks have both regions and edges."""
    generator = torch.Generator().manual_seed(seed)
    shapes = F.interpolate(
        torch.rand(1, channels, 5, 7, generator=generator), (height, width), mode="bilinear"
    )
    pixels = 0.8 * shapes + 0.2 * torch.rand(shapes.shape, generator=generator)
    return (255 * pixels[0]).byte().permute(1, 2, 0).contiguous().numpy()


def normalised(image, size=None, padded=None, antialias=False):
    x = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None].float()
    x = F.interpolate(x, size or x.shape[2:], mode="bilinear", antialias=antialias)
    x = (x / 255 - torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)) / torch.tensor(
        [0.229, 0.224, 0.225]
    ).view(3, 1, 1)
    return F.pad(x, (0, padded[1] - x.shape[3], 0, padded[0] - x.shape[2])) if padded else x


def expected_scores(model, image, size=None, padded=None):
    """C x H x W at the image's size, for a model whose output is as large as its input."""
    height, width = size or image.shape[:2]
    scores = eager(model, normalised(image, size, padded))[..., :height, :width]
    return F.interpolate(scores, image.shape[:2], mode="bilinear")[0]


def assert_best_class(mask, scores, tolerance=1e-4):
    """Every pixel has the best class, or one that only rounding tells from it."""
    mask = torch.as_tensor(mask).cpu().long()
    assert mask.shape == scores.shape[1:]
    assert scores.argmax(0).unique().numel() > 1, "a constant mask shows nothing"
    assert (scores.amax(0) - scores.gather(0, mask[None])[0]).max() <= tolerance * scores.abs().max()


def tiny_fcn(classes=5):
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(8, classes, 1, bias=False),
        nn.Upsample(scale_factor=2, mode="bilinear"),
    ).eval()


def bright():
    """Class 1 where the picture is white, so that a mask shows its frame's number."""
    model = nn.Conv2d(3, 2, 1, bias=False)
    model.weight.data = torch.tensor([-1.0, 1.0]).view(2, 1, 1, 1).repeat(1, 3, 1, 1)
    return model
