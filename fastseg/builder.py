"""From the shape of a call to something that runs it."""

import warnings

from fastseg.errors import FallbackWarning, InputError, UnsupportedError
from fastseg.framing import FrameRequest, Framing
from fastseg.ir import Shape
from fastseg.network import Network, Static
from fastseg.passes.quantise import census
from fastseg.plan import Fallback, Policy, check_size, explain, fallbacks
from fastseg.preprocess import Preprocess
from fastseg.probe import Outcome
from fastseg.runner import Options, Runner
from fastseg.signature import TensorRequest

MOST_QUOTED = 3  # of the causes of fallbacks, in one message


class Builder:
    def __init__(self, network: Network, preprocess: Preprocess, options: Options) -> None:
        if options.backend == "tensorrt" and options.target.tensorrt_problem:
            problem = options.target.tensorrt_problem
            raise UnsupportedError(f"backend='tensorrt' cannot run on {options.target}: {problem}")
        self._network = network
        self._policy = Policy(options.backend)
        self._framing = Framing(network.probe, preprocess, network.opening)
        self._options = options
        self._reported: set[str] = set()

    def runner(self, request: TensorRequest | FrameRequest) -> Runner | None:
        """None for a tensor that goes straight to the PyTorch model, whose outputs may be anything."""
        planned = self._plan(request)
        if isinstance(planned, Fallback):
            self._report([planned])
            return None
        self._report(fallbacks(planned.plan))
        return planned

    def explain(self, request: TensorRequest | FrameRequest) -> str:
        planned = self._plan(request)
        if isinstance(planned, Fallback):
            return f"fallback to {planned}"
        lines = [explain(planned.plan)]
        if calibration := self._options.calibration:
            lines += [
                "INT8: {} of {} layers, {:.1%} of the products".format(*census(planned.graph)),
                str(calibration),
            ]
        return "\n".join(lines)

    def framed(self, request: FrameRequest) -> Static:
        """The graph from the frame to the result, before any pass."""
        normalise, shape = self._framing.fit(request)
        static = self._traced(TensorRequest((shape,)))
        self._check_scores(shape)
        if isinstance(static, str):
            static = self._network.untraced(shape, static)
        return self._framing.wrap(static, normalise, request)

    def outcome(self, request: FrameRequest) -> Outcome:
        _, shape = self._framing.fit(request)
        self._check_scores(shape)
        return self._network.probe.outcome(shape)

    def resizes(self, request: FrameRequest) -> bool:
        return self._framing.resizes(request)

    def _report(self, found: list[Fallback]) -> None:
        new = [fallback for fallback in found if fallback.cause not in self._reported]
        if new and self._options.backend != "torch":
            new.sort(key=lambda fallback: fallback.backend != "torch")  # the slowest first
            text = "; ".join(map(str, new[:MOST_QUOTED]))
            if len(new) > MOST_QUOTED:
                text += f"; and {len(new) - MOST_QUOTED} more, which explain() lists"
            if self._options.strict:
                raise UnsupportedError(f"strict=True, but fastseg would fall back to {text}")
            self._reported.update(fallback.cause for fallback in new)
            warnings.warn(f"fastseg falls back to {text}", FallbackWarning, stacklevel=5)

    def _plan(self, request: TensorRequest | FrameRequest) -> Runner | Fallback:
        static = self._traced(request) if isinstance(request, TensorRequest) else self.framed(request)
        if isinstance(static, str):
            return Fallback("torch", "the whole model", static)
        return Runner(static, self._options, self._policy, self._report)

    def _traced(self, request: TensorRequest) -> Static | str:
        """The graph, or why there is none."""
        if request.problem:
            return request.problem
        for shape in request.shapes:
            check_size("the network's input", shape)
        self._network.probe.check(request)  # tracing skips some of the model's own checks
        if self._options.backend == "torch":
            return "backend='torch'"
        try:
            return self._network.traced(request)
        except UnsupportedError as error:
            return str(error)

    def _check_scores(self, shape: Shape) -> None:
        output = self._network.probe.outcome(shape).shape
        if not 2 <= len(output) <= 4 or output[0] != shape.n:
            raise InputError(
                "a mask needs scores, but the model's main output is not floats of N x C x H x W or N x C; "
                "if the model ends in an argmax, leave that out"
            )
