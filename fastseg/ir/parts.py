"""Parts of a graph: some of its nodes as a graph of their own, and the tensors inside an op."""

from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any

from torch import Tensor

from fastseg.ir import ops
from fastseg.ir.graph import Graph, Node, reshaped
from fastseg.ir.sizes import Shape


def cut_out(
    nodes: Sequence[Node], outputs: Sequence[Node], held_as: Callable[[Node], Shape] = lambda x: x.shape
) -> tuple[Graph, list[Node]]:
    """Also gives what each input stands for. `nodes` are in order, and take their constants along."""
    new: dict[Node, Node] = {}
    inputs: list[Node] = []
    for node in nodes:
        for x in node.sources:
            if isinstance(x.op, ops.Constant):
                new[x] = x
            elif x not in new:
                new[x] = reshaped(Node(ops.Input(index=len(inputs)), (), held_as(x), x.name), x.shape)
                inputs.append(x)
        new[node] = node.reading(new)
    return Graph(tuple(new[output] for output in outputs)), inputs


def with_tensors(value: Any, change: Callable[[Tensor], Any]) -> Any:
    """An op, or any part of one, with each of its tensors changed. A graph inside it stays as it is."""
    if isinstance(value, Tensor):
        return change(value)
    return with_parts(value, lambda part: with_tensors(part, change))


def with_parts(value: Any, change: Callable[[Any], Any]) -> Any:
    """A tuple with each item changed, or an op with each field changed. Anything else stays as it is."""
    if isinstance(value, tuple):
        return tuple(map(change, value))
    if is_dataclass(value) and type(value).__module__ == ops.__name__ and not isinstance(value, type):
        return replace(value, **{f.name: change(getattr(value, f.name)) for f in fields(value)})
    return value


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def noted(x: Tensor) -> Tensor:
        found.append(x)
        return x

    with_tensors(value, noted)
    return found
