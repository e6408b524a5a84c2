"""Checks a static graph, so that a faulty pass fails here and not as a stray write on a GPU."""

import math
from collections.abc import Iterator

from fastseg.ir import ops
from fastseg.ir.graph import Graph, Node
from fastseg.ir.printer import describe
from fastseg.ir.sizes import Shape

# The ops whose kernels apply an epilogue.
ANCHORS = (
    ops.Conv, ops.Deconv, ops.Gate, ops.Mean, ops.Resize, ops.Crop, ops.Identity,
    ops.AvgPool, ops.Resample, ops.Extend, ops.GroupNorm, ops.AcrossChannels, ops.Project,
)  # fmt: skip


def verify(graph: Graph) -> None:
    if not 0 < len(graph.inputs) == sum(isinstance(node.op, ops.Input) for node in graph.nodes):
        raise AssertionError("a graph has inputs, each with an index of its own")
    for node in graph.nodes:
        for holds, rule in _conditions(node):
            if not holds:
                raise AssertionError(f"{node.name} ({describe(node)}, {node.shape}): {rule}")


def _broadcasts(shape: Shape, to: Shape) -> bool:
    return all(side in (1, wanted) for side, wanted in zip(shape, to, strict=True))


def _conditions(node: Node) -> Iterator[tuple[bool, str]]:
    op, shape, inputs = node.op, node.unpooled, [x.shape for x in node.inputs]
    yield all(type(side) is int and side > 0 for side in shape), "sizes must be positive integers"
    arity = {ops.Input: 0, ops.Constant: 0, ops.Add: 2, ops.Mul: 2, ops.Unpool: 2, ops.Project: 2}
    arity |= dict.fromkeys([ops.Concat, ops.Foreign, ops.Region], len(inputs))
    yield len(inputs) == arity.get(type(op), 1), "wrong number of inputs"
    yield _fits(op, inputs, shape), f"the shape does not follow from {', '.join(map(str, inputs))}"
    yield not node.epilogue or isinstance(op, ANCHORS), "this op takes no epilogue"
    for step in node.epilogue:
        yield isinstance(step.op, ops.Activation) == (step.operand is None), "only Add and Mul have operands"
        if step.operand:
            seen = step.operand.shape.at(shape.hw) if step.view else step.operand.shape
            if isinstance(step.view, ops.Conv):
                yield (
                    step is node.shortcut and isinstance(op, ops.Conv),
                    "a shortcut joins a convolution's sum",
                )
                yield _fits(step.view, [step.operand.shape], shape), "the shortcut has the wrong channels"
                continue
            yield _broadcasts(seen, shape), f"the operand {seen} does not broadcast"
    terms = list(zip(node.convolutions, node.sources, strict=False))
    integer = {value is not None for conv, x in terms for value in (conv.scales, x.scale)}
    yield len(integer) < 2, "a sum's weights and inputs are all INT8, or none is"
    yield node.scale is None or shape.c % 16 == 0, "INT8 values are whole vectors of 16 channels"
    if node.pool:
        yield isinstance(op, ops.Conv), "only a convolution takes a pool"
        for pooled, size in zip(node.shape.hw, shape.hw, strict=True):
            yield (pooled - 1) * node.pool.stride - node.pool.padding < size, "a pool window is empty"


def _fits(op: ops.Op, inputs: list[Shape], shape: Shape) -> bool:
    match op, inputs:
        case ops.Constant(value), _:
            return tuple(value.shape) == shape
        case ops.Gate(weight, _, (_, second)), [x]:
            return x.c == weight.shape[1] and _fits(second, [x._replace(c=len(weight))], shape)
        case ops.Project(conv), [x, gate]:
            return gate == x.at((1, 1)) and x.hw == shape.hw and _fits(conv, [x], shape)
        case ops.Conv(weight, bias) | ops.Deconv(weight, bias) | ops.Gate(weight, bias), [x]:
            groups = op.groups if isinstance(op, ops.Conv) else 1
            return (x.n, x.c, shape.c, shape.c) == (shape.n, weight.shape[1] * groups, len(weight), len(bias))
        case ops.Add() | ops.Mul() | ops.Identity(), _:
            return all(_broadcasts(x, shape) for x in inputs)
        case ops.Activation() | ops.AcrossChannels(), [x]:
            return x == shape
        case ops.GroupNorm(groups), [x]:
            return x == shape and x.c % groups == 0
        case ops.Concat(), _:
            return sum(x.c for x in inputs) == shape.c and all(x._replace(c=shape.c) == shape for x in inputs)
        case ops.Channels(start), [x]:
            return 0 <= start <= x.c - shape.c and x._replace(c=shape.c) == shape
        case ops.Unpool(), [x, winners]:
            return x == winners and x[:2] == shape[:2]
        case ops.Mean(), [x]:
            return x.at((1, 1)) == shape
        case ops.Reshape(), [x]:
            return math.prod(shape) == math.prod(x)
        case ops.Resize(size=size, origin=origin), [x]:
            inside = all(0 <= o <= full - part for o, full, part in zip(origin, size, shape.hw, strict=True))
            return inside and x[:2] == shape[:2]
        case ops.Normalise(gain=gain, pairing=pairing, yuv=yuv), [x]:
            holds_frame = (x.c, x.hw, len(gain)) == (1, yuv.packed, 3) if yuv else x.c == len(gain)
            return holds_frame and shape[:2] == (x.n, 8 if pairing else len(gain))
        case ops.Cells(side=side), [x]:
            return shape == x.at((math.ceil(x.h / side), math.ceil(x.w / side)))
        case ops.Paste(origin, _, rows, columns), [x]:
            inside = all(0 <= o <= full - part for o, full, part in zip(origin, shape.hw, x.hw, strict=True))
            return inside and shape == x.at((len(rows), len(columns)))
        case ops.Region(graph), _:
            return [graph.inputs[i].shape for i in range(len(inputs))] == inputs and graph.outputs[
                0
            ].shape == shape
        case ops.Pyramid(graph), [x]:
            return (graph.input.shape, graph.outputs[0].shape) == (x, shape)
        case ops.Crop() | ops.MaxPool() | ops.AvgPool() | ops.Resample() | ops.Extend() | ops.Winners(), [x]:
            return x[:2] == shape[:2]
        case ops.Mask(classes, _, threshold), [x]:
            return shape[:2] == (x.n, 1 if threshold is None else classes)
    return True
