"""What a model does to its input before its first layer."""

import contextlib
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._python_dispatch import TorchDispatchMode

from fastseg.ir import Pair

TRIAL_SHAPE = (1, 3, 256, 256)


@dataclass(frozen=True)
class Opening:
    grey: bool = False  # it takes one channel
    full_scale: int | None = None  # the pixel range, 1 or 255, that it normalises itself, if it does
    size: Pair | None = None  # the only one that it takes, if it was exported for that
    channels: int | None = None  # how many it takes, if that is known


def opening(model: nn.Module) -> Opening:
    declared = _declared_shape(model)
    shape = [side or trial for side, trial in zip(declared, TRIAL_SHAPE, strict=True)]
    seen = [_first_layer(model, torch.full(shape, float(level))) for level in range(3)]
    values = [spy.values for spy in seen if spy.values is not None]
    return Opening(
        grey=shape[1] == 1 or seen[0].wants_grey,
        full_scale=_full_scale(*values) if len(values) == 3 else None,
        size=(shape[2], shape[3]) if declared[2] and declared[3] else None,
        channels=declared[1] or seen[0].channels,
    )


def _declared_shape(model: nn.Module) -> list[int | None]:
    inputs = model.graph.find_nodes(op="placeholder") if isinstance(model, fx.GraphModule) else []
    sides = getattr(inputs[0].meta.get("val"), "shape", ()) if inputs else ()
    return [side if isinstance(side, int) else None for side in sides] if len(sides) == 4 else [None] * 4


def _full_scale(at_0: Tensor, at_1: Tensor, at_2: Tensor) -> int | None:
    """From what reaches the first layer when every pixel is 0, 1 and 2."""
    if not torch.allclose(at_2 - at_1, at_1 - at_0, rtol=1e-2):
        return None
    if torch.allclose(at_1, torch.tensor(1 / 255)):
        return 255
    mean = -at_0 / (at_1 - at_0)
    return next((full for full in (1, 255) if ((mean > full / 8) & (mean < full)).all()), None)


class _FirstLayer(TorchDispatchMode):
    """Stops the model at its first learned layer. A BatchNorm's statistics do not tell what it was fed."""

    values: Tensor | None = None  # of the middle pixel
    wants_grey = False
    channels: int | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        convolves = "convolution" in func.__name__
        if not convolves and "batch_norm" not in func.__name__:
            return func(*args, **kwargs or {})
        x = args[0]
        self.values = x[0, :, x.shape[2] // 2, x.shape[3] // 2].float()
        self.wants_grey = x.shape[1] > 1 and convolves and args[1].shape[1] * args[8] == 1
        if x.shape[1] == TRIAL_SHAPE[1]:  # or else the model has added channels of its own
            weight = next((tensor for tensor in args[1:] if isinstance(tensor, Tensor)), None)
            if weight is not None and not (convolves and args[6]):
                self.channels = weight.shape[1] * args[8] if convolves else len(weight)
        raise InterruptedError


def _first_layer(model: nn.Module, x: Tensor) -> _FirstLayer:
    spy = _FirstLayer()
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"), spy:
        model(x)
    return spy
