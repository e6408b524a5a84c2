"""The operations. `fastseg.reference` gives each its meaning.

An op says where its output starts, and its node's shape says how far it goes. So a convolution has
padding at the top and left only, and cropping or padding an op just changes those numbers.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeAlias

import torch

from fastseg.ir.sizes import Pair, Size
from fastseg.ir.yuv import Yuv

if TYPE_CHECKING:
    from fastseg.ir.graph import Graph

Interpolation: TypeAlias = Literal["bilinear", "nearest", "nearest-exact"]


@dataclass(frozen=True)
class Input:
    """One of the graph's inputs: FP32 values, or a frame's integers."""

    dtype: torch.dtype = torch.float32
    index: int = 0


@dataclass(frozen=True, eq=False)
class Constant:
    value: torch.Tensor


class Sliding:
    """An op that moves a window over its input."""

    window: Pair
    stride: Pair
    dilation: Pair

    def reach(self, axis: int, outputs: int) -> int:
        """How many pixels, padding included, the windows of this many outputs cover."""
        return (outputs - 1) * self.stride[axis] + (self.window[axis] - 1) * self.dilation[axis] + 1


@dataclass(frozen=True, eq=False)
class Conv(Sliding):
    weight: torch.Tensor  # [out, in / groups, height, width]
    bias: torch.Tensor
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)  # a negative one skips pixels
    dilation: Pair = (1, 1)
    groups: int = 1
    # On an INT8 input, each output channel's weights are its scale times whole numbers from -127 to 127.
    scales: torch.Tensor | None = None
    keeps_ties: bool = False  # whether equal windows must give equal bits, wherever they lie

    def __post_init__(self) -> None:
        object.__setattr__(self, "window", tuple(self.weight.shape[2:]))


@dataclass(frozen=True, eq=False)
class Deconv:
    """A transposed convolution, less `padding` pixels at the top and left of its output."""

    weight: torch.Tensor  # [out, in, height, width]
    bias: torch.Tensor
    stride: Pair
    padding: Pair


@dataclass(frozen=True)
class MaxPool(Sliding):
    window: Pair
    stride: Pair
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)


@dataclass(frozen=True)
class AvgPool(Sliding):
    window: Pair
    stride: Pair
    padding: Pair = (0, 0)  # on both sides
    count_padding: bool = True
    ceil_mode: bool = False

    dilation = (1, 1)


@dataclass(frozen=True)
class Winners(Sliding):
    """Which pixel of its window a max pool takes, counted along the rows. The first of equal ones wins."""

    window: Pair
    stride: Pair
    padding: Pair = (0, 0)

    dilation = (1, 1)


@dataclass(frozen=True)
class Unpool:
    """Of values and their `Winners`: each value at its winner's pixel, among zeros. Windows do not overlap.

    As in torch, that pixel is an offset into the pooled picture of `size`, even in an output of another size.
    """

    pool: Winners
    size: Pair


@dataclass(frozen=True)
class Mean:
    """The mean of each channel over the whole image."""


@dataclass(frozen=True)
class Cells:
    """The sums of 8 x 8 pixels, scaled so that their mean is the input's. The input's kernel writes them."""

    side: ClassVar[int] = 8


@dataclass(frozen=True, eq=False)
class Gate:
    """A dense layer on the channel means: weight @ mean(x) + bias. An activation and a second may follow."""

    weight: torch.Tensor  # [out, in, 1, 1]
    bias: torch.Tensor
    excite: "tuple[Activation, Conv] | None" = None


@dataclass(frozen=True, eq=False)
class Project:
    """A 1x1 convolution of the product of a value and a gate, which has one pixel and lies within [0, 1]."""

    conv: Conv


@dataclass(frozen=True)
class Resize:
    """A resize to `size`, of which the output is the part from `origin` on."""

    mode: Interpolation
    size: Pair
    align_corners: bool = False
    scale_factor: tuple[float, float] | None = None  # if given, it places the samples instead of `size`
    origin: Pair = (0, 0)


@dataclass(frozen=True)
class Resample:
    """A resize to the node's shape that reads more than four pixels. "area" is an adaptive average pool."""

    mode: Literal["area", "bicubic", "bilinear"]
    align_corners: bool = False
    scale_factor: tuple[float, float] | None = None
    antialias: bool = False


@dataclass(frozen=True)
class Extend:
    """The input, padded with its own pixels."""

    mode: Literal["reflect", "replicate", "circular"]
    padding: Pair


@dataclass(frozen=True)
class Crop:
    """The input from `origin` on. Pixels outside the input are zero, so this pads too."""

    origin: Pair = (0, 0)


@dataclass(frozen=True, eq=False)
class Paste:
    """The input at `origin`, on a background that is written once: table[:, :, rows][:, :, :, columns]."""

    origin: Pair
    table: torch.Tensor
    rows: torch.Tensor
    columns: torch.Tensor


@dataclass(frozen=True, eq=False)
class Pyramid:
    """Small layers of one channel, from one input to one output, that run as one launch."""

    graph: "Graph"


@dataclass(frozen=True)
class Concat:
    """Its inputs' channels, one after another. It has no launch: each input is written into its place."""


@dataclass(frozen=True)
class Channels:
    """A copy of the input's channels from `start` on. Unlike other ops, it reads and writes at any offset."""

    start: Size = 0


@dataclass(frozen=True)
class GroupNorm:
    """Each image's groups of channels, brought to a mean of 0 and a variance of 1."""

    groups: int
    eps: float


@dataclass(frozen=True)
class AcrossChannels:
    """A function of each pixel's channels. A layer norm brings them to a mean of 0 and a variance of 1."""

    kind: Literal["softmax", "log_softmax", "layer_norm"]
    eps: float = 0.0


@dataclass(frozen=True)
class Reshape:
    """The same elements, in N x C x H x W order, in the node's shape."""


@dataclass(frozen=True)
class Identity:
    """A copy, broadcast to the node's shape: what carries an epilogue when nothing else can."""


@dataclass(frozen=True)
class Add:
    pass


@dataclass(frozen=True)
class Mul:
    pass


@dataclass(frozen=True)
class Activation:
    kind: Literal[
        "relu", "clamp", "leaky_relu", "hardsigmoid", "hardswish", "sigmoid", "silu", "tanh", "elu", "gelu",
        "gelu_tanh", "mish",
    ]  # fmt: skip
    numbers: tuple[float, float] = (0.0, 0.0)  # a clamp's bounds, a leaky ReLU's slope or an ELU's alpha

    @property
    def rises(self) -> bool:
        """Whether it never falls, and so commutes with a max pool."""
        has_slope = self.kind in ("leaky_relu", "elu") and self.numbers[0] >= 0
        return has_slope or self.kind in ("relu", "clamp", "hardsigmoid", "sigmoid", "tanh")


@dataclass(frozen=True)
class Pairing:
    """Two rows of a picture of up to four channels as one row of eight.

    The pixel (y, x) holds the picture's (y * stride - top, x - left), then the one below that.
    """

    stride: int
    padding: Pair


@dataclass(frozen=True)
class Normalise:
    """A frame, resized to `size`, times `gain` plus `offset`, and zero-padded to the node's shape."""

    size: Pair
    gain: tuple[float, ...]
    offset: tuple[float, ...]
    swap_red_and_blue: bool = False
    antialias: bool = False
    pairing: Pairing | None = None
    yuv: Yuv | None = None  # how the input holds the frame, if that is a decoder's


@dataclass(frozen=True)
class Mask:
    """The best class of each pixel or, with `threshold`, whether each class scores above it.

    The scores are the input, through `upsample` if there is one, cut to `size` and resized bilinearly to
    the node's shape.
    """

    classes: int
    size: Pair
    threshold: float | None = None
    upsample: Resize | Deconv | None = None

    @property
    def dtype(self) -> torch.dtype:
        return torch.uint8 if self.classes <= 256 or self.threshold is not None else torch.int32


@dataclass(frozen=True)
class Argument:
    """Stands for one of a Foreign node's inputs, in the shape that PyTorch knows it by."""

    index: int
    shape: tuple[Size, ...]


@dataclass(frozen=True)
class Earlier:
    """Stands for the result of one of a Foreign node's calls."""

    index: int


@dataclass(frozen=True, eq=False)
class Call:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...] = ()


@dataclass(frozen=True, eq=False)
class Foreign:
    """A PyTorch call that has no op of its own, and why. Calls that give no FP32 tensor run ahead of it."""

    calls: tuple[Call, ...]
    reason: str
    capturable: bool = False  # whether a CUDA graph can hold the call
    whole_model: bool = False


@dataclass(frozen=True, eq=False)
class Region:
    """Nodes that another library runs as one launch. Its value is the graph's first output."""

    graph: "Graph"  # its input of each index is the node's
    backend: str
    causes: tuple[tuple[str, str], ...] = ()  # each layer that is here for a reason of its own, and that

    @property
    def capturable(self) -> bool:
        calls = (node.op for node in self.graph.nodes if isinstance(node.op, Foreign))
        return self.backend == "tensorrt" or all(call.capturable for call in calls)


@dataclass(frozen=True)
class Result:
    """A later output of the region that is its input, whose launch writes it."""

    index: int


Op: TypeAlias = (
    Input | Constant | Conv | Deconv | MaxPool | Mean | Gate | Resize | Crop | Reshape | Identity
    | Add | Mul | Activation | Normalise | Mask | Cells | Paste | Pyramid | Foreign | Region | Result
    | AvgPool | Resample | Extend | Winners | Unpool | Concat | Channels | GroupNorm | AcrossChannels
    | Project
)  # fmt: skip
