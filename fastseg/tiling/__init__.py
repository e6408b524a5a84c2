"""A large image as overlapping tiles, whose scores are blended."""

from fastseg.tiling.grid import OVERLAP, Tiling, tiling_of
from fastseg.tiling.tiler import Tiler

__all__ = ["OVERLAP", "Tiler", "Tiling", "tiling_of"]
