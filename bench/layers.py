"""Each tile's time on each convolution of the suite's trunks, on an H100 80GB.

The times are those of prototypes of the kernels, with the same main loops, under torch 2.11, Triton 3.6 and
CUDA 13.0: the median of a CUDA graph that repeats the layer. A stem appears as a window of 64 values.
"""

import csv
import math
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from fastseg.target import Card

H100 = Card("H100", 90, 132, 232448)


class Layer(NamedTuple):
    h: int
    w: int
    cin: int
    cout: int
    r: int = 1
    s: int = 1
    stride: int = 1
    dilation: int = 1
    pad: int = 0
    residual: int = 0
    pool: int = 0

    @property
    def out(self) -> tuple[int, int]:
        down, across = (
            (side + 2 * self.pad - self.dilation * (taps - 1) - 1) // self.stride + 1
            for side, taps in ((self.h, self.r), (self.w, self.s))
        )
        return down, across


def timings(kernel: str, dtype: str = "fp16") -> dict[Layer, dict[tuple[int, ...], float]]:
    """Microseconds by layer and tile.

    A tile of "hopper" is (warpgroups, blocks, channels, per multiprocessor, halo). One of "triton-pointers"
    or "triton-tma" is (rows, columns, channels, depth, warps, stages, TMA, persistent, weights on the left).
    """
    found: dict[Layer, dict[tuple[int, ...], float]] = defaultdict(dict)
    with Path(__file__).with_name("h100-layers.csv").open() as file:
        for row in csv.DictReader(file):
            if (row["kernel"], row["dtype"]) == (kernel, dtype):
                layer = Layer(*(int(row[field]) for field in Layer._fields))
                found[layer][tuple(map(int, row["tile"].split()))] = float(row["us"])
    return dict(found)


def _resnet(depths: list[int], bottleneck: bool, height: int, width: int, fcn: bool = False) -> list[Layer]:
    layers = [Layer(height // 2 + 3, width // 2, 64, 64, 4, 1)]

    def conv(x: tuple[int, ...], cout: int, size: int, *window: int, skip: int = 0) -> tuple[int, ...]:
        stride, dilation = (*window, 1, 1)[:2]
        layers.append(Layer(x[0], x[1], x[2], cout, size, size, stride, dilation, size // 2 * dilation, skip))
        return *layers[-1].out, cout

    x: tuple[int, ...] = (height // 4, width // 4, 64)
    for stage, dilation in enumerate([1, 1, 2, 4] if fcn else [1, 1, 1, 2]):
        middle = 64 << stage
        for block in range(depths[stage]):
            stride = 2 if block == 0 and stage > 0 and dilation == 1 else 1
            if x[2] != (cout := middle * 4 if bottleneck else middle):
                conv(x, cout, 1, stride)
            if bottleneck:
                spread = math.ceil(dilation / 2) if fcn and block == 0 else dilation
                x = conv(conv(conv(x, middle, 1), middle, 3, stride, spread), cout, 1, skip=1)
            else:
                x = conv(conv(x, middle, 3, stride, dilation), cout, 3, 1, dilation, skip=1)
    if fcn:
        conv(conv(x, 512, 3), 24, 1)
    return layers


def _vgg16(side: int) -> list[Layer]:
    layers, cin = [Layer(side + 2, side, 64, 64, 3, 1)], 64
    for cout, depth in [(64, 1), (128, 2), (256, 3), (512, 3), (512, 3)]:
        for i in range(depth):
            layers.append(Layer(side, side, cin, cout, 3, 3, pad=1, pool=i == depth - 1))
            cin = cout
        side = math.ceil(side / 2)
    dense = side - 6
    head = [
        Layer(side, side, 512, 4096, 7, 7),
        Layer(dense, dense, 4096, 4096),
        Layer(dense, dense, 4096, 24),
    ]
    return layers + head


TRUNKS = {
    "pan-resnet18 512x512": _resnet([2, 2, 2, 2], False, 512, 512),
    "pan-resnet34 512x512": _resnet([3, 4, 6, 3], False, 512, 512),
    "pan-resnet50 512x512": _resnet([3, 4, 6, 3], True, 512, 512),
    "pan-resnet34 1024x2048": _resnet([3, 4, 6, 3], False, 1024, 2048),
    "fcn-resnet50 512x512": _resnet([3, 4, 6, 3], True, 512, 512, fcn=True),
    "fcn-resnet50 1024x2048": _resnet([3, 4, 6, 3], True, 1024, 2048, fcn=True),
    "fcn8s-vgg16 500x500": _vgg16(698),
}
