"""Concatenation without a copy: each part is written straight into its channels of the whole."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from fastseg.ir import Graph, Node, ops
from fastseg.target import Target

VECTOR = 8  # channels that a GPU kernel moves at once


class Slice(NamedTuple):
    whole: Node
    channels: slice  # the last part's include the padding of the whole


def arrange(
    graph: Graph, target: Target, takes_slices: Callable[[Node], bool]
) -> tuple[Graph, dict[Node, Slice]]:
    """The graph with a copy of each part that cannot be written in place, and where each part lies.

    The widest concatenations choose first. A narrower one of neighbouring parts is a slice of theirs.
    """
    readers = graph.read_by

    def fits(value: Node, place: slice) -> bool:
        aligned = target.card is None or place.start % VECTOR == place.stop % VECTOR == 0
        if not aligned or place.stop - place.start != target.pitch(value.shape.c):
            return isinstance(value.op, ops.Channels) and len(readers[value]) == 1
        return all(takes_slices(node) for node in (value, *readers[value]) if node.has_launch)

    slices: dict[Node, Slice] = {}
    copies: dict[Node, dict[int, slice]] = defaultdict(dict)
    joined = (node for node in graph.nodes if isinstance(node.op, ops.Concat))
    for node in sorted(joined, key=lambda node: -node.shape.c):
        if (run := _run(node, slices)) and fits(node, run.channels):
            slices[node] = run
            continue
        starts = [
            0,
            *itertools.accumulate(part.shape.c for part in node.inputs[:-1]),
            target.pitch(node.shape.c),
        ]
        for i, (part, place) in enumerate(zip(node.inputs, map(slice, starts, starts[1:]), strict=True)):
            if part.has_launch and part not in slices and fits(part, place):
                slices[part] = Slice(node, place)
            else:
                copies[node][i] = place
    return _with_copies(graph, slices, copies)


def _run(node: Node, slices: dict[Node, Slice]) -> Slice | None:
    """Where the node's parts already lie side by side, if they do."""
    if any(part not in slices for part in node.inputs):
        return None
    places = [slices[part] for part in node.inputs]
    if all(a.whole is b.whole and a.channels.stop == b.channels.start for a, b in itertools.pairwise(places)):
        return Slice(places[0].whole, slice(places[0].channels.start, places[-1].channels.stop))
    return None


def _with_copies(
    graph: Graph, slices: dict[Node, Slice], copies: dict[Node, dict[int, slice]]
) -> tuple[Graph, dict[Node, Slice]]:
    new: dict[Node, Node] = {}
    placed: dict[Node, Slice] = {}
    for node in graph.nodes:
        new[node] = node.reading(new)
        if node in copies:
            parts = list(new[node].inputs)
            for i in copies[node]:
                op = ops.Identity() if node.scale else ops.Channels()  # INT8 parts are whole vectors
                parts[i] = Node(op, (parts[i],), parts[i].shape, node.name, scale=node.scale)
            new[node] = replace(node, inputs=tuple(parts))
            placed |= {parts[i]: Slice(new[node], place) for i, place in copies[node].items()}
    placed |= {new[value]: Slice(new[whole], channels) for value, (whole, channels) in slices.items()}
    return Graph(tuple(new[output] for output in graph.outputs)), placed
