"""A tile's weighted scores where it fades in or out, read straight from the network's coarse output."""

import itertools
from typing import TypeAlias

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastseg.backends.layouts import Taps
from fastseg.ir import Pair
from fastseg.tiling.grid import Span

Cell: TypeAlias = Pair  # one of a tile's 3 x 3 parts
RISE, CORE, FALL = range(3)


class Fades:
    """Resizes and weights all the cells around a tile's core in one launch."""

    def __init__(self, spans: tuple[Span, Span], taps: list[Taps], width: int, device: torch.device) -> None:
        """`taps` lead from scores that are `width` wide to the tile's pixels."""
        (rows, down), (columns, across) = (_weighted(*axis) for axis in zip(spans, taps, strict=True))
        self._sizes: dict[Cell, Pair] = {}
        places, weights, count = [], [], rows.shape[1] * columns.shape[1]
        for (i, y), (j, x) in itertools.product(*(enumerate(span.parts) for span in spans)):
            if y and x and (i, j) != (CORE, CORE):
                self._sizes[i, j] = len(y), len(x)
                places.append((rows[y, None, :, None] * width + columns[x, None]).reshape(-1, count))
                weights.append((down[y, None, :, None] * across[x, None]).reshape(-1, count))
        self._tables = [torch.from_numpy(np.concatenate(t)).to(device) for t in (places, weights) if t]

    def __call__(self, scores: Tensor) -> dict[Cell, Tensor]:
        """H x W x C in FP32 for each cell, from 1 x C x H x W."""
        if not self._sizes:
            return {}
        places, weights = self._tables
        pixels = scores[0].permute(1, 2, 0).float().flatten(0, 1)
        sums = F.embedding_bag(places, pixels, mode="sum", per_sample_weights=weights)
        parts = sums.split([height * width for height, width in self._sizes.values()])
        return {
            cell: part.view(*size, -1) for (cell, size), part in zip(self._sizes.items(), parts, strict=True)
        }


def _weighted(span: Span, taps: Taps) -> tuple[np.ndarray, np.ndarray]:
    """The sources of each pixel along one axis, and their weights times the tile's."""
    first, band = (table[: span.end].numpy() for table in taps.banded())
    weights = band[..., 0] * span.weights[:, None]
    return first[:, None] + np.arange(band.shape[1], dtype=np.int32), weights.astype(np.float32)
