"""Rules that remove a node by changing the numbers of its neighbour."""

from dataclasses import replace

from fastseg import reference
from fastseg.ir import Node, Pair, Readers, ops


def fold_constant(node: Node, readers: Readers) -> Node | None:
    """conv(x, w, b) * s = conv(x, w * s, b * s) and conv(x, w, b) + t = conv(x, w, b + t), per channel.

    BatchNorm is traced as such a product and sum.
    """
    match node:
        case Node(
            ops.Add() | ops.Mul(),
            (Node(ops.Conv() | ops.Deconv() as op) as conv, Node(ops.Constant(value))),
        ) if readers[conv] == 1 and value.shape in [(1, 1, 1, 1), (1, conv.shape.c, 1, 1)]:
            if isinstance(node.op, ops.Add):
                return replace(conv, op=replace(op, bias=op.bias + value.flatten()))
            weight = op.weight * value.view(-1, 1, 1, 1)
            return replace(conv, op=replace(op, weight=weight, bias=op.bias * value.flatten()))
    return None


def drop_identity(node: Node, readers: Readers) -> Node | None:
    """A crop, resize, mean, reshape or concatenation that keeps the shape keeps the values."""
    match node:
        case Node(ops.Crop((0, 0)) | ops.Mean() | ops.Reshape() | ops.Concat() | ops.Channels(), (x,), shape):
            return x if x.shape == shape else None
        case Node(ops.Resample("area"), (x,), shape) if x.shape == shape:
            return x
        case Node(ops.Resize(size=size, scale_factor=None | (1, 1)), (x,), shape):
            return x if x.shape == shape and size == shape.hw else None
    return None


def fold_sizes(node: Node, readers: Readers) -> Node | None:
    """What depends on the input's size alone, such as a grid of positions, is computed once."""
    if isinstance(node.op, ops.Input | ops.Constant | ops.Mask):
        return None
    values = {x: x.op.value for x in node.sources if isinstance(x.op, ops.Constant)}
    if any(x not in values for x in node.sources):
        return None
    return replace(node, op=ops.Constant(reference.evaluate(node, values).contiguous()), inputs=())


def fold_mean(node: Node, readers: Readers) -> Node | None:
    """An average pool over the whole image is its mean."""
    match node:
        case Node(ops.AvgPool(window, padding=(0, 0)), (x,), shape) if (window, shape.hw) == (
            x.shape.hw,
            (1, 1),
        ):
            return replace(node, op=ops.Mean())
    return None


def fold_products(node: Node, readers: Readers) -> Node | None:
    """x * sigmoid(x) = silu(x), and x * a + x * b = (a + b) * x, as in scSE attention."""
    match node:
        case Node(
            ops.Mul(),
            (x, Node(ops.Activation("sigmoid"), (same,))) | (Node(ops.Activation("sigmoid"), (same,)), x),
        ):
            return replace(node, op=ops.Activation("silu"), inputs=(x,)) if same is x else None
        case Node(ops.Add(), (Node(ops.Mul(), (x, a)) as left, Node(ops.Mul(), (same, b)) as right), shape):
            spans = tuple(map(max, a.shape, b.shape)) == shape
            if same is x and spans and readers[left] == readers[right] == 1:
                return replace(node, op=ops.Mul(), inputs=(replace(node, inputs=(a, b)), x))
    return None


def fold_padding(node: Node, readers: Readers) -> Node | None:
    """conv(pad(x)) is a convolution with more padding. A crop folds too if no window leaves it."""
    match node:
        case Node(ops.Conv() as op, (Node(ops.Crop(origin), (x,)) as crop,)):
            for axis in (0, 1):
                reach = op.reach(axis, node.shape.hw[axis]) - op.padding[axis]
                size = crop.shape.hw[axis]
                cut_before, cut_after = origin[axis] > 0, origin[axis] + size < x.shape.hw[axis]
                if (cut_before and op.padding[axis] > 0) or (cut_after and reach > size):
                    return None
            return replace(node, op=replace(op, padding=_moved(op.padding, origin, (-1, -1))), inputs=(x,))
    return None


def fold_crop(node: Node, readers: Readers) -> Node | None:
    """crop(f(x)) computes only the pixels that are kept."""
    match node:
        case Node(ops.Crop(origin), (x,), shape) if readers[x] == 1:
            if not all(0 <= origin[axis] <= x.shape.hw[axis] - shape.hw[axis] for axis in (0, 1)):
                return None
            match x.op:
                case ops.Conv(stride=(down, across), padding=padding):
                    op: ops.Op = replace(x.op, padding=_moved(padding, origin, (-down, -across)))
                case ops.Deconv(padding=padding):
                    op = replace(x.op, padding=_moved(padding, origin))
                case ops.Resize() | ops.Crop():
                    op = replace(x.op, origin=_moved(x.op.origin, origin))
                case _:
                    return None
            return replace(x, op=op, shape=shape)
    return None


def fold_flatten(node: Node, readers: Readers) -> Node | None:
    """dense(flatten(x)) is a convolution as large as x."""
    match node:
        case Node(ops.Conv(weight, bias), (Node(ops.Reshape(), (x,)),)) if (
            is_dense(node) and x.shape.n == node.shape.n
        ):
            return replace(node, op=ops.Conv(weight.view(-1, *x.shape[1:]), bias), inputs=(x,))
    return None


def is_dense(node: Node) -> bool:
    """Whether the node is a plain matrix product on a value of one pixel."""
    match node:
        case Node(ops.Conv(weight, padding=(0, 0), groups=1), (x,), shape):
            return x.shape.hw == shape.hw == weight.shape[2:] == (1, 1)
    return False


def _moved(start: Pair, by: Pair, times: Pair = (1, 1)) -> Pair:
    return start[0] + by[0] * times[0], start[1] + by[1] * times[1]
