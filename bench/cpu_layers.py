"""Times each kind of convolution on the CPU, beside oneDNN's and torch's matrix product of the same size.

    python bench/cpu_layers.py [--threads N] [NAME ...]

Figures are the least of several interleaved calls. GFLOP/s counts the arithmetic of a direct convolution.
"""

import argparse
import math
from collections.abc import Callable

import torch
from torch import nn

import fastseg
from fastseg.bench.timing import interleaved

# Each layer with the side of its input.
LAYERS: dict[str, Callable[[], tuple[nn.Conv2d, int]]] = {
    "stem": lambda: (nn.Conv2d(3, 64, 7, 2, 3), 512),
    "3x3-64": lambda: (nn.Conv2d(64, 64, 3, padding=1), 128),
    "3x3-64-large": lambda: (nn.Conv2d(64, 64, 3, padding=1), 720),
    "3x3-256": lambda: (nn.Conv2d(256, 256, 3, padding=1), 32),
    "3x3-512-dilated": lambda: (nn.Conv2d(512, 512, 3, padding=2, dilation=2), 32),
    "3x3-512-small": lambda: (nn.Conv2d(512, 512, 3, padding=1), 16),
    "3x3-strided": lambda: (nn.Conv2d(256, 256, 3, 2, 1), 64),
    "3x3-atrous": lambda: (nn.Conv2d(2048, 256, 3, padding=24, dilation=24), 32),
    "3x3-grouped": lambda: (nn.Conv2d(256, 256, 3, padding=1, groups=32), 64),
    "3x3-depthwise": lambda: (nn.Conv2d(144, 144, 3, padding=1, groups=144), 128),
    "3x3-head": lambda: (nn.Conv2d(16, 2, 3, padding=1), 512),
    "1x1-shallow": lambda: (nn.Conv2d(64, 256, 1), 128),
    "1x1-deep": lambda: (nn.Conv2d(1024, 256, 1), 32),
    "dense": lambda: (nn.Conv2d(24, 1024, 42), 42),
}


def measure(conv: nn.Conv2d, side: int) -> str:
    x = torch.randn(1, conv.in_channels, side, side).contiguous(memory_format=torch.channels_last)
    fast = fastseg.compile(conv, device="cpu")
    pixels = math.prod(fast(x).shape[2:])
    engine = fast.engine(x)
    assert engine
    geometry = (conv.padding, conv.stride, conv.dilation, conv.groups)
    packed = torch.ops.mkldnn._reorder_convolution_weight(conv.weight, *geometry, list(x.shape))
    calls = [
        engine.replay,
        lambda: torch.ops.mkldnn._convolution_pointwise(x, packed, conv.bias, *geometry, "none", [], ""),
    ]
    if conv.kernel_size == (1, 1):
        rows, weight = x.permute(0, 2, 3, 1).flatten(0, 2), conv.weight.flatten(1).T.contiguous()
        out = torch.empty(pixels, conv.out_channels)
        calls.append(lambda: torch.mm(rows, weight, out=out))
    ours, *others = map(min, interleaved(calls, x.device, 0.25))
    rate = 2 * conv.weight.numel() * pixels / ours / 1e9
    return f"{engine.launches[-1].method:10}{rate:8.0f}" + "".join(
        f"{1e3 * t:10.2f}" for t in (ours, *others)
    )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(LAYERS))
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(LAYERS):
        parser.error(f"there is no layer {unknown.pop()}")
    torch.set_num_threads(arguments.threads)
    print(f"{'layer':17}{'method':10}{'GFLOP/s':>8}{'ms':>10}{'oneDNN':>10}{'torch.mm':>10}")
    for name in arguments.names or LAYERS:
        print(f"{name:17}{measure(*LAYERS[name]())}", flush=True)


if __name__ == "__main__":
    main()
