"""Which values are stored as INT8, and the weights that read them. It is the same on every device.

Calibration gives a scale for the input of each convolution that may be quantised. The others stay wide.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fastseg.ir import Graph, Node, ops, verify
from fastseg.passes import excite, fuse
from fastseg.weights import Weights

VECTOR = 16  # channels
PAYING_CHANNELS = 128  # a line of the Hopper kernel, which costs as much when it is half full
FEWEST_CHANNELS = 64  # a narrower input would be slower than in FP16
PAYING_PRODUCTS = 2048  # for each element, past which they save more than a quantising copy costs
MOST_TERMS = 2**16  # so that no sum leaves 32 bits
LARGEST_POOL = 32  # pixels
VIEWS = (ops.Identity, ops.Resize, ops.Crop)


def layer_names(graph: Graph) -> dict[Node, str]:
    """The convolutions that may be quantised, by names that no size, batch or trace changes.

    The uses of one module share a name. That says how many they are, so none gets a scale that never saw it.
    """
    readers = graph.readers
    names = {
        node: f"{node.name} {'x'.join(map(str, node.op.weight.shape))}"
        for node in graph.nodes
        if isinstance(node.op, ops.Conv)
        and _takes_int8(node, readers)
        and node.op.weight[0].numel() <= MOST_TERMS
        for x in node.inputs
        if x.shape.c % VECTOR == 0 and x.shape.c >= FEWEST_CHANNELS and not fuse.is_pooled(x)
    }
    uses = Counter(names.values())
    return {node: name + f" {uses[name]} times" * (uses[name] > 1) for node, name in names.items()}


def quantise(graph: Graph, scales: Mapping[str, float], weights: Weights) -> Graph:
    layers = {node: scales[name] for node, name in layer_names(graph).items() if name in scales}
    readers = graph.readers
    projections = {node: node.sources[1] for node in layers if fuse.fuse_shortcut(node, readers)}
    stored, copied = _choose(graph, layers, projections)
    read = {node: scale for node in layers if (scale := (stored.get(x := node.inputs[0]) or copied.get(x)))}
    sums = {node: [node] for node in read}
    for node, projection in projections.items():
        if node in read and projection in read:
            sums[node].append(sums.pop(projection)[0])
    convs = {
        node: op
        for terms in sums.values()
        for node, op in zip(terms, rounded(terms, [read[x] for x in terms], weights), strict=True)
    }
    new: dict[Node, Node] = {}
    copies: dict[Node, Node] = {}
    for old in graph.nodes:
        node = new[old] = replace(old.reading(new), scale=stored.get(old))
        if old in convs:
            new[old] = replace(node, op=convs[old], inputs=(copies.get(old.inputs[0], node.inputs[0]),))
        if old in copied:
            copies[old] = Node(ops.Identity(), (new[old],), old.shape, old.name, scale=copied[old])
    graph = Graph(tuple(new[output] for output in graph.outputs))
    verify(graph)
    return graph


def rounded(terms: Sequence[Node], input_scales: Sequence[float], weights: Weights) -> list[ops.Conv]:
    """The convolutions of one sum, with weights such that all their products are multiples of one step."""
    convs = [term.convolutions[0] for term in terms]
    ratios = tuple(scale / input_scales[0] for scale in input_scales)

    def make() -> list[tuple[Tensor, Tensor]]:
        parts = list(zip((conv.weight for conv in convs), ratios, strict=True))
        largest = torch.stack([weight.abs().amax((1, 2, 3)) * ratio for weight, ratio in parts]).amax(0)
        step = (largest / 127).clamp(min=1e-20).view(-1, 1, 1, 1)
        return [((w / (step / r)).round_().mul_(step / r), (step / r).flatten()) for w, r in parts]

    made = weights.get(tuple(conv.weight for conv in convs), ("rounded", ratios), make)
    return [replace(conv, weight=w, scales=scales) for conv, (w, scales) in zip(convs, made, strict=True)]


def census(graph: Graph) -> tuple[int, int, float]:
    """How many layers with weights are INT8, of how many, and their share of the products."""
    products = {
        node: node.op.weight.numel() * math.prod(pixels._replace(c=1))
        for node in graph.nodes
        if isinstance(node.op, ops.Conv | ops.Deconv)
        for pixels in [node.unpooled if isinstance(node.op, ops.Conv) else node.inputs[0].shape]
    }
    integer = [count for node, count in products.items() if node.inputs[0].scale]
    return len(integer), len(products), sum(integer) / max(sum(products.values()), 1)


def _choose(
    graph: Graph, layers: Mapping[Node, float], projections: Mapping[Node, Node]
) -> tuple[dict[Node, float], dict[Node, float]]:
    """The scales of the values that are written as INT8, and of those that get an INT8 copy."""
    counts, readers = graph.readers, graph.read_by

    def can_read(node: Node, x: Node) -> bool:
        if isinstance(node.op, ops.Conv | ops.Deconv) and x is node.inputs[0]:
            return node in layers
        return _takes_int8(node, counts) or isinstance(node.op, ops.Mean | ops.Gate)

    def can_store(x: Node) -> bool:
        writes = x.shape.c % VECTOR == 0 and x not in graph.outputs and _takes_int8(x, counts)
        return writes and all(can_read(node, x) for node in readers[x])

    # A narrow projection follows the convolution whose sum it joins, or it would need a launch of its own.
    paying = {node for node in layers if node.inputs[0].shape.c >= PAYING_CHANNELS}
    paying |= {projection for node, projection in projections.items() if node in paying} & set(layers)
    stored: dict[Node, float] = {}
    copied: dict[Node, float] = {}
    for values in _sharing_a_scale(graph):
        convs = {x: [node for node in readers[x] if node in layers and node.inputs[0] is x] for x in values}
        if paying.isdisjoint(node for x in values for node in convs[x]):
            continue
        if all(map(can_store, values)):
            stored |= dict.fromkeys(values, max(layers[node] for x in values for node in convs[x]))
            continue
        for x in values:
            products = sum(_products_for_each_input(node) for node in convs[x] if node in paying)
            if products >= PAYING_PRODUCTS:
                copied[x] = max(layers[node] for node in convs[x])
    for node in reversed(graph.nodes):  # rounding commutes with a max pool, which then moves half the bytes
        if node in stored and isinstance(node.op, ops.MaxPool):
            (x,) = node.inputs
            if counts[x] == 1 and can_store(x) and not isinstance(x.op, ops.Concat | ops.Paste):
                stored[x] = stored[node]
    return stored, copied


def _sharing_a_scale(graph: Graph) -> Iterator[list[Node]]:
    """The parts of a concatenation, and a rectangle and its border, are one piece of memory."""
    groups = {node: [node] for node in graph.nodes}
    for node in graph.nodes:
        for x in node.inputs if isinstance(node.op, ops.Concat | ops.Paste) else ():
            if groups[x] is not groups[node]:
                joined = groups[x] + groups[node]
                groups |= dict.fromkeys(joined, joined)
    return (group for node, group in groups.items() if group[0] is node)


def _takes_int8(node: Node, readers: Mapping[Node, int]) -> bool:
    """Whether GPU kernels write this node's result, and read its operands, as INT8."""
    match node.op:
        case ops.Conv(groups=groups):
            return groups == 1 and not excite.fuse_product(node, readers)
        case ops.MaxPool(window):
            return math.prod(window) <= LARGEST_POOL
    return isinstance(node.op, (ops.Deconv, ops.Concat, ops.Paste, *VIEWS))


def _products_for_each_input(node: Node) -> float:
    (conv,) = node.convolutions
    return len(conv.weight) * math.prod(conv.window) / math.prod(conv.stride)
