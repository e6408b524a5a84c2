"""Nodes, graphs, and the one driver that rewrites them."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeAlias

from fastseg.ir.ops import (
    Activation,
    Add,
    Cells,
    Concat,
    Constant,
    Conv,
    Crop,
    Input,
    MaxPool,
    Mul,
    Op,
    Paste,
    Reshape,
    Resize,
    Result,
)
from fastseg.ir.sizes import Binding, Pair, Shape


@dataclass(frozen=True)
class Step:
    """One step of an epilogue. Add and Mul read `operand`, through `view` if there is one.

    A view that is a 1x1 convolution is a projection shortcut. It comes first, and joins the node's own sum.
    """

    op: Add | Mul | Activation
    operand: "Node | None" = None
    view: Resize | Crop | Conv | None = None


@dataclass(frozen=True)
class Pool:
    """A square max pool over a result of `size` pixels that is never stored."""

    window: int
    stride: int
    padding: int
    size: Pair

    @property
    def op(self) -> MaxPool:
        return MaxPool((self.window,) * 2, (self.stride,) * 2, (self.padding,) * 2)

    @property
    def overlaps(self) -> bool:
        return (self.stride, self.padding) != (self.window, 0)


@dataclass(frozen=True, eq=False)
class Node:
    """One value: pool(epilogue(op(inputs))).

    With a `scale`, that is rounded to a multiple of it, from -127 to 127 times, and stored as INT8.
    """

    op: Op
    inputs: tuple["Node", ...] = field(repr=False)
    shape: Shape
    name: str = ""
    epilogue: tuple[Step, ...] = field(default=(), repr=False)
    pool: Pool | None = None
    scale: float | None = None

    @property
    def sources(self) -> tuple["Node", ...]:
        return (*self.inputs, *(step.operand for step in self.epilogue if step.operand))

    @property
    def has_launch(self) -> bool:
        """Cells, pastes, concatenations and results are written by the launches that make their inputs."""
        return bool(self.inputs) and not isinstance(self.op, Cells | Paste | Concat | Result)

    @property
    def has_int8(self) -> bool:
        return any(value.scale for value in (self, *self.sources))

    @property
    def unpooled(self) -> Shape:
        """The shape that the op and its epilogue work at."""
        return self.shape.at(self.pool.size) if self.pool else self.shape

    @property
    def shortcut(self) -> Step | None:
        return next((step for step in self.epilogue[:1] if isinstance(step.view, Conv)), None)

    @property
    def skip(self) -> "Node | None":
        """The value of the same shape that the epilogue begins by adding, after any shortcut."""
        match [step for step in self.epilogue if step is not self.shortcut]:
            case [Step(Add(), Node(op, shape=shape) as operand, None), *_] if shape == self.unpooled:
                return None if isinstance(op, Constant) else operand
        return None

    @property
    def convolutions(self) -> list[Conv]:
        """Those in the node's sum. They read its first sources."""
        return [op for op in (self.op, self.shortcut and self.shortcut.view) if isinstance(op, Conv)]

    def reading(self, new: Mapping["Node", "Node"]) -> "Node":
        """This node on the replacements of its sources."""
        if all(new[source] is source for source in self.sources):
            return self
        steps = (replace(step, operand=new[step.operand]) if step.operand else step for step in self.epilogue)
        return replace(self, inputs=tuple(new[x] for x in self.inputs), epilogue=tuple(steps))


def reshaped(x: Node, shape: Shape) -> Node:
    return x if x.shape == shape else Node(Reshape(), (x,), shape, x.name)


# A rule gets a node and how many readers each node has. It returns a replacement, or None.
Readers: TypeAlias = Mapping[Node, int]
Rule: TypeAlias = Callable[[Node, Readers], Node | None]


@dataclass(frozen=True, eq=False)
class Graph:
    """What its outputs need, and nothing else: a branch that no output reads is not in the graph."""

    outputs: tuple[Node, ...]

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        """Every node after its sources. A stack, because networks are deeper than Python recurses."""
        done: dict[Node, None] = {}
        stack = list(reversed(self.outputs))
        while stack:
            if waiting := [source for source in stack[-1].sources if source not in done]:
                stack += reversed(waiting)
            else:
                done[stack.pop()] = None
        return tuple(done)

    @property
    def inputs(self) -> dict[int, Node]:
        """By index. One that no output needs is missing."""
        return {node.op.index: node for node in self.nodes if isinstance(node.op, Input)}

    @property
    def input(self) -> Node:
        return self.inputs[min(self.inputs)]

    @property
    def readers(self) -> Counter[Node]:
        """How often each node is read, or returned."""
        return Counter([*(source for node in self.nodes for source in node.sources), *self.outputs])

    @property
    def read_by(self) -> dict[Node, list[Node]]:
        """The nodes that read each node, once for each reading."""
        found: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for source in node.sources:
                found[source].append(node)
        return found

    @property
    def has_int8(self) -> bool:
        return any(node.scale for node in self.nodes)

    def map(self, change: Callable[[Node], Node]) -> "Graph":
        """The graph with each node changed once, after its sources."""
        new: dict[Node, Node] = {}
        for node in self.nodes:
            new[node] = change(node.reading(new))
        return Graph(tuple(new[output] for output in self.outputs))

    def static(self, bind: Binding) -> "Graph":
        return self.map(lambda node: replace(node, op=bind(node.op), shape=bind(node.shape)))

    def rewrite(self, *rules: Rule, keep: Callable[[Node], bool] = bool) -> "Graph":
        """Visits the nodes in order, and applies the rules to each until none gives a node to `keep`."""
        readers = self.readers
        new: dict[Node, Node] = {}
        for old in self.nodes:
            node = old.reading(new)
            while result := next(filter(keep, filter(None, (rule(node, readers) for rule in rules))), None):
                if result in node.inputs:
                    readers[result] -= 1
                node = result
            if node is not old:
                readers[node] += readers[old]
            new[old] = node
        return Graph(tuple(new[output] for output in self.outputs))
