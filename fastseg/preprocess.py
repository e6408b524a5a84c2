"""How pixels become the values that a model was trained on."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from fastseg.errors import InputError
from fastseg.ir import Pair, ops
from fastseg.probe import Opening, opening, snapshot

# Compared by identity, to tell a default from the same number given on purpose.
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
BYTE_SCALE = 1 / 255
ORDERS = ("rgb", "bgr")


@dataclass(frozen=True)
class Preprocess:
    """`(pixel * scale - mean) / std`, after a bilinear resize to `size` (height, width) unless that is None.

    `order` is the model's channel order, which `mean` and `std` follow. Each has one value for each channel,
    or one for all. The default `scale` maps the pixel type's whole range to 0..1, for uint16 too.
    """

    size: tuple[int, int] | None = None
    mean: float | Sequence[float] = IMAGENET_MEAN
    std: float | Sequence[float] = IMAGENET_STD
    scale: float = BYTE_SCALE
    order: Literal["rgb", "bgr"] = "rgb"
    antialias: bool = False

    def __post_init__(self) -> None:
        mean, std = _numbers("mean", self.mean), _numbers("std", self.std)
        if len(mean) != len(std) and 1 not in (len(mean), len(std)):
            raise InputError(f"mean has {len(mean)} values and std has {len(std)}")
        if min(std) <= 0:
            raise InputError(f"std must be above 0, not {self.std}")
        if not isinstance(self.scale, int | float) or not 0 < self.scale < math.inf:
            raise InputError(f"scale must be a number above 0, not {self.scale!r}")
        if self.order not in ORDERS:
            raise InputError(f"order must be 'rgb' or 'bgr', not {self.order!r}")
        if not isinstance(self.antialias, bool):
            raise InputError(f"antialias must be true or false, not {self.antialias!r}")
        for name, value in [("mean", mean), ("std", std), ("size", _size(self.size))]:
            object.__setattr__(self, name, value)

    @classmethod
    def of(cls, model: nn.Module) -> "Preprocess":
        """The model's own `preprocess` attribute, else that of a model which it wraps, else the defaults."""
        for module in model.modules():
            if isinstance(declared := getattr(module, "preprocess", None), cls):
                wrapper_normalises = module is not model and opening(snapshot(model, "cpu")).full_scale
                return cls(declared.size) if wrapper_normalises else declared
        return cls()

    @property
    def channels(self) -> int | None:
        """How many channels images must have, if `mean` or `std` says."""
        count = max(len(_numbers("mean", self.mean)), len(_numbers("std", self.std)))
        return count if count > 1 else None

    def channels_for(self, model: Opening) -> int:
        """How many an image should have, where nobody gives one."""
        return 1 if model.grey else model.channels or self.channels or 3

    @property
    def is_for_bytes(self) -> bool:
        """Whether its numbers were plainly chosen for pixels from 0 to 255."""
        largest = max(*_numbers("mean", self.mean), *_numbers("std", self.std))
        return self.scale is not BYTE_SCALE and (
            self.scale == BYTE_SCALE or (self.scale == 1 and largest <= 255)
        )

    @property
    def given(self) -> dict[str, Any]:
        """The fields that were set on purpose. A copy of a default would no longer count as the default."""
        return {f.name: value for f in fields(self) if (value := getattr(self, f.name)) is not f.default}

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), **self.given), ()

    def for_model_that_normalises(self, full_scale: float) -> "Preprocess":
        """The defaults give way to a model that normalises pixels from 0 to `full_scale` itself."""
        if self.mean is not IMAGENET_MEAN or self.std is not IMAGENET_STD:
            return self
        # The default scale stays, because it alone knows the range of 16-bit pixels.
        return replace(self, mean=0.0, std=1 / full_scale if self.scale is BYTE_SCALE else 1.0)

    def op(self, size: Pair, channels: int, dtype: torch.dtype, order: str) -> ops.Normalise:
        """For frames of this type and channel order."""
        if self.channels not in (None, channels):
            raise InputError(
                f"the image has {channels} channel{'s' * (channels > 1)}, but the preprocessing is for "
                f"{self.channels}; images are H x W x C, and mean and std need 1 or C values"
            )
        scale = 1 / torch.iinfo(dtype).max if self.scale is BYTE_SCALE else self.scale
        mean, std = (torch.tensor(v, dtype=torch.float64).expand(channels) for v in (self.mean, self.std))
        swap = order != self.order and channels >= 3
        return ops.Normalise(
            size, tuple((scale / std).tolist()), tuple((-mean / std).tolist()), swap, self.antialias
        )

    def __str__(self) -> str:
        mean, std = (" ".join(f"{x:g}" for x in _numbers("", v)) for v in (self.mean, self.std))
        size = (
            f"{self.size[0]}x{self.size[1]}" + " antialiased" * self.antialias
            if self.size
            else "of the image"
        )
        return f"size {size}, {self.order.upper()}, scale {self.scale:.6g}, mean {mean}, std {std}"


def _numbers(name: str, value: Any) -> tuple[float, ...]:
    if value is IMAGENET_MEAN or value is IMAGENET_STD:
        return value
    try:
        numbers = torch.as_tensor(value, dtype=torch.float64).flatten()
    except (TypeError, ValueError, RuntimeError):
        numbers = torch.empty(0)
    if not len(numbers) or not numbers.isfinite().all():
        raise InputError(f"{name} must be a number, or one for each channel, not {value!r}")
    return tuple(numbers.tolist())


def _size(value: Any) -> tuple[int, int] | None:
    if value is None:
        return None
    try:
        height, width = map(operator.index, value)
    except (TypeError, ValueError):
        height = width = 0
    if min(height, width) < 1:
        raise InputError(f"size must be (height, width), two whole numbers above 0, not {value!r}")
    return height, width
