"""How each ATen op becomes IR. A rule that returns None leaves its call to PyTorch."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from torch import Tensor

from fastseg.ir import Node, ops
from fastseg.trace import arithmetic, layers, spatial, views
from fastseg.trace.arithmetic import activation
from fastseg.trace.values import Call, Deferred, Value

Rules: TypeAlias = dict[str, Callable[..., Node | Value | None]]
_PLAIN_ACTIVATIONS = ("relu", "leaky_relu", "hardsigmoid", "hardswish", "sigmoid", "silu", "tanh", "mish")

# Keyed by name and overload. An in-place op uses the rule of its plain form.
# These get values of 2 or 4 dimensions, each held as an image, and give one.
ON_IMAGES: Rules = {
    "conv2d.default": layers.conv,
    "conv2d.padding": layers.conv,
    "conv_transpose2d.input": layers.deconv,
    "linear.default": layers.linear,
    "batch_norm.default": layers.batch_norm,
    "_native_batch_norm_legit_no_training.default[0]": layers.running_norm,
    "group_norm.default": layers.group_norm,
    "instance_norm.default": layers.instance_norm,
    "layer_norm.default": layers.layer_norm,
    "add.Tensor": arithmetic.add,
    "sub.Tensor": arithmetic.subtract,
    "rsub.Scalar": lambda call, a, b, alpha: arithmetic.subtract(call, b, a, alpha),
    "mul.Tensor": partial(arithmetic.binary, ops.Mul()),
    "neg.default": lambda call, x: arithmetic.binary(ops.Mul(), call, x, -1),
    "div.Tensor": arithmetic.divide,
    "prelu.default": arithmetic.prelu,
    "softmax.int": partial(arithmetic.softmax, "softmax"),
    "log_softmax.int": partial(arithmetic.softmax, "log_softmax"),
    "max_pool2d.default": spatial.max_pool,
    "max_unpool2d.default": spatial.unpool,
    "avg_pool2d.default": spatial.avg_pool,
    "adaptive_avg_pool2d.default": spatial.adaptive_avg_pool,
    "upsample_bilinear2d.vec": partial(spatial.resize, "bilinear"),
    "upsample_nearest2d.vec": partial(spatial.resize, "nearest"),
    "_upsample_nearest_exact2d.vec": partial(spatial.resize, "nearest-exact"),
    "upsample_bicubic2d.vec": partial(spatial.resample, "bicubic", False),
    "_upsample_bicubic2d_aa.vec": partial(spatial.resample, "bicubic", True),
    "_upsample_bilinear2d_aa.vec": partial(spatial.resample, "bilinear", True),
    "pad.default": spatial.pad,
    "slice.Tensor": views.crop,
    "narrow.default": views.crop,
    **dict.fromkeys(["expand.default", "expand_as.default"], views.expand),
    **dict.fromkeys(["cat.default", "concat.default", "concatenate.default"], views.cat),
    "max_pool2d_with_indices.default[0]": spatial.max_pool,
    "adaptive_max_pool2d.default[0]": spatial.adaptive_max_pool,
}

_ACTIVATIONS: Rules = {
    **{f"{kind}.default": partial(activation, kind) for kind in _PLAIN_ACTIVATIONS},
    **dict.fromkeys(
        ["hardtanh.default", "clamp.default", "clip.default", "clamp_min.default"], arithmetic.clamp
    ),
    "clamp_max.default": lambda call, x, high: arithmetic.clamp(call, x, None, high),
    "relu6.default": lambda call, x: arithmetic.clamp(call, x, 0, 6),
    "elu.default": arithmetic.elu,
    "gelu.default": arithmetic.gelu,
}

_RESHAPES = [
    "view.default", "reshape.default", "flatten.using_ints", "unflatten.int", "unsqueeze.default",
    "squeeze.default", "squeeze.dim", "squeeze.dims", "view_as.default", "reshape_as.default",
    "alias.default", "clone.default", "contiguous.default", "detach.default",
    "to.dtype", "to.dtype_layout", "to.device", "type_as.default",
]  # fmt: skip

# These get a first value of any shape, and give a node with the result's elements in order.
ON_ANY_SHAPE: Rules = {
    **_ACTIVATIONS,
    **dict.fromkeys(_RESHAPES, views.reshape),
    **dict.fromkeys(["dropout.default", "feature_dropout.default", "alpha_dropout.default"], views.dropout),
    "mean.dim": spatial.mean,
    "amax.default": spatial.amax,
    "sum.dim_IntList": views.stacked_sum,
    "select.int": views.select,
    "permute.default": views.permute,
}

# ConvNeXt and its kin permute to N x H x W x C for these. They run on the image, and the permutes cancel.
ON_CHANNELS_LAST: Rules = _ACTIVATIONS | {
    "linear.default": layers.dense,
    "layer_norm.default": layers.channel_norm,
    "mul.Tensor": lambda call, x, scale: call.affine(x.node, scale, None) if _is_vector(x, scale) else None,
}


def lower(call: Call, source: Deferred) -> Value:
    """The value of a call that gives an FP32 tensor."""
    name, arguments = _key(source), source.arguments
    lowered: Node | Value | None = None
    if source.function is operator.getitem:
        whole, index = arguments
        name, arguments = f"{_key(whole)}[{index}]", whole.arguments
        if whole.is_call_of("split", "split_with_sizes", "chunk"):
            lowered = views.split_part(call, whole, index)
    if name == "slice.Tensor" and isinstance(x := arguments[0], Value) and x.shape == call.sides:
        return x  # a bare colon, at any rank
    if name == "mul.Tensor" and isinstance(arguments[0], Tensor):
        arguments.reverse()
    if name in ON_CHANNELS_LAST and call.rank == 4 and (image := views.channels_first(arguments[0])):
        upright = Call(call.name, tuple(call.sides[axis] for axis in views.CHANNELS_FIRST))
        if found := _node(ON_CHANNELS_LAST[name](upright, image, *arguments[1:])):
            return Value(views.channels_last(call, found), call.sides)
    if name in ON_ANY_SHAPE and isinstance(arguments[0], Value):
        lowered = ON_ANY_SHAPE[name](call, *arguments)
    elif name in ON_IMAGES and _are_images(call, arguments):
        lowered = ON_IMAGES[name](call, *(x.as_image() if isinstance(x, Value) else x for x in arguments))
    return Value(
        _node(lowered) or call.foreign(source, name in ON_ANY_SHAPE or name in ON_IMAGES), call.sides
    )


def has_rule(source: Deferred) -> bool:
    return _key(source) in ON_IMAGES


def _key(source: Deferred) -> str:
    name, _, overload = source.function.__name__.partition(".")
    return (
        f"{name.removesuffix('_')}.{overload}" if getattr(source.function, "namespace", "") == "aten" else ""
    )


def _node(lowered: Node | Value | None) -> Node | None:
    return lowered.node if isinstance(lowered, Value) else lowered


def _are_images(call: Call, arguments: list[Any]) -> bool:
    values = [x for x in arguments if isinstance(x, Value)]
    has_input = bool(values) or isinstance(arguments[0], tuple)
    return (
        has_input
        and not isinstance(arguments[0], Deferred)
        and all(x.rank in (2, 4) for x in values)
        and call.rank in (2, 4)
    )


def _is_vector(image: Value, x: Any) -> bool:
    return isinstance(x, Tensor) and x.shape == (image.node.shape.c,)
