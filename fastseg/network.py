"""A model as static graphs, one for each input shape."""

import contextlib
import gc
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fastseg import passes
from fastseg.building import building
from fastseg.ir import Binding, Graph, Node, Shape, ops, reshaped
from fastseg.probe import Probe, main_output, opening, snapshot
from fastseg.signature import TensorRequest
from fastseg.trace import Output, Trace, trace
from fastseg.weights import Weights

MAX_TRACES = 8


@dataclass(frozen=True)
class Static:
    """The model for one shape of each input."""

    graph: Graph
    outputs: tuple[Output, ...]  # how the model returns the graph's
    nest: Callable[[list[Any]], Any]  # arranges them in the model's tuples and dicts
    weights: Weights

    @property
    def ranks(self) -> list[int]:
        """N x H x W is a model of one channel that drops that axis."""
        return [2 if len(output.shape) == 2 else 4 for output in self.outputs]

    @property
    def scores(self) -> tuple[Node, int]:
        """The main output as an image, and its rank."""
        main = main_output(self.nest(list(range(len(self.outputs)))))
        shape = Shape.holding(self.outputs[main].shape)
        return reshaped(self.graph.outputs[main], shape), self.ranks[main]


class Network:
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model = snapshot(model, "cpu")
        self._device = device
        self._traces: deque[tuple[Trace, Weights]] = deque(maxlen=MAX_TRACES)
        self.probe = Probe(self._model)
        self.opening = opening(self._model)

    def traced(self, request: TensorRequest) -> Static:
        """Raises UnsupportedError if the model cannot be traced."""
        known = next((entry for entry in self._traces if entry[0].covers(request)), None)
        found, weights = known or self._trace(request)
        bind = Binding(*request.shapes)
        return Static(found.graph.static(bind), bind(found.outputs), found.nest, weights)

    def untraced(self, shape: Shape, reason: str) -> Static:
        """The model's main output, from one call into PyTorch."""
        output = self.probe.outcome(shape).shape
        op = ops.Foreign((ops.Call(_MainOutput(self), (ops.Argument(0, shape),)),), reason, whole_model=True)
        node = Node(op, (Node(ops.Input(), (), shape, "input"),), Shape.holding(output), "the whole model")
        return Static(Graph((node,)), (Output(output),), lambda outputs: outputs[0], Weights())

    def eager(self, *args: Any, **kwargs: Any) -> Any:
        """The model itself, in true FP32."""

        def moved(x: Tensor) -> Tensor:
            return x.to(self._device, torch.float32 if x.is_floating_point() else None, copy=True)

        # Another thread's tracing would intercept the model's modules.
        with building(), _without_tf32():
            args, kwargs = tree_map_only(Tensor, moved, (args, kwargs))
            return self._model_on_device(*args, **kwargs)

    @cached_property
    def _model_on_device(self) -> nn.Module:
        return self._model if self._device.type == "cpu" else snapshot(self._model, self._device)

    def _trace(self, request: TensorRequest) -> tuple[Trace, Weights]:
        found = trace(self._model, *request.shapes, signature=request.signature)
        self._traces.appendleft((replace(found, graph=passes.fold_weights(found.graph)), Weights()))
        gc.collect()  # export leaves so much garbage that a later call would stall on it
        return self._traces[0]


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    settings: Any = torch.backends.cudnn
    before, settings.conv.fp32_precision = settings.conv.fp32_precision, "ieee"
    try:
        yield
    finally:
        settings.conv.fp32_precision = before


@dataclass(frozen=True)
class _MainOutput:
    network: Network

    def __call__(self, x: Tensor) -> Tensor:
        return main_output(self.network.eager(x))

    def __str__(self) -> str:
        return "the whole model"
