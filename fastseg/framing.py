"""Puts a network between a frame and a mask, so that all three are one graph."""

import math
from dataclasses import replace
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from fastseg.errors import InputError, check_choice
from fastseg.ir import Graph, Node, Pair, Shape, Yuv, ops
from fastseg.network import Static
from fastseg.passes.fuse import logit
from fastseg.preprocess import ORDERS, Preprocess
from fastseg.probe import Opening, Probe
from fastseg.signature import Output

MAX_UNTILED_PIXELS = 178_956_970  # past which Pillow opens no file, by default
USE_TILES = "segment it in tiles, with tile= or --tile"

OUTPUTS = ("mask", "scores")


class FrameRequest(NamedTuple):
    """Everything about a call of `segment` that changes its graph."""

    shape: tuple[int, ...]  # N x H x W x C
    dtype: torch.dtype
    order: str
    output: str
    threshold: float | None
    yuv: Yuv | None = None
    blended: bool = False  # whether it is a tile, whose scores are needed beside its mask, or at its own size

    @property
    def stored(self) -> Shape:
        n, h, w, c = self.shape
        return Shape(n, c, h, w)

    @property
    def frame(self) -> Shape:
        return Shape(self.shape[0], 3, *self.yuv.upright) if self.yuv else self.stored

    def result(self, y: Tensor, rank: int) -> Tensor:
        """The graph's N x C x H x W output, without the axes that the caller does not expect."""
        y = y if rank == 4 else y[:, :, 0, 0]
        return y[:, 0] if self.output == "mask" and y.shape[1] == 1 else y


class Framing:
    def __init__(self, probe: Probe, preprocess: Preprocess, opening: Opening) -> None:
        self._probe = probe
        self._preprocess = preprocess
        self._declared_size, self._channels = opening.size, opening.channels

    @property
    def _first_size(self) -> Pair | None:
        return self._declared_size or self._probe.first_size

    def fit(self, request: FrameRequest) -> tuple[ops.Normalise, Shape]:
        """How the frame becomes the network's input, and the shape of that."""
        frame = request.frame
        check_untiled(*frame.hw)
        normalise = self._preprocess.op(
            self._preprocess.size or frame.hw, frame.c, request.dtype, request.order
        )
        wanted = frame.at(normalise.size)
        if self._preprocess.size is None and self._first_size and self._is_fixed(frame.at(self._first_size)):
            return replace(normalise, size=self._first_size), frame.at(self._first_size)
        padded = self._probe.padded(wanted)
        if padded is None and self._channels not in (None, frame.c):
            raise InputError(
                f"the image has {frame.c} channel{'s' * (frame.c > 1)}, but the model takes {self._channels}"
            )
        if padded is None:
            raise InputError(
                f"the model accepts no input near {wanted} ({self._probe.rejection(wanted)}); "
                "if it takes one size only, give that as Preprocess(size=...) or --size"
            )
        if padded != wanted and self._is_fixed(padded):
            normalise = replace(normalise, size=padded.hw)
        return normalise, padded

    def resizes(self, request: FrameRequest) -> bool:
        """Whether the network has a size of its own, whatever the frame's."""
        return self._preprocess.size is not None or self._is_fixed(self.fit(request)[1])

    def wrap(self, network: Static, normalise: ops.Normalise, request: FrameRequest) -> Static:
        """Keeps the main output alone, so that auxiliary heads are not computed."""
        source = network.graph.input
        frame = Node(ops.Input(request.dtype), (), request.stored, "frame")
        first = Node(replace(normalise, yuv=request.yuv), (frame,), source.shape, "frame")
        main, rank = network.scores
        (scores,) = Graph((main,)).map(lambda x: first if x is source else x).outputs
        # The part of the output that lies over the picture, not over the padding.
        size = tuple(math.ceil(scores.shape.hw[i] * normalise.size[i] / source.shape.hw[i]) for i in (0, 1))
        if request.output == "scores":
            last = Node(ops.Crop(), (scores,), scores.shape.at((size[0], size[1])), "scores")
            if request.blended and last.shape.hw != request.frame.hw:
                resize = ops.Resize("bilinear", request.frame.hw)
                last = Node(resize, (last,), last.shape.at(resize.size), "scores")
        else:
            threshold = _threshold(
                request.threshold, scores.shape.c, self._probe.outcome(source.shape).ending
            )
            channels = 1 if threshold is None else scores.shape.c
            shape = Shape(scores.shape.n, channels, *(request.frame.hw if rank == 4 else (1, 1)))
            last = Node(ops.Mask(scores.shape.c, (size[0], size[1]), threshold), (scores,), shape, "mask")
        nodes = [last]
        if request.blended and request.output == "mask":  # the coarsest scores that the mask is made from
            nodes.append(scores.inputs[0] if isinstance(scores.op, ops.Resize) else scores)
        forms = tuple(Output(node.shape[:rank]) for node in nodes)
        return Static(Graph(tuple(nodes)), forms, lambda outputs: outputs[0], network.weights)

    def _is_fixed(self, shape: Shape) -> bool:
        return self._probe.accepts(shape) and self._probe.is_fixed(shape)


def check_untiled(height: int, width: int) -> None:
    if height * width > MAX_UNTILED_PIXELS:
        raise InputError(
            f"the image is too large: {height:,} x {width:,} is more than {MAX_UNTILED_PIXELS:,} pixels; "
            + USE_TILES
        )


def _threshold(probability: float | None, classes: int, ending: str | None) -> float | None:
    """The threshold on the model's output, or None for one class for each pixel."""
    if probability is None and (classes == 1 or ending == "sigmoid"):
        probability = 0.5
    if probability is None or ending in ("sigmoid", "softmax"):
        return probability
    return math.log(probability) if ending == "log_softmax" else logit(probability)


def check_options(order: str, output: str, threshold: float | None) -> None:
    check_choice("order", order, ORDERS)
    check_choice("output", output, OUTPUTS)
    check_threshold(threshold)


def check_threshold(threshold: float | None) -> None:
    if threshold is not None and not (isinstance(threshold, Real) and 0 < threshold < 1):
        raise InputError(f"threshold must be a probability between 0 and 1, not {threshold!r}")
