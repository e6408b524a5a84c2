"""How a decoder's planes hold a picture."""

import math
from dataclasses import dataclass
from typing import NamedTuple


class Colours(NamedTuple):
    """RGB is (luma * (Y - black) + a weighted sum of U - grey and V - grey) >> shift, rounded and clipped."""

    black: int
    grey: int
    luma: int
    red_v: int
    green_u: int
    green_v: int
    blue_u: int
    shift: int


@dataclass(frozen=True)
class Yuv:
    """An image is its luma, then its chroma, with no gaps. A chroma sample serves all that it covers."""

    size: tuple[int, int]  # as stored
    chroma_size: tuple[int, int]
    halvings: tuple[int, int]  # of the chroma's resolution
    interleaved: bool  # U and V side by side, rather than a plane of each
    bits: int
    weights: tuple[float, float]  # of red and of blue in luma
    full_range: bool
    orientation: tuple[bool, bool, bool]  # whether to swap the axes, then to flip the rows and the columns

    @property
    def upright(self) -> tuple[int, int]:
        return self.size[::-1] if self.orientation[0] else self.size

    @property
    def packed(self) -> tuple[int, int]:
        """The rows and columns of a one-channel image that holds all the samples."""
        return self.size[0] + math.ceil(2 * math.prod(self.chroma_size) / self.size[1]), self.size[1]

    @property
    def colours(self) -> Colours:
        unit, shift = 2 ** (self.bits - 8), self.bits + 4  # 12 bits of precision, and no sum past 31
        spans = (2**self.bits - 1,) * 2 if self.full_range else (219 * unit, 224 * unit)
        luma, chroma = (255 * 2**shift / span for span in spans)
        red, blue = self.weights
        red_v, blue_u = 2 * (1 - red) * chroma, 2 * (1 - blue) * chroma
        green_u, green_v = -blue * blue_u / (1 - red - blue), -red * red_v / (1 - red - blue)
        rounded = [round(gain) for gain in (luma, red_v, green_u, green_v, blue_u)]
        return Colours._make([0 if self.full_range else 16 * unit, 128 * unit, *rounded, shift])
