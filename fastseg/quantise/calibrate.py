"""Finds the scales, and keeps layers wide until the masks agree with FP32's."""

import bisect
import functools
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fastseg import passes
from fastseg.backends import TorchBackend
from fastseg.builder import Builder
from fastseg.errors import InputError, UnsupportedError
from fastseg.framing import FrameRequest
from fastseg.images import Intake
from fastseg.ir import Graph, ops
from fastseg.passes.quantise import PAYING_CHANNELS, layer_names, quantise
from fastseg.quantise.frames import LONGEST_SIDE, frames_of, part_of
from fastseg.quantise.measure import Sample, scales_of, sensitivities
from fastseg.quantise.record import Calibration
from fastseg.target import Target
from fastseg.weights import Weights

log = logging.getLogger("fastseg")
HELD_OUT = slice(1, None, 4)
RANKING_FRAMES = 2


def calibrate(
    builder: Builder, source: Any, intake: Intake, min_agreement: float, target: Target
) -> Calibration:
    samples = _samples(builder, frames_of(source, intake), TorchBackend(target, torch.float32, Weights()))
    if len(samples) < 2:
        raise InputError(
            "calibration needs at least 2 frames that are not all of one colour, since some are held out to "
            f"measure agreement, and it has {len(samples)}"
        )
    held_out = samples[HELD_OUT]
    del samples[HELD_OUT]
    scales = scales_of(samples)
    expected = [sample.mask({}) for sample in held_out]

    def without(wide: Sequence[str]) -> dict[str, float]:
        return {name: scale for name, scale in scales.items() if name not in wide}

    @functools.cache
    def agreement(*wide: str) -> float:
        masks = (sample.mask(without(wide)) for sample in held_out)
        same = sum(int((mask == known).sum()) for mask, known in zip(masks, expected, strict=True))
        return same / sum(known.numel() for known in expected)

    everything = _quantised(held_out, scales)
    wide: list[str] = []
    if agreement() < min_agreement:
        errors = sensitivities(samples[:: -(-len(samples) // RANKING_FRAMES)], scales)
        ranked = sorted((name for name in scales if name in everything), key=lambda name: -errors[name])
        wide = _fewest(ranked, lambda names: agreement(*names) >= min_agreement) or list(scales)
    left = _quantised(held_out, without(wide))
    if not left:
        cause = "none keeps min_agreement" if wide else f"that takes {PAYING_CHANNELS} input channels or more"
        log.warning("No layer of this model runs in INT8: %s.", cause)
    kept = tuple(without(wide).items())
    return Calibration(agreement(*wide), len(samples), len(held_out), len(everything - left), kept)


def _fewest(ranked: list[str], suffice: Callable[[list[str]], bool]) -> list[str] | None:
    """The first few that suffice, by bisection. It returns only what it has tried, and None for all."""
    count = bisect.bisect_left(range(len(ranked)), True, 1, key=lambda count: suffice(ranked[:count]))
    return ranked[:count] if count < len(ranked) else None


def _quantised(samples: Iterable[Sample], scales: dict[str, float]) -> set[str]:
    """The layers that these scales make INT8."""
    found = set()
    for sample in samples:
        names = layer_names(quantise(sample.graph, scales, sample.weights))
        found |= {name for node, name in names.items() if node.inputs[0].scale}
    return found


def _samples(builder: Builder, frames: Iterable[Tensor], backend: TorchBackend) -> list[Sample]:
    @functools.cache
    def graph(request: FrameRequest) -> tuple[Graph, Weights]:
        static = builder.framed(request)
        for node in static.graph.nodes:
            if isinstance(node.op, ops.Foreign) and node.op.whole_model:
                raise UnsupportedError(f"precision='int8' needs a model that can be traced: {node.op.reason}")
        (mask,) = static.graph.outputs
        if max(mask.shape.hw) > LONGEST_SIDE:  # its scores would be stored at that size
            mask = replace(
                mask, shape=mask.shape.at((min(mask.shape.h, LONGEST_SIDE), min(mask.shape.w, LONGEST_SIDE)))
            )
        return passes.optimise(Graph((mask,)), static.weights), static.weights

    samples = []
    for i, frame in enumerate(frames):
        part = part_of(frame, i)
        if part is not frame and not builder.resizes(_request(part)):
            frame = part.clone()
        samples.append(Sample(frame, *graph(_request(frame)), backend))
    return samples


def _request(frame: Tensor) -> FrameRequest:
    return FrameRequest((1, *frame.shape), frame.dtype, "rgb", "mask", None)
