"""Small one-channel layers as one launch of csrc/pyramid.h."""

import itertools
from collections.abc import Hashable

import numpy as np
import torch

from fastseg import extension
from fastseg.backends.base import Launch, Memory
from fastseg.backends.native import Jobs, NativeBackend, native_step
from fastseg.extension import native
from fastseg.ir import Graph, Node, describe, ops

TAP = np.dtype([("down", "i4"), ("across", "i4"), ("channel", "i4"), ("weight", "f4")])


class PyramidBackend(NativeBackend):
    handles = (ops.Pyramid,)

    def refusal(self, node: Node) -> str | None:
        layers, limits = _graph(node).nodes[1:], native.PyramidJob
        fits = (
            len(layers) <= limits.most_layers
            and max(len(layer.epilogue) for layer in layers) <= limits.most_steps
            and sum(len(self._taps(layer)) for layer in layers) <= limits.most_taps
        )
        return super().refusal(node) if fits else "the layers do not fit one block"

    def takes_slices(self, node: Node) -> bool:
        return False

    def scratch_bytes(self, node: Node) -> int:
        values = _starts(node)[-1]
        return 4 * node.shape.n * values if values > native.PyramidJob.most_values else 0

    def configuration(self, node: Node, launch: Launch) -> Hashable:
        return tuple(map(describe, _graph(node).nodes)), self.scratch_bytes(node) > 0

    def build(self, node: Node, memory: Memory) -> Launch:
        graph = _graph(node)
        layers = graph.nodes[1:]
        starts = _starts(node)
        kind = native.Type.__members__["float32"]
        maps = {
            x: native.Image(start, kind, 1, *x.shape.hw, 1, 1)
            for x, start in zip(layers, starts, strict=False)
        }
        described, taps = [], np.empty(0, TAP)
        for layer in layers:
            op, own = layer.op, self._taps(layer)
            assert isinstance(op, ops.Conv | ops.MaxPool)
            described.append(
                native.Layer(
                    layer.inputs[0] is graph.input,
                    maps.get(layer.inputs[0], native.Image()),
                    maps[layer],
                    *op.stride,
                    len(taps),
                    len(own),
                    isinstance(op, ops.MaxPool),
                    float(op.bias) if isinstance(op, ops.Conv) else 0.0,
                    [native_step(step, layer.shape, maps.__getitem__) for step in layer.epilogue],
                )
            )
            taps = np.concatenate([taps, own])
        table = torch.from_numpy(taps.view(np.int32)).to(self.target.device)
        source, out = (extension.image(memory.buffers[x].data, x.shape.c) for x in (node.inputs[0], node))
        job = native.PyramidJob(
            source,
            out,
            memory.scratch.data_ptr(),
            starts[-1],
            table.data_ptr(),
            len(taps),
            described,
            extension.address(memory.overflow),
        )
        return Jobs([job], self, [table])

    def _taps(self, layer: Node) -> np.ndarray:
        """Those whose weight is not zero."""
        op = layer.op
        assert isinstance(op, ops.Conv | ops.MaxPool)
        weight = op.weight[0].detach().numpy() if isinstance(op, ops.Conv) else np.ones((1, *op.window))
        channels, rows, columns = weight.nonzero()
        offsets = rows * op.dilation[0] - op.padding[0], columns * op.dilation[1] - op.padding[1]
        return np.array(list(zip(*offsets, channels, weight[channels, rows, columns], strict=True)), TAP)


def _starts(node: Node) -> list[int]:
    """Of each layer's values, and where the last one's end."""
    return list(itertools.accumulate((x.shape.h * x.shape.w for x in _graph(node).nodes[1:]), initial=0))


def _graph(node: Node) -> Graph:
    assert isinstance(node.op, ops.Pyramid)
    return node.op.graph
