"""Groups the nodes that TensorRT or PyTorch runs into as few launches as their order allows."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from fastseg.ir import Graph, Node, Shape, ops, reshaped, verify
from fastseg.ir.parts import cut_out
from fastseg.plan.choice import Backends

# The convolutions that a region takes in rather than end. TensorRT fuses its own, and each region costs it
# a build. PyTorch's are not fused.
MOST_CONVOLUTIONS = {"torch": 0, "tensorrt": 1}


def gather(graph: Graph, backends: Backends) -> Graph:
    choices = {node: backends.place(node) for node in graph.nodes if node.has_launch}
    places = {
        node: backend.name for node, (backend, _) in choices.items() if backend.name in MOST_CONVOLUTIONS
    }
    if not places:
        return graph
    for node in places:  # a reshape is worth no engine
        if isinstance(node.op, ops.Reshape) and places.get(node.inputs[0]) == "torch":
            places[node] = "torch"
    causes = {node: cause for node, (_, cause) in choices.items() if cause}
    readers = graph.read_by
    # A node whose launch also writes cells or a paste stays where it is.
    written = (node for node in graph.nodes if isinstance(node.op, ops.Cells | ops.Paste))
    tied = {x for node in written for x in (node, *node.inputs)}
    tied |= {node for node in graph.nodes if isinstance(node.op, ops.Pyramid | ops.Normalise | ops.Mask)}
    for name, most in MOST_CONVOLUTIONS.items():
        ends = {node for node, place in places.items() if place == name}
        free = [node for node in graph.nodes if node.inputs and node not in tied and node not in places]
        if name == "tensorrt" and ends:
            free = [node for node in free if not backends.tensorrt_refusal(node)]
        places |= dict.fromkeys(_between(ends, free, readers, most), name)
    graph = _joined(graph, places, causes, readers)
    verify(graph)
    return graph


def _between(
    ends: Collection[Node], free: Sequence[Node], readers: Mapping[Node, list[Node]], most: int
) -> list[Node]:
    """Those of `free` that lie on a path from one end to another with at most `most` convolutions."""
    before: dict[Node, float] = defaultdict(lambda: math.inf, dict.fromkeys(ends, 0))
    after = before.copy()
    for node in free:
        before[node] = _is_heavy(node) + min(before[x] for x in node.sources)
    for node in reversed(free):
        after[node] = _is_heavy(node) + min((after[x] for x in readers[node]), default=math.inf)
    return [node for node in free if before[node] + after[node] - _is_heavy(node) <= most]


def _is_heavy(node: Node) -> bool:
    return isinstance(node.op, ops.Conv | ops.Deconv | ops.Project)


def _turns(graph: Graph, places: Mapping[Node, str]) -> Iterable[list[Node]]:
    """Our kernels and the libraries take turns, and each node runs at its backend's first chance."""
    order = [None, *MOST_CONVOLUTIONS]
    turn: dict[Node, int] = {}
    nodes = defaultdict(list)
    for node in graph.nodes:
        ready = max((turn[source] for source in node.sources), default=0)
        turn[node] = ready + (order.index(places.get(node)) - ready) % len(order)
        nodes[turn[node]].append(node)
    return (nodes[i] for i in sorted(nodes))


def _joined(
    graph: Graph, places: Mapping[Node, str], causes: Mapping[Node, str], readers: Mapping[Node, list[Node]]
) -> Graph:
    new: dict[Node, Node] = {}
    returned = set(graph.outputs)
    for nodes in _turns(graph, places):
        if nodes[0] not in places:
            for node in nodes:
                new[node] = node.reading(new)
            continue
        inside = set(nodes)
        outputs = [node for node in nodes if node in returned or not inside.issuperset(readers[node])]
        inner, inputs = cut_out(nodes, outputs, lambda x: new[x].shape)
        stored = [
            _flat(y) if node not in returned and all(x in places for x in readers[node]) else y
            for node, y in zip(outputs, inner.outputs, strict=True)
        ]
        why = tuple((node.name, causes[node]) for node in nodes if node in causes)
        op = ops.Region(Graph(tuple(stored)), places[nodes[0]], why)
        region = Node(
            op, tuple(new[x] for x in inputs), stored[0].shape, nodes[0].name, scale=outputs[0].scale
        )
        new[outputs[0]] = region
        for i, node in enumerate(outputs[1:], 1):
            new[node] = Node(ops.Result(i), (region,), stored[i].shape, node.name, scale=node.scale)
    return Graph(tuple(new[output] for output in graph.outputs))


def _flat(y: Node) -> Node:
    """Tokens are held as one channel, which a GPU would pad to four. Only regions read this value."""
    n, c, h, w = y.shape
    return reshaped(y, Shape(n, h * w, 1, 1)) if c == 1 else y
