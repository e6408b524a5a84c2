"""A model as static graphs, one for each input shape."""

import contextlib
import gc
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fastseg import passes
from fastseg.building import building
from fastseg.ir import Binding, Graph, Node, Shape, ops, reshaped
from fastseg.probe import ModuleProbe, Opening, Probe, main_output, opening, snapshot
from fastseg.signature import Output, TensorRequest
from fastseg.weights import Weights

if TYPE_CHECKING:
    from fastseg.trace import Trace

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


class Network(ABC):
    probe: Probe
    opening: Opening

    def __init__(self, device: torch.device) -> None:
        self._device = device

    @abstractmethod
    def traced(self, request: TensorRequest) -> Static:
        """Raises UnsupportedError if the model cannot be traced."""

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
            return self._forward(*tree_map_only(Tensor, moved, (args, kwargs)))

    @abstractmethod
    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...


class Traced(NamedTuple):
    trace: "Trace"
    example: TensorRequest  # the call that it was made for
    weights: Weights


class ModuleNetwork(Network):
    """A private copy of a PyTorch module, traced whenever no earlier trace covers a call."""

    probe: ModuleProbe

    def __init__(self, model: nn.Module, device: torch.device, known: Opening | None = None) -> None:
        super().__init__(device)
        # Without a GPU, torch 2.11 keeps this in the first thread that exports, and crashes once that has
        # ended. A stream's threads are short-lived.
        if threading.current_thread() is threading.main_thread() and not torch.cuda.is_available():
            torch._C._ensureCUDADeviceGuardSet()
        self.model = snapshot(model, "cpu")
        self.traces: deque[Traced] = deque(maxlen=MAX_TRACES)
        self._attempts: deque[Trace] = deque(maxlen=MAX_TRACES)
        self.probe = ModuleProbe(self.model)
        self.opening = known or opening(self.model)

    def traced(self, request: TensorRequest) -> Static:
        if not (known := next((entry for entry in self.traces if entry.trace.covers(request)), None)):
            self.traces.appendleft(known := Traced(self.new_trace(request), request, Weights()))
        found, bind = known.trace, Binding(*request.shapes)
        return Static(found.graph.static(bind), bind(found.outputs), found.nest, known.weights)

    def new_trace(self, request: TensorRequest) -> "Trace":
        from fastseg.trace import trace  # it imports sympy, which a saved model need not wait for

        found = trace(self.model, *request.shapes, signature=request.signature, made=self._attempts)
        found = replace(found, graph=passes.fold_weights(found.graph))
        gc.collect()  # export leaves so much garbage that a later call would stall on it
        return found

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._model_on_device(*args, **kwargs)

    @cached_property
    def _model_on_device(self) -> nn.Module:
        return self.model if self._device.type == "cpu" else snapshot(self.model, self._device)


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
