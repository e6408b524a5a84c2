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

from fastseg import passes
from fastseg.building import building
from fastseg.errors import InputError
from fastseg.ir import Binding, Graph, Node, Shape, ops
from fastseg.probe import Probe, main_output, opening, snapshot
from fastseg.trace import Trace, trace
from fastseg.weights import Weights

MAX_TRACES = 8


@dataclass(frozen=True)
class Static:
    """The model for one input shape."""

    graph: Graph
    ranks: list[int]  # of the graph's outputs, as the model returns them
    nest: Callable[[list[Any]], Any]  # arranges them in the model's tuples and dicts
    weights: Weights

    @property
    def main(self) -> int:
        return main_output(self.nest(list(range(len(self.ranks)))))


class Network:
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model = snapshot(model, "cpu")
        self._device = device
        self._traces: deque[tuple[Trace, Weights]] = deque(maxlen=MAX_TRACES)
        self.probe = Probe(self._model)
        self.opening = opening(self._model)

    def traced(self, shape: Shape) -> Static:
        """Raises UnsupportedError if the model cannot be traced."""
        known = next((entry for entry in self._traces if entry[0].covers(shape)), None)
        found, weights = known or self._trace(shape)
        return Static(found.graph.static(Binding(shape)), found.output_ranks, found.nest, weights)

    def untraced(self, shape: Shape, reason: str) -> Static:
        """The model's main output, from one call into PyTorch."""
        output = self.probe.outcome(shape).shape
        if not 2 <= len(output) <= 4 or output[0] != shape.n:
            raise InputError(
                "a mask needs scores, but the model's main output is not floats of N x C x H x W or N x C; "
                "if the model ends in an argmax, leave that out"
            )
        op = ops.Foreign(_MainOutput(self), (ops.Argument(0, 4),), (), reason, whole_model=True)
        # N x H x W is a model of one channel that drops that axis.
        padded = (output[0], 1, *output[1:]) if len(output) == 3 else (*output, 1, 1)[:4]
        node = Node(op, (Node(ops.Input(), (), shape, "input"),), Shape(*padded), "the whole model")
        return Static(Graph((node,)), [2 if len(output) == 2 else 4], lambda outputs: outputs[0], Weights())

    def eager(self, x: Tensor) -> Any:
        """The model itself, in true FP32."""
        # Another thread's tracing would intercept the model's modules.
        with building(), _without_tf32():
            return self._model_on_device(x.to(self._device, torch.float32, copy=True))

    @cached_property
    def _model_on_device(self) -> nn.Module:
        return self._model if self._device.type == "cpu" else snapshot(self._model, self._device)

    def _trace(self, shape: Shape) -> tuple[Trace, Weights]:
        found = trace(self._model, shape)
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
