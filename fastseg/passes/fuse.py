"""Rules that make one launch of several nodes.

The three fusions are not rules of their own. Each is what `fuse_epilogue` leaves of a pattern:

    conv-ReLU-pool       pool(relu(conv(x) + skip))
    skip-add-upsample    deconv(y) + crop(skip), or conv(x) + resize(y)
    attention-multiply   conv(x) * gate(mean(y)) + resize(y), or conv(x) * resize(map) + gate(mean(x))
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

from fastseg.ir import ANCHORS, Graph, Node, Pool, Readers, Step, ops
from fastseg.passes.fold import is_dense

MAX_GATE_CHANNELS = 256  # one block of the gate kernel holds all of its outputs
POOL_WINDOWS = (2, 4, 8)  # whole windows must fill a tile of the convolution


def fuse_gate(node: Node, readers: Readers) -> Node | None:
    """dense(mean(x)) in one launch."""
    match node:
        case Node(ops.Conv(weight, bias), (Node(ops.Mean()) as mean,)):
            if readers[mean] == 1 and is_dense(node) and node.shape.c <= MAX_GATE_CHANNELS:
                return replace(node, op=ops.Gate(weight, bias), inputs=mean.inputs)
    return None


def fuse_mask(node: Node, readers: Readers) -> Node | None:
    """mask(upsample(x)) from x, argmax(softmax(x)) as argmax(x), and sigmoid(x) > t as x > logit(t)."""
    match node:
        case Node(ops.Mask(upsample=None) as mask, (x,), shape):
            match x.op:
                case ops.Resize():
                    return replace(node, op=replace(mask, upsample=x.op), inputs=x.inputs)
                # A resized mask blends four deconvolved pixels into each of its own. Past that much work,
                # the deconvolution's output is the coarse one, and is better stored.
                case ops.Deconv() if mask.size == shape.hw or 4 * math.prod(shape.hw) <= math.prod(mask.size):
                    return replace(node, op=replace(mask, upsample=x.op), inputs=x.inputs)
                case ops.AcrossChannels("softmax" | "log_softmax") if mask.threshold is None:
                    return replace(node, inputs=x.inputs) if mask.size == shape.hw else None
                case ops.Activation("sigmoid") if mask.threshold is not None and mask.size == shape.hw:
                    if 0 < mask.threshold < 1:
                        return replace(
                            node, op=replace(mask, threshold=logit(mask.threshold)), inputs=x.inputs
                        )
    return None


def fuse_epilogue(node: Node, readers: Readers) -> Node | None:
    """An add, a product or an activation runs in the kernel that makes one of its inputs."""
    if not isinstance(node.op, ops.Add | ops.Mul | ops.Activation):
        return None

    def can_carry(x: Node) -> bool:
        in_order = x.pool is None or (isinstance(node.op, ops.Activation) and node.op.rises)
        return isinstance(x.op, ANCHORS) and readers[x] == 1 and x.shape == node.shape and in_order

    # A bare view is the worst carrier, because the other input's kernel can read through it for nothing.
    x, *others = sorted(
        node.inputs, key=lambda x: (not can_carry(x), _is_view(x), not isinstance(x.op, ops.Deconv))
    )
    carrier = x if can_carry(x) else Node(ops.Identity(), (x,), node.shape, node.name)
    step = _step(node.op, others[0], node) if others else Step(node.op)
    return replace(carrier, epilogue=(*carrier.epilogue, step))


def fuse_pool(node: Node, readers: Readers) -> Node | None:
    """A max pool whose windows do not overlap runs on the convolution's tile."""
    fused = fuse_any_pool(node, readers)
    return (
        fused
        if fused and fused.pool and not fused.pool.overlaps and fused.pool.window in POOL_WINDOWS
        else None
    )


def fuse_any_pool(node: Node, readers: Readers) -> Node | None:
    """So does any square pool, such as a ResNet stem's, on a kernel whose tiles can overlap."""
    match node:
        case Node(ops.MaxPool(window, stride, padding), (Node(ops.Conv(), pool=None) as conv,)):
            pool = Pool(window[0], stride[0], padding[0], conv.shape.hw)
            if readers[conv] == 1 and pool.op == node.op and conv.scale in (None, node.scale):
                return replace(conv, shape=node.shape, pool=pool, scale=node.scale)
    return None


def fuse_shortcut(node: Node, readers: Readers) -> Node | None:
    """conv(x) + conv1x1(y) is one sum, so the projection of y is never stored."""
    match node:
        case Node(ops.Conv(), epilogue=(Step(ops.Add(), Node(ops.Conv() as op) as skip, None), *rest)):
            plain = not (skip.epilogue or skip.pool or skip.scale) and skip.shape == node.unpooled
            if plain and readers[skip] == 1 and (op.window, op.padding, op.groups) == ((1, 1), (0, 0), 1):
                fused = replace(node, epilogue=(Step(ops.Add(), skip.inputs[0], op), *rest))
                return fused if _is_one_sum(fused) else None
    return None


def fuse_means(graph: Graph, adds_up_its_tiles: Callable[[Node], bool]) -> Graph:
    """mean(conv(x)) = mean(cells(conv(x))), which reads a 64th of the pixels."""

    @functools.cache
    def cells(x: Node) -> Node:
        size = math.ceil(x.shape.h / ops.Cells.side), math.ceil(x.shape.w / ops.Cells.side)
        return Node(ops.Cells(), (x,), x.shape.at(size), x.name)

    def rule(node: Node, readers: Readers) -> Node | None:
        match node:
            case Node(ops.Mean() | ops.Gate(), (Node(ops.Conv(), pool=None) as x,)) if adds_up_its_tiles(x):
                return replace(node, inputs=(cells(x),))
        return None

    return graph.rewrite(rule)


def logit(probability: float) -> float:
    return math.log(probability / (1 - probability))


def _is_one_sum(node: Node) -> bool:
    """Whether both terms are wide, or are whole numbers of the same step."""
    terms = zip(node.convolutions, node.sources, strict=False)
    first, second = (
        conv.scales * x.scale if x.scale and conv.scales is not None else None for conv, x in terms
    )
    return first is second if first is None or second is None else first.allclose(second, 1e-6, 0)


def _is_view(x: Node) -> bool:
    return isinstance(x.op, ops.Resize | ops.Crop) and not x.epilogue


def is_pooled(x: Node) -> bool:
    """Whether it is one pixel at every size of the image."""
    while isinstance(x.op, ops.Conv | ops.Identity) and x.shape.hw == (1, 1):
        x = x.inputs[0]
    return isinstance(x.op, ops.Mean | ops.Gate)


def _step(op: ops.Add | ops.Mul | ops.Activation, operand: Node, node: Node) -> Step:
    if (
        isinstance(operand.op, ops.Resize | ops.Crop)
        and _is_view(operand)
        and operand.shape.hw == node.shape.hw
    ):
        (source,) = operand.inputs
        broadcast = isinstance(operand.op, ops.Resize) and is_pooled(source)
        return Step(op, source, None if broadcast else operand.op)
    return Step(op, operand)
