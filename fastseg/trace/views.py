"""Rules for ops that only rearrange a tensor."""

import functools
import operator
from typing import Any

import torch
from torch import Tensor

from fastseg.ir import Formula, Node, Shape, Size, ops
from fastseg.trace.values import Call, Deferred, Value, are_constant

aten = torch.ops.aten
CHANNELS_LAST, CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def reshape(call: Call, x: Value, *_: Any) -> Node:
    return x.node


def dropout(call: Call, x: Value, probability: float, training: bool) -> Node | None:
    return None if training else x.node


def crop(call: Call, x: Value, dim: int, start: Size, end: Size, step: Size = 1) -> Node | None:
    axis = dim % x.rank
    if step != 1 or isinstance(start, Tensor | Deferred):
        return None
    if axis < 2 and call.shape[axis] == x.node.shape[axis] and start in (None, 0):
        return x.node
    first = Formula("slice_start", (start, x.node.shape[axis]))
    if axis == 1:
        return call.node(ops.Channels(first), x.node) if are_constant(call.shape.c) else None
    return call.node(ops.Crop((first, 0) if axis == 2 else (0, first)), x.node) if axis else None


def expand(call: Call, x: Any, *_: Any) -> Node | None:
    """Over the pixels alone, it is a resize, which the next op can read through."""
    if not isinstance(x, Value) or (x.rank, call.rank) != (4, 4) or x.shape[:2] != call.sides[:2]:
        return None
    return call.node(ops.Resize("nearest", call.shape.hw), x.node)


def unexpanded(x: Any) -> Any:
    """The value of the same rank from which PyTorch would expand this one, or else this one."""
    match x:
        case Value(
            Node(ops.Foreign((ops.Call(aten.expand.default | aten.expand_as.default, (source, _)),))) as node
        ):
            if isinstance(source, ops.Argument) and len(source.shape) == x.rank and node.shape == x.shape:
                return Value(node.inputs[source.index], source.shape).as_image()
    return x


def select(call: Call, x: Value, dim: int, index: Size) -> Node | None:
    if x.rank != 4 or dim % 4 != 1:
        return None
    return crop(call, x.as_image(), 1, index, None)  # N x H x W is held as one channel


def split_part(call: Call, split: Deferred, index: int) -> Node | None:
    x, sizes, dim = split.arguments
    if not isinstance(x, Value) or x.rank != 4 or dim % 4 != 1 or not are_constant(x.shape[1]):
        return None
    if not are_constant(*(sizes if isinstance(sizes, tuple) else (sizes,))):
        return None
    starts = split.function(torch.arange(x.shape[1]), sizes)
    return crop(call, x.as_image(), 1, int(starts[index][0]), None)


def cat(call: Call, parts: Any, dim: int) -> Node | None:
    filled = [x for x in parts if 0 not in x.shape]  # an encoder's missing level has no channels
    if dim % call.rank != 1 or not filled or not all(isinstance(x, Value | Tensor) for x in filled):
        return None
    nodes = (x.as_image().node if isinstance(x, Value) else call.constant(x) for x in filled)
    return call.node(ops.Concat(), *nodes)


def stacked_sum(call: Call, x: Value, dims: Any, *_: Any) -> Node | None:
    """sum(stack(parts), 0), by which an FPN merges its levels."""
    match x.node.op:
        case ops.Foreign((ops.Call(aten.stack.default, (parts,) | (parts, 0), ()),)) if dims == (0,):
            if x.rank == 5 and all(isinstance(part, ops.Argument) for part in parts):
                terms = [Value(x.node.inputs[part.index], part.shape) for part in parts]
                if x.shape[1:] == terms[0].shape:
                    image = Call(call.name, terms[0].shape)
                    nodes = (term.as_image().node for term in terms)
                    return functools.reduce(lambda a, b: image.node(ops.Add(), a, b), nodes)
    return None


def permute(call: Call, x: Value, order: tuple[int, ...]) -> Node | None:
    image = channels_first(x)
    return image.node if image and tuple(order) == CHANNELS_FIRST else None


def channels_first(x: Any) -> Value | None:
    """The image of which this value is the N x H x W x C form, if it is one."""
    match x:
        case Value(Node(ops.Foreign((ops.Call(aten.permute.default, (source, order)),)), (image,), shape)):
            if order == CHANNELS_LAST and shape == x.shape:
                return Value(image, source.shape).as_image()
    return None


def channels_last(call: Call, image: Node) -> Node:
    return call.foreign(Deferred(aten.permute.default, (Value(image, image.shape), CHANNELS_LAST), ()), True)


def argmax(call: Deferred) -> Node | None:
    """A model's own mask. Only an output may be one, because no other op reads integers."""
    match call:
        case Deferred(operator.getitem, (Deferred(aten.max.dim) as best, 1)):
            x, dim, _ = best.arguments
        case Deferred(aten.argmax.default):
            x, dim, _ = call.arguments
        case _:
            return None
    if not isinstance(x, Value) or x.rank not in (2, 4) or dim is None or dim % x.rank != 1:
        return None
    scores = x.as_image().node
    n, classes, *size = scores.shape
    return Node(ops.Mask(classes, tuple(size)), (scores,), Shape(n, 1, *size), "argmax")
