"""Fits the tables of kernels/tiles.py to four trunks' timings, and judges them on the other three.

    python bench/tiles_triton.py

This form of the rule and this split of the trunks came after two cost models had failed on held-out trunks,
so those are free of the fit but not of the design. The last table shows how much the split matters.

The timings have no split sums and no shortcuts, and the pointer kernel's have no pooled layers. They are of
rectangular tiles, while `conv.py` cuts runs of pixels, which make fewer blocks where a side is ragged.
"""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

from layers import H100, TRUNKS, Layer, timings

from fastseg.kernels import tiles
from fastseg.kernels.tiles import SMALLEST, Option, Tile, Work

FITTED = ["pan-resnet18 512x512", "pan-resnet34 512x512", "fcn-resnet50 512x512", "fcn-resnet50 1024x2048"]
HELD_OUT = [trunk for trunk in TRUNKS if trunk not in FITTED]

# By width. Tiles of more pixels spill registers once a layer has a shortcut.
RIVALS = {
    64: [Tile(128, 64, 4, 2), Tile(128, 64, 4, 4)],
    128: [Tile(64, 128, 4, 4), Tile(128, 128, 8, 5), Tile(128, 128, 4, 3)],
}
MOST_RIVALS = {64: 1, 128: 2}  # each costs a compilation for every kind of layer
WAVES = [0.25, 0.5, 1, 2, 4, 8]


def products(layer: Layer) -> int:
    return layer.r * layer.s * layer.cin


@dataclass(frozen=True)
class Kernel:
    name: str
    tma: bool

    @cached_property
    def times(self) -> dict[Layer, dict[tuple[int, ...], float]]:
        return timings(self.name)

    def takes(self, layer: Layer) -> bool:
        if not self.tma:
            return layer in self.times
        return _describable(layer) and tiles.tma_wins(layer.cout, products(layer), H100)

    def time(self, layer: Layer, tile: Tile) -> float:
        return self.times[layer][
            *tile.patch, tile.channels, 64, tile.warps, tile.stages, self.tma, 0, self.tma
        ]

    def chosen(self, layer: Layer, table: list[Option]) -> float:
        menu = tiles.menu(table, layer.cout, 2, 64, H100)
        work = Work(1, *layer.out, layer.cout, patches=True)  # both timed kernels cut rectangles
        return self.time(layer, tiles.choose(menu, work, H100).tile)

    def excess(self, layers: Iterable[Layer], table: list[Option]) -> float:
        """Over the best of all timed tiles, which include persistent ones that the kernels do not have."""
        return _excess(
            filter(self.takes, layers), lambda x: self.chosen(x, table), lambda x: min(self.times[x].values())
        )

    def rivals(self, width: int, trunks: list[str]) -> list[Option]:
        """Of all menus of this width, the best for its layers, on average over the trunks."""
        groups = [[x for x in TRUNKS[trunk] if min(x.cout, tiles.WIDEST) == width] for trunk in trunks]
        tables = (
            list(map(Option, chosen, waves))
            for chosen in itertools.combinations(RIVALS[width], MOST_RIVALS[width])
            for waves in itertools.product(WAVES, repeat=len(chosen))
        )
        return min(tables, key=lambda table: sum(self.excess(group, table) for group in groups))

    def fit(self, trunks: list[str]) -> list[Option]:
        return [option for width in RIVALS for option in self.rivals(width, trunks)]


POINTERS, TMA = Kernel("triton-pointers", tma=False), Kernel("triton-tma", tma=True)
SHIPPED = {POINTERS: tiles.POINTERS, TMA: tiles.TMA}


def _distinct(trunks: list[str]) -> list[Layer]:
    return sorted({layer for trunk in trunks for layer in TRUNKS[trunk]})


def _describable(layer: Layer) -> bool:
    """Not a stem, which is the only oblong window, and not a strided window."""
    return layer.r == layer.s and 1 in (layer.stride, layer.r)


def _excess(layers: Iterable[Layer], time: Callable[[Layer], float], base: Callable[[Layer], float]) -> float:
    layers = list(layers)
    return sum(map(time, layers)) / sum(map(base, layers)) - 1


def tma_over_pointers(layers: Iterable[Layer]) -> float:
    """Each kernel on its chosen tiles. It is negative where descriptors win."""
    return _excess(layers, lambda x: TMA.chosen(x, tiles.TMA), lambda x: POINTERS.chosen(x, tiles.POINTERS))


def contested(layers: Iterable[Layer]) -> list[Layer]:
    """Those that the descriptor kernel takes from the pointer kernel, where both were timed."""
    return [layer for layer in layers if TMA.takes(layer) and POINTERS.takes(layer)]


def unseen(layers: Iterable[Layer]) -> list[Layer]:
    return [layer for layer in layers if layer not in _distinct(FITTED)]


def longest_sum_that_tma_wins() -> int:
    wide = (
        layer for layer in _distinct(FITTED) if _describable(layer) and layer.cout >= SMALLEST.tile.channels
    )
    return max(products(layer) for layer in wide if tma_over_pointers([layer]) < 0)


def main() -> None:
    for kernel in SHIPPED:
        print(kernel.name, *kernel.fit(FITTED), sep="\n  ")
    print("the longest sum that descriptors win:", longest_sum_that_tma_wins())
    print("\nOver the best tiles; in brackets, on the layers that no fitted trunk has")
    print(f"{'':34}{'pointers':18}{'descriptors':18}descriptors over pointers")
    for trunk, layers in TRUNKS.items():
        groups = [layers] if trunk in FITTED else [layers, unseen(layers)]
        columns = [[kernel.excess(group, table) for group in groups] for kernel, table in SHIPPED.items()]
        columns.append([tma_over_pointers(contested(group)) for group in groups])
        cells = (f"{whole:+.1%}" + "".join(f" ({x:+.1%})" for x in new) for whole, *new in columns)
        print(
            f"{trunk:24}{'fitted' if trunk in FITTED else 'held out':10}" + "".join(f"{x:18}" for x in cells)
        )
    print("\nOver the best tiles, when fitted to all the other trunks")
    for trunk, layers in TRUNKS.items():
        others = [other for other in TRUNKS if other != trunk]
        print(f"{trunk:34}" + "".join(f"{k.excess(layers, k.fit(others)):<+18.1%}" for k in SHIPPED))


if __name__ == "__main__":
    main()
