"""The heights and widths that a model accepts, in a form that outlives the model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import chain, takewhile

from fastseg.ir import Pair

STEADY = 34  # sides in a row that must follow a pattern before it is tried on distant ones
MAX_SCANNED = 1100
# From a side that the model accepts, to those on which a pattern is tried.
STEPS = (0, 1, 2, 3, 4, 8, 16, 31, 32, 47, 63, 64, 128, 256, 512, 1024, 2048)


@dataclass(frozen=True)
class Sides:
    taken: str  # "1" or "0" for each side from 1 on
    period: int  # how many of the last ones repeat for ever

    def __contains__(self, side: int) -> bool:
        start = len(self.taken) - self.period
        index = side - 1 if side <= start else start + (side - 1 - start) % self.period
        return self.taken[index] == "1"

    def first(self, count: int, least: int = 1) -> list[int]:
        """The smallest sides from `least` on."""
        end = max(least, len(self.taken)) + count * self.period
        return [side for side in range(least, end + 1) if side in self][:count]


@dataclass(frozen=True)
class SizeRule:
    heights: Sides
    widths: Sides
    too_small: Pair = (0, 0)  # a size is rejected if neither of its sides is above these

    def rejection(self, size: Pair) -> str | None:
        for name, side, sides in [("height", size[0], self.heights), ("width", size[1], self.widths)]:
            if side not in sides:
                listed = ", ".join(map(str, sides.first(4)))
                return f"a {name} of {side} is not among those that it takes, which begin {listed}"
        if size[0] <= self.too_small[0] and size[1] <= self.too_small[1]:
            return f"it takes nothing as small as {self.too_small[0]} x {self.too_small[1]}"
        return None


def size_rule(accepts: Callable[[Pair], bool], known: Pair) -> SizeRule | None:
    """From a size that the model accepts. None if its sides follow no pattern."""
    accepts = cache(accepts)
    h, w = known
    if min(known) < 256:  # so that one side's smallness does not count against the other
        h, w = next(filter(accepts, [(h + 256, w + 256), (2 * h, 2 * w)]), known)
    heights = _sides(lambda side: accepts((side, w)), h)
    widths = heights and _sides(lambda side: accepts((h, side)), w)
    if not heights or not widths:
        return None
    # A norm, for one, may need more than one pixel, along either side.
    (low,), (narrow,) = heights.first(1), widths.first(1)
    short = takewhile(lambda side: not accepts((side, narrow)), heights.first(MAX_SCANNED))
    thin = takewhile(lambda side: not accepts((low, side)), widths.first(MAX_SCANNED))
    return SizeRule(heights, widths, (max(short, default=0), max(thin, default=0)))


def _sides(accepts: Callable[[int], bool], known: int) -> Sides | None:
    """Tries one side after another, until a repeating pattern also explains the distant ones."""
    taken = ""
    while len(taken) < MAX_SCANNED:
        taken += "01"[accepts(len(taken) + 1)]
        for period in range(1, len(taken) // 2 + 1) if len(taken) >= STEADY else ():
            tail, sides = taken[-max(2 * period, STEADY) :], Sides(taken, period)
            if tail[period:] == tail[:-period] and _explains(sides, accepts, [known + x for x in STEPS]):
                return sides
    return None


def _explains(sides: Sides, accepts: Callable[[int], bool], distant: list[int]) -> bool:
    """A sparse pattern may reject all the distant sides, so the next that it takes are tried too."""
    taken = (side for least in distant for side in sides.first(1, least))
    return all((side in sides) == accepts(side) for side in chain(distant, taken))
