"""From the shape of a call to something that runs it."""

import warnings
from dataclasses import dataclass

from fastseg.errors import FallbackWarning, UnsupportedError
from fastseg.framing import FrameRequest, Framing
from fastseg.ir import Shape
from fastseg.network import Network, Static
from fastseg.plan import check_size, explain, fallbacks
from fastseg.preprocess import Preprocess
from fastseg.runner import Runner
from fastseg.target import Target


@dataclass(frozen=True)
class Options:
    target: Target
    precision: str
    backend: str
    strict: bool


class Builder:
    def __init__(self, network: Network, preprocess: Preprocess, options: Options) -> None:
        self._network = network
        self._framing = Framing(network.probe, preprocess, network.opening.size)
        self._options = options
        self._reported: set[str] = set()

    def runner(self, request: Shape | FrameRequest) -> Runner | None:
        """None for a tensor that goes straight to the PyTorch model, whose outputs may be anything."""
        runner, causes = self._plan(request)
        new = [cause for cause in causes if cause not in self._reported]
        if new and self._options.backend == "auto":
            if self._options.strict:
                raise UnsupportedError(f"strict=True, but PyTorch would have to run {'; '.join(new)}")
            self._reported.update(new)
            warnings.warn(f"fastseg leaves to PyTorch {'; '.join(new)}", FallbackWarning, stacklevel=4)
        return runner

    def explain(self, request: Shape | FrameRequest) -> str:
        runner, causes = self._plan(request)
        return explain(runner.plan) if runner else f"fallback to PyTorch: {causes[0]}"

    def _plan(self, request: Shape | FrameRequest) -> tuple[Runner | None, list[str]]:
        """The runner, and what falls back to PyTorch and why."""
        if isinstance(request, Shape):
            static = self._traced(request)
            if isinstance(static, str):
                return None, [f"the whole model: {static}"]
        else:
            normalise, shape = self._framing.fit(request)
            static = self._traced(shape)
            if isinstance(static, str):
                static = self._network.untraced(shape, static)
            static = self._framing.wrap(static, normalise, request)
        runner = Runner(static, self._options.target, self._options.precision)
        return runner, fallbacks(runner.plan)

    def _traced(self, shape: Shape) -> Static | str:
        """The graph, or why there is none."""
        check_size("the network's input", shape)
        self._network.probe.outcome(shape)  # raises what the model raises; tracing skips some of its checks
        self._framing.note_accepted(shape)
        if self._options.backend == "torch":
            return "backend='torch'"
        try:
            return self._network.traced(shape)
        except UnsupportedError as error:
            return str(error)
