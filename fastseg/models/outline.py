"""A model as a torch.fx graph of its own layers, which unlike an exported program can still be trained."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import fx, nn

from fastseg.errors import ModelError, one_line
from fastseg.probe import snapshot

WHOLE_LAYERS = (nn.Conv2d, nn.Linear, nn.BatchNorm1d, nn.BatchNorm2d)  # subclasses too


def outline(model: nn.Module, shape: tuple[int, ...]) -> fx.Graph:
    """Branches and loops on sizes go as they do for an input of `shape`."""
    answers: list[Any] = []
    while True:
        tracer = _Tracer(answers)
        try:
            return tracer.trace(model)
        except _Question as question:
            answers.append(hollow_values(model, tracer.graph, shape)[question.args[0]])


def hollow_values(model: nn.Module, graph: fx.Graph, shape: tuple[int, ...]) -> dict[fx.Node, Any]:
    """What each node gives for an input of `shape`, with tensors that hold no data."""
    interpreter = fx.Interpreter(snapshot(model, "meta"), garbage_collect_values=False, graph=graph)
    try:
        interpreter.run(torch.empty(shape, device="meta"))
    except Exception as error:
        failed = next(node for node in graph.nodes if node not in interpreter.env)
        raise ModelError(f"{label(failed)} fails: {one_line(error)}") from error
    return interpreter.env


def label(node: fx.Node) -> str:
    return f"the layer {node.target}" if node.op == "call_module" else f"the call {node.name}"


class _Question(BaseException):
    """Python needs a node's value. Nothing can be run until the tracer has stopped."""


class _Proxy(fx.Proxy):
    tracer: "_Tracer"

    def __len__(self) -> int:
        return len(self.tracer.value(self))


class _Tracer(fx.Tracer):
    def __init__(self, answers: Iterable[Any] = ()) -> None:
        super().__init__()
        self._answers = iter(answers)

    def value(self, proxy: fx.Proxy) -> Any:
        node = proxy.node  # an attribute joins the graph only now
        for answer in self._answers:
            return answer
        raise _Question(node)

    def to_bool(self, proxy: fx.Proxy) -> bool:
        return bool(self.value(proxy))

    def iter(self, proxy: fx.Proxy) -> Iterator[Any]:
        return (proxy[i] for i in range(len(self.value(proxy))))  # type: ignore[index]

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return isinstance(module, WHOLE_LAYERS) or super().is_leaf_module(module, name)
