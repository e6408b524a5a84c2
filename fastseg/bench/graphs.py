"""A call as one CUDA graph."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from fastseg.building import without_collections

WARM_UPS = 3


@dataclass(frozen=True)
class Replay:
    graph: torch.cuda.CUDAGraph
    result: Any
    captured: Callable[[], Any]  # owns memory of which the graph holds only addresses

    def __call__(self) -> Any:
        self.graph.replay()
        return self.result


def graphed(call: Callable[[], Any]) -> Replay:
    """`call` must queue its work on the current stream. Raises RuntimeError if it waits for the GPU."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(WARM_UPS):
            call()
        _refuse_waiting(call)
    # A collection could destroy another graph, which ends a capture.
    with without_collections(), torch.cuda.graph(graph, stream=stream):
        return Replay(graph, call(), call)


def _refuse_waiting(call: Callable[[], Any]) -> None:
    """A capture that fails midway can leave torch unable to run the other contenders."""
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    finally:
        torch.cuda.set_sync_debug_mode("default")
