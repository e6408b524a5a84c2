"""What each op means, in plain FP32 torch on N x C x H x W tensors: the oracle for passes and kernels."""

import math
from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from fastseg import foreign
from fastseg.ir import Graph, Node, Pair, Shape, Step, Yuv, ops


def evaluate(node: Node, values: Mapping[Node, Tensor]) -> Tensor:
    y = apply(node.op, [values[x] for x in node.inputs], node.unpooled)
    for step in node.epilogue:
        y = apply(step.op, [y, operand(step, values, node.unpooled)] if step.operand else [y], node.unpooled)
    y = pool(node, y)
    return y if node.scale is None else levels(y, node.scale) * node.scale


def levels(y: Tensor, scale: float) -> Tensor:
    """What INT8 holds of a value, still as floats. Ties go to the even level."""
    return (y * (1 / scale)).round_().clamp_(-127, 127)


def run(graph: Graph, *inputs: Tensor, compute: Callable[..., Tensor] = evaluate) -> list[Tensor]:
    """Each value is freed after its last use."""
    values: dict[Node, Tensor] = {}
    results: dict[Node, list[Tensor]] = {}
    unread = graph.readers
    for node in graph.nodes:
        match node.op:
            case ops.Input(index=index):
                values[node] = inputs[index]
            case ops.Region(inner):
                results[node] = run(inner, *(values[x] for x in node.inputs))
                values[node] = results[node][0]
            case ops.Result(index):
                values[node] = results[node.inputs[0]][index]
            case _:
                values[node] = compute(node, values)
        for source in node.sources:
            unread[source] -= 1
            if not unread[source]:
                del values[source]
    return [values[output] for output in graph.outputs]


def operand(step: Step, values: Mapping[Node, Tensor], shape: Shape) -> Tensor:
    """What an epilogue's step adds to, or multiplies with, a result of this shape."""
    assert step.operand
    return apply(step.view, [values[step.operand]], shape) if step.view else values[step.operand]


def pool(node: Node, y: Tensor) -> Tensor:
    return apply(node.pool.op, [y], node.shape) if node.pool else y


def apply(op: ops.Op, inputs: list[Tensor], shape: Shape) -> Tensor:
    match op, inputs:
        case ops.Constant(value), []:
            return value
        case ops.Conv(), [x]:
            x, padding = padded(x, op, shape.hw)
            return _convolve(x, op.weight, op.bias, op.stride, padding, op.dilation, groups=op.groups)
        case ops.Deconv(weight, bias, stride, padding), [x]:
            full = _convolve(x, weight.transpose(0, 1), None, stride, transposed=True)
            return _window(full, padding, shape.hw) + bias[:, None, None]
        case ops.MaxPool(window, stride, _, dilation), [x]:
            x, padding = padded(x, op, shape.hw, -math.inf)
            return F.max_pool2d(x, window, stride, padding, dilation)
        case ops.AvgPool(window, stride, padding, count_padding, ceil_mode), [x]:
            return F.avg_pool2d(x, window, stride, padding, ceil_mode, count_padding)
        case ops.Winners(), [x]:
            return _winners(x, op, shape)
        case ops.Unpool(), [x, winners]:
            return _unpool(x, winners.long(), op, shape)
        case ops.Resample(mode, align_corners, factors, antialias), [x]:
            aligned = None if mode == "area" else align_corners
            return F.interpolate(
                x, None if factors else shape.hw, factors, mode, aligned, antialias=antialias
            )
        case ops.Extend(mode, (top, left)), [x]:
            return F.pad(x, (left, shape.w - x.shape[3] - left, top, shape.h - x.shape[2] - top), mode)
        case ops.Concat(), _:
            return torch.cat(inputs, 1)
        case ops.Channels(start), [x]:
            return x.narrow(1, start, shape.c)
        case ops.GroupNorm(groups, eps), [x]:
            return torch.group_norm(x.contiguous(), groups, eps=eps)
        case ops.AcrossChannels("layer_norm", eps), [x]:
            return F.layer_norm(x.movedim(1, 3), (shape.c,), eps=eps).movedim(3, 1)
        case ops.AcrossChannels(kind), [x]:
            return getattr(x, kind)(1)
        case ops.Mean(), [x]:
            return x.mean((2, 3), keepdim=True)
        case ops.Gate(weight, bias, excite), [x]:
            y = _convolve(x.mean((2, 3), keepdim=True), weight, bias)
            return apply(excite[1], [apply(excite[0], [y], shape)], shape) if excite else y
        case ops.Project(conv), [x, gate]:
            return apply(conv, [x * gate], shape)
        case ops.Resize(), [x]:
            return _window(_resize(x, op), op.origin, shape.hw)
        case ops.Crop(origin), [x]:
            return _window(x, origin, shape.hw)
        case ops.Reshape(), [x]:
            return x.reshape(shape)
        case ops.Identity(), [x]:
            return x.expand(shape)
        case ops.Add(), [a, b]:
            return a + b
        case ops.Mul(), [a, b]:
            return a * b
        case ops.Activation("clamp", bounds), [x]:
            return x.clamp(*bounds)
        case ops.Activation("leaky_relu" | "elu" as kind, (slope, _)), [x]:
            return getattr(F, kind)(x, slope)
        case ops.Activation("gelu_tanh"), [x]:
            return F.gelu(x, approximate="tanh")
        case ops.Activation(kind), [x]:
            return getattr(F, kind)(x)
        case ops.Cells(side=side), [x]:
            sums = F.avg_pool2d(
                _window(x, (0, 0), (side * shape.h, side * shape.w)), side, divisor_override=1
            )
            return sums * (shape.h * shape.w / (x.shape[2] * x.shape[3]))
        case ops.Paste((top, left)), [x]:
            y = background(op, op.table).repeat(shape.n, 1, 1, 1)
            y[:, :, top : top + x.shape[2], left : left + x.shape[3]] = x
            return y
        case ops.Pyramid(graph), [x]:
            return run(graph, x)[0]
        case ops.Normalise(pairing=ops.Pairing(every, (top, left))), [frame]:
            x = F.pad(_normalise(frame, op), (0, 0, 0, 0, 0, 4 - len(op.gain)))
            rows = (_window(x, (down - top, -left), (every * shape.h, shape.w)) for down in (0, 1))
            return torch.cat([row[:, :, ::every] for row in rows], 1)
        case ops.Normalise(), [frame]:
            return _window(_normalise(frame, op), (0, 0), shape.hw)
        case ops.Mask(threshold=threshold), [x]:
            scores = mask_scores(op, x, shape)
            return (scores.argmax(1, keepdim=True) if threshold is None else scores > threshold).to(op.dtype)
        case ops.Foreign(), _:
            return foreign.run(op, inputs).reshape(shape)
    raise AssertionError(f"{type(op).__name__} on {len(inputs)} inputs has no meaning")


def background(op: ops.Paste, table: Tensor) -> Tensor:
    """`table` is the op's, on any device and in any precision."""
    return table[:, :, op.rows][:, :, :, op.columns]


def mask_scores(op: ops.Mask, x: Tensor, shape: Shape) -> Tensor:
    scores = apply(op.upsample or ops.Crop(), [x], shape.at(op.size))
    return F.interpolate(scores, shape.hw, mode="bilinear", align_corners=False)


def _window(x: Tensor, origin: Pair, size: Pair, fill: float = 0.0) -> Tensor:
    (top, left), (height, width) = origin, size
    margins = [-left, left + width - x.shape[3], -top, top + height - x.shape[2]]
    if max(margins) > 0:
        x = F.pad(x, [max(margin, 0) for margin in margins], value=fill)
    return x.narrow(2, max(top, 0), height).narrow(3, max(left, 0), width)


def _winners(x: Tensor, op: ops.Winners, shape: Shape) -> Tensor:
    (rows, columns), (down, across) = op.window, op.stride
    x = _window(x, (-op.padding[0], -op.padding[1]), (op.reach(0, shape.h), op.reach(1, shape.w)), -math.inf)
    return x.unfold(2, rows, down).unfold(3, columns, across).flatten(4).argmax(4).float()


def _unpool(x: Tensor, winners: Tensor, op: ops.Unpool, shape: Shape) -> Tensor:
    top, left = (
        torch.arange(x.shape[2 + axis], device=x.device) * op.pool.stride[axis] - op.pool.padding[axis]
        for axis in (0, 1)
    )
    rows, columns = top[:, None] + winners // op.pool.window[1], left + winners % op.pool.window[1]
    pixels = shape.h * shape.w
    kept = (rows >= 0) & (columns >= 0) & (rows < op.size[0]) & (columns < op.size[1])
    offsets = torch.where(kept, rows * op.size[1] + columns, pixels).clamp(max=pixels)
    return (
        x.new_zeros(*shape[:2], pixels + 1).scatter(2, offsets.flatten(2), x.flatten(2))[..., :-1].view(shape)
    )


def padded(x: Tensor, op: ops.Conv | ops.MaxPool, out: Pair, fill: float = 0.0) -> tuple[Tensor, Pair]:
    """An input, and a padding for both of its sides as torch wants it, that give `out` windows."""
    spare = [x.shape[2 + axis] + 2 * op.padding[axis] - op.reach(axis, out[axis]) for axis in (0, 1)]
    if all(op.padding[axis] >= 0 and 0 <= spare[axis] < op.stride[axis] for axis in (0, 1)):
        return x, op.padding
    reach = op.reach(0, out[0]), op.reach(1, out[1])
    return _window(x, (-op.padding[0], -op.padding[1]), reach, fill), (0, 0)


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Pair = (1, 1),
    padding: Pair = (0, 0),
    dilation: Pair = (1, 1),
    transposed: bool = False,
    groups: int = 1,
) -> Tensor:
    # This form takes "no TF32" as its last argument; the public ones read a flag that all threads share.
    # "Deterministic" keeps cuDNN's untimed choice for this call out of the plans that other code looks up.
    geometry = (stride, padding, dilation, transposed, (0, 0), groups)
    return torch._convolution(x, weight, bias, *geometry, False, True, True, False)


def _resize(x: Tensor, op: ops.Resize) -> Tensor:
    size = None if op.scale_factor else op.size
    return F.interpolate(
        x, size, op.scale_factor, op.mode, op.align_corners if op.mode == "bilinear" else None
    )


def rgb(packed: Tensor, yuv: Yuv) -> Tensor:
    """N x 3 x H x W integers, upright."""
    samples, colours = packed.flatten(1).int(), yuv.colours
    pixels, cells = math.prod(yuv.size), math.prod(yuv.chroma_size)
    light = colours.luma * (samples[:, :pixels].unflatten(1, yuv.size) - colours.black) + 2 ** (
        colours.shift - 1
    )
    chroma = samples[:, pixels : pixels + 2 * cells] - colours.grey
    chroma = chroma.unflatten(1, (cells, 2)).mT if yuv.interleaved else chroma.unflatten(1, (2, cells))
    rows, columns = (
        (torch.arange(side, device=packed.device) >> halvings).clamp(max=stored - 1)
        for side, halvings, stored in zip(yuv.size, yuv.halvings, yuv.chroma_size, strict=True)
    )
    u, v = chroma.unflatten(2, yuv.chroma_size)[:, :, rows][..., columns].unbind(1)
    tints = colours.red_v * v, colours.green_u * u + colours.green_v * v, colours.blue_u * u
    picture = ((light[:, None] + torch.stack(tints, 1)) >> colours.shift).clamp(0, 255)
    transposed, *flips = yuv.orientation
    return (picture.mT if transposed else picture).flip([2 + axis for axis in (0, 1) if flips[axis]])


def _normalise(frame: Tensor, op: ops.Normalise) -> Tensor:
    frame = rgb(frame, op.yuv) if op.yuv else frame
    x = F.interpolate(frame.float(), op.size, mode="bilinear", align_corners=False, antialias=op.antialias)
    channels = list(x.split(1, dim=1))
    if op.swap_red_and_blue:
        channels[0], channels[2] = channels[2], channels[0]
    return torch.cat(
        [c * gain + offset for c, gain, offset in zip(channels, op.gain, op.offset, strict=True)], 1
    )
