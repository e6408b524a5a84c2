"""How each ATen op becomes IR. A rule that returns None leaves its call to PyTorch."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastseg.ir import Formula, Node, Pair, Shape, Size, ops

# Grouped deconvolutions up to this width, such as an FCN's per-class upsampling, run as dense ones.
MAX_DENSIFIED_CHANNELS = 256


@dataclass(frozen=True)
class Value:
    """A tensor that depends on the input. Constants are plain tensors."""

    node: Node
    rank: int


@dataclass(frozen=True)
class Call:
    """The result of the call that is being lowered."""

    name: str
    shape: Shape
    rank: int

    def node(self, op: ops.Op, *inputs: Node) -> Node:
        return Node(op, inputs, self.shape, self.name)

    def constant(self, value: Tensor | float) -> Node:
        """An operand of this call, aligned as torch broadcasts it."""
        tensor = torch.as_tensor(value, dtype=torch.float32)
        shape = Shape(*[1] * (self.rank - tensor.ndim), *tensor.shape, *[1] * (4 - self.rank))
        return Node(ops.Constant(tensor.reshape(shape)), (), shape, self.name)


def _pair(value: Any) -> Pair:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


def _is_layer(x: Any, weight: Any, bias: Any) -> bool:
    return isinstance(x, Value) and isinstance(weight, Tensor) and isinstance(bias, Tensor | None)


def _bias(bias: Tensor | None, channels: int) -> Tensor:
    return torch.zeros(channels) if bias is None else bias


def conv(
    call: Call, x: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> Node | None:
    if not _is_layer(x, weight, bias):
        return None
    if isinstance(padding, str):  # "same" puts an odd pixel at the end
        spans = [(size - 1) * step for size, step in zip(weight.shape[2:], _pair(dilation), strict=True)]
        padding = [span // 2 if padding == "same" else 0 for span in spans]
    op = ops.Conv(weight, _bias(bias, len(weight)), _pair(stride), _pair(padding), _pair(dilation), groups)
    return call.node(op, x.node)


def deconv(
    call: Call, x: Any, weight: Any, bias: Any, stride: Any, padding: Any, _: Any, groups: int, dilation: Any
) -> Node | None:
    if not _is_layer(x, weight, bias) or (groups > 1 and call.shape.c > MAX_DENSIFIED_CHANNELS):
        return None
    (down, across), (height, width) = _pair(dilation), weight.shape[2:]
    dense = torch.zeros(call.shape.c, len(weight), (height - 1) * down + 1, (width - 1) * across + 1)
    for group, (rows, part) in enumerate(zip(dense.chunk(groups), weight.chunk(groups), strict=True)):
        rows.chunk(groups, dim=1)[group][..., ::down, ::across] = part.transpose(0, 1)
    return call.node(ops.Deconv(dense, _bias(bias, len(dense)), _pair(stride), _pair(padding)), x.node)


def linear(call: Call, x: Any, weight: Any, bias: Any) -> Node | None:
    if not _is_layer(x, weight, bias) or x.rank != 2:
        return None
    return call.node(ops.Conv(weight.contiguous()[..., None, None], _bias(bias, len(weight))), x.node)


def batch_norm(
    call: Call,
    x: Any,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    training: bool,
    _: Any,
    eps: float,
    __: Any,
) -> Node | None:
    if training or any(isinstance(argument, Value) for argument in (weight, bias, mean, variance)):
        return None
    scale = (variance.double() + eps).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * scale
    per_channel = (-1, *[1] * (call.rank - 2))
    scaled = call.node(ops.Mul(), x.node, call.constant(scale.view(per_channel)))
    return call.node(ops.Add(), scaled, call.constant(shift.view(per_channel)))


def binary(op: ops.Add | ops.Mul, call: Call, a: Any, b: Any) -> Node | None:
    """Puts a constant second, where the passes look for it."""
    if any(isinstance(x, Formula) or (isinstance(x, Value) and x.rank != call.rank) for x in (a, b)):
        return None
    if not isinstance(a, Value):
        a, b = b, a
    return call.node(op, a.node, b.node if isinstance(b, Value) else call.constant(b))


def add(call: Call, a: Any, b: Any, alpha: Any) -> Node | None:
    if alpha == 1:
        return binary(ops.Add(), call, a, b)
    if isinstance(alpha, Formula) or isinstance(b, Formula):
        return None
    if isinstance(b, Value):
        factor = call.constant(alpha)
        return add(call, a, Value(Node(ops.Mul(), (b.node, factor), b.node.shape, call.name), b.rank), 1)
    return add(call, a, b * alpha, 1)


def subtract(call: Call, a: Any, b: Any, alpha: Any) -> Node | None:
    return None if isinstance(alpha, Formula) else add(call, a, b, -alpha)


def divide(call: Call, a: Any, b: Any) -> Node | None:
    if isinstance(b, Value | Formula):
        return None
    inverse = 1 / torch.as_tensor(b, dtype=torch.float32)
    return binary(ops.Mul(), call, a, inverse) if inverse.isfinite().all() else None


def max_pool(call: Call, x: Value, window: Any, stride: Any, padding: Any, dilation: Any, _: bool) -> Node:
    op = ops.MaxPool(_pair(window), _pair(stride or window), _pair(padding), _pair(dilation))
    return call.node(op, x.node)


def adaptive_avg_pool(call: Call, x: Value, size: Any) -> Node | None:
    return call.node(ops.Mean(), x.node) if _pair(size) == (1, 1) else None


def mean(call: Call, x: Value, dims: Any, keepdim: bool, dtype: Any) -> Node | None:
    spatial = x.rank == 4 and dims and {dim % 4 for dim in dims} == {2, 3}
    return call.node(ops.Mean(), x.node) if spatial else None


def resize(mode: ops.Interpolation, call: Call, x: Value, size: Any, *options: Any) -> Node:
    *align_corners, factors = options
    op = ops.Resize(mode, call.shape.hw, any(align_corners), _pair(factors) if factors else None)
    return call.node(op, x.node)


def crop(call: Call, x: Value, dim: int, start: Size, end: Size, step: Size = 1) -> Node | None:
    axis = dim % x.rank
    if step != 1:
        return None
    if axis < 2:
        return x.node if call.shape[axis] == x.node.shape[axis] and start in (None, 0) else None
    first = Formula("slice_start", (start, x.node.shape[axis]))
    return call.node(ops.Crop((first, 0) if axis == 2 else (0, first)), x.node)


def pad(call: Call, x: Value, margins: Any, mode: str, fill: Any) -> Node | None:
    if x.rank != 4 or mode != "constant" or fill or len(margins) not in (2, 4):
        return None
    left, _, top, _ = (*margins, 0, 0)[:4]
    return call.node(ops.Crop((Formula("product", (-1, top)), Formula("product", (-1, left)))), x.node)


def reshape(call: Call, x: Value, *_: Any) -> Node | None:
    if call.shape == x.node.shape:
        return x.node
    return (
        call.node(ops.Flatten(), x.node)
        if call.shape.n == x.node.shape.n and call.shape.hw == (1, 1)
        else None
    )


def unchanged(call: Call, x: Any, *_: Any) -> Node | None:
    return x.node if isinstance(x, Value) else None


def dropout(call: Call, x: Value, probability: float, training: bool) -> Node | None:
    return None if training else x.node


# Keyed by name and overload. An in-place op uses the rule of its plain form.
RULES: dict[str, Callable[..., Node | None]] = {
    "conv2d.default": conv,
    "conv2d.padding": conv,
    "conv_transpose2d.input": deconv,
    "linear.default": linear,
    "batch_norm.default": batch_norm,
    "add.Tensor": add,
    "sub.Tensor": subtract,
    "mul.Tensor": partial(binary, ops.Mul()),
    "div.Tensor": divide,
    "relu.default": lambda call, x: call.node(ops.Activation("relu"), x.node),
    "sigmoid.default": lambda call, x: call.node(ops.Activation("sigmoid"), x.node),
    "max_pool2d.default": max_pool,
    "adaptive_avg_pool2d.default": adaptive_avg_pool,
    "mean.dim": mean,
    "upsample_bilinear2d.vec": partial(resize, "bilinear"),
    "upsample_nearest2d.vec": partial(resize, "nearest"),
    "_upsample_nearest_exact2d.vec": partial(resize, "nearest-exact"),
    "slice.Tensor": crop,
    "narrow.default": crop,
    "pad.default": pad,
    **dict.fromkeys(["flatten.using_ints", "view.default", "reshape.default"], reshape),
    **dict.fromkeys(["dropout.default", "feature_dropout.default"], dropout),
    **dict.fromkeys(["alias.default", "clone.default", "contiguous.default", "detach.default"], unchanged),
    **dict.fromkeys(["to.dtype", "to.dtype_layout", "to.device", "type_as.default"], unchanged),
}


# Parts of the names of ops that never wait for the host. One that does would break a CUDA graph's capture.
_CAPTURABLE = re.compile(
    r"conv|pool|upsample|_norm$|softmax|pad|shuffle|hard|relu|^(cat|slice|mean|sum|permute|transpose|flip)$"
)


def is_capturable(target: torch._ops.OpOverload) -> bool:
    name = target.__name__.partition(".")[0].strip("_")
    known = torch.Tag.pointwise in target.tags or (_CAPTURABLE.search(name) and not name.startswith("linalg"))
    return target.namespace == "aten" and bool(known)
