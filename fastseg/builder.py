"""From the shape of a call to something that runs it."""

import warnings

from fastseg.errors import FallbackWarning, UnsupportedError
from fastseg.framing import FrameRequest, Framing
from fastseg.ir import Shape
from fastseg.network import Network, Static
from fastseg.plan import Fallback, check_size, explain, fallbacks
from fastseg.preprocess import Preprocess
from fastseg.runner import Options, Runner


class Builder:
    def __init__(self, network: Network, preprocess: Preprocess, options: Options) -> None:
        self._network = network
        self._framing = Framing(network.probe, preprocess, network.opening)
        self._options = options
        self._reported: set[str] = set()

    def runner(self, request: Shape | FrameRequest) -> Runner | None:
        """None for a tensor that goes straight to the PyTorch model, whose outputs may be anything."""
        planned = self._plan(request)
        if isinstance(planned, Fallback):
            self._report([planned])
            return None
        self._report(fallbacks(planned.plan))
        return planned

    def explain(self, request: Shape | FrameRequest) -> str:
        planned = self._plan(request)
        return f"fallback to {planned}" if isinstance(planned, Fallback) else explain(planned.plan)

    def resizes(self, request: FrameRequest) -> bool:
        return self._framing.resizes(request)

    def _report(self, found: list[Fallback]) -> None:
        new = [fallback for fallback in found if fallback.cause not in self._reported]
        if new and self._options.backend == "auto":
            text = "; ".join(map(str, new))
            if self._options.strict:
                raise UnsupportedError(f"strict=True, but fastseg would fall back to {text}")
            self._reported.update(fallback.cause for fallback in new)
            warnings.warn(f"fastseg falls back to {text}", FallbackWarning, stacklevel=5)

    def _plan(self, request: Shape | FrameRequest) -> Runner | Fallback:
        if isinstance(request, Shape):
            static = self._traced(request)
            if isinstance(static, str):
                return Fallback("torch", "the whole model", static)
        else:
            normalise, shape = self._framing.fit(request)
            static = self._traced(shape)
            if isinstance(static, str):
                static = self._network.untraced(shape, static)
            static = self._framing.wrap(static, normalise, request)
        return Runner(static, self._options, self._report)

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
