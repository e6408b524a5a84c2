"""Ranges, sensitivities and masks. They come from the reference, so that no engine is built for them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fastseg import reference
from fastseg.backends import TorchBackend
from fastseg.ir import Graph, Node
from fastseg.passes.quantise import layer_names, quantise, rounded
from fastseg.quantise.record import LARGEST_SCALE, SMALLEST_SCALE
from fastseg.weights import Weights

PERCENTILE = 99.99
BINS = 2**15  # the magnitudes that BF16 tells apart: every range, in steps of under 1%


@dataclass(frozen=True)
class Sample:
    """A frame, and the optimised graph from it to its mask."""

    frame: Tensor
    graph: Graph
    weights: Weights
    backend: TorchBackend  # which holds the weights on the device

    def mask(self, scales: Mapping[str, float]) -> Tensor:
        return self._run(quantise(self.graph, scales, self.weights), self.evaluate)

    def watch(self, see: Callable[[str, Node, Mapping[Node, Tensor], Tensor], None]) -> None:
        """Runs in FP32, and shows each layer that may be quantised, with its sources and its result."""
        names = layer_names(self.graph)

        def compute(node: Node, values: Mapping[Node, Tensor]) -> Tensor:
            y = self.evaluate(node, values)
            if node in names:
                see(names[node], node, values, y)
            return y

        self._run(self.graph, compute)

    def evaluate(self, node: Node, values: Mapping[Node, Tensor]) -> Tensor:
        return reference.evaluate(self.backend.moved(node), values)

    def _run(self, graph: Graph, compute: Callable[..., Tensor]) -> Tensor:
        x = self.frame[None].to(self.backend.target.device).permute(0, 3, 1, 2)
        return reference.run(graph, x, compute=compute)[0]


def scales_of(samples: Iterable[Sample]) -> dict[str, float]:
    """Of each layer's input, over all the frames. A module that is used several times gets the largest."""
    counts: dict[tuple[str, int], Tensor] = defaultdict(lambda: torch.zeros(BINS, dtype=torch.int64))
    uses: Counter[str] = Counter()

    def count(name: str, node: Node, values: Mapping[Node, Tensor], _: Tensor) -> None:
        bins = values[node.inputs[0]].permute(0, 2, 3, 1).bfloat16().view(torch.int16) & (BINS - 1)
        counts[name, uses[name]] += bins.flatten().bincount(minlength=BINS).cpu()
        uses[name] += 1

    for sample in samples:
        uses.clear()
        sample.watch(count)
    found = defaultdict(list)
    for (name, _), bins in counts.items():
        top = (bins.cumsum(0).double() < int(bins.sum()) * PERCENTILE / 100).sum()
        found[name].append(float(top.short().view(torch.bfloat16)) / 127)
    # What was nearly always zero, or not finite, has no range.
    return {
        name: max(scales)
        for name, scales in found.items()
        if all(SMALLEST_SCALE <= scale <= LARGEST_SCALE for scale in scales)
    }


def sensitivities(samples: Iterable[Sample], scales: Mapping[str, float]) -> dict[str, float]:
    """The squared error that rounding one layer's input and weights adds to its result, over its variance."""
    errors = dict.fromkeys(scales, 0.0)
    for sample in samples:

        def add(
            name: str, node: Node, values: Mapping[Node, Tensor], y: Tensor, sample: Sample = sample
        ) -> None:
            if scale := scales.get(name):
                (x,), (conv,) = node.inputs, rounded([node], [scale], sample.weights)
                coarse = {**values, x: reference.levels(values[x], scale) * scale}
                error = sample.evaluate(replace(node, op=conv), coarse) - y
                errors[name] += float((error.square().mean() / y.var(correction=0)).nan_to_num())

        sample.watch(add)
    return errors
