"""Random small networks of every op that has a kernel."""

import random

import torch
import torch.nn.functional as F
from torch import nn

ACTIVATIONS = [
    nn.ReLU, nn.ReLU6, nn.Hardswish, nn.Hardsigmoid, nn.SiLU, nn.Mish, nn.ELU, nn.Sigmoid, nn.Tanh, nn.GELU,
    lambda: nn.GELU("tanh"), lambda: nn.LeakyReLU(0.1), lambda: nn.LeakyReLU(-0.5),
    lambda: nn.Hardtanh(-0.5, 2),
]  # fmt: skip
WIDTHS = [1, 3, 4, 8, 8, 12, 16, 16, 21, 32]


class RandomNetwork(nn.Module):
    """Each block reads the last value, or an earlier one, so that many values have several readers."""

    def __init__(self, seed, blocks=8, continuous=False, widths=WIDTHS):
        """`continuous` leaves out unpooling, where FP16 may rightly choose another winner."""
        super().__init__()
        self.rng, self.widths = random.Random(seed), widths
        torch.manual_seed(seed)
        self.layers, self.steps = nn.ModuleList(), []
        batch, size = self.rng.choice([1, 1, 2]), (self.rng.randint(7, 15), self.rng.randint(7, 15))
        self.inputs = [
            torch.randn(batch, self.rng.choice([1, 3, 5]), *size) for _ in range(1 + (seed % 4 == 3))
        ]
        self.values = list(self.inputs)
        kinds = [kind for kind in BLOCKS if not (continuous and kind is unpool)]
        with torch.no_grad():
            while len(self.steps) < blocks:
                first = (
                    len(self.values) - 1 if self.rng.random() < 0.7 else self.rng.randrange(len(self.values))
                )
                reads = [first, *(self.rng.randrange(len(self.values)) for _ in range(2))]
                # The seed names the second block, so that few networks cover every kind.
                kind = {0: conv, 1: kinds[seed % len(kinds)]}.get(len(self.steps)) or self.rng.choice(kinds)
                step = kind(self, *(self.values[i] for i in reads))
                self.eval()
                y = step(self.layers, *(self.values[i] for i in reads))
                if min(y.shape[2:]) >= 4 and max(y.shape[2:]) <= 32 and 1e-2 < y.abs().max() < 100:
                    self.steps.append((step, reads))
                    self.values.append(y)
        read = {i for _, reads in self.steps for i in reads[:1]}
        self.returned = [i for i in range(len(self.inputs), len(self.values)) if i not in read]
        self.requires_grad_(False)
        del self.values, self.rng

    def forward(self, *inputs):
        values = list(inputs)
        for step, reads in self.steps:
            values.append(step(self.layers, *(values[i] for i in reads)))
        return tuple(values[i] for i in self.returned)

    def add(self, *layers):
        """Steps name layers by index, so that a copy of the network uses its own."""
        for layer in layers:
            if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
                nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
            elif isinstance(layer, nn.BatchNorm2d | nn.GroupNorm | nn.LayerNorm | nn.PReLU):
                for parameter in layer.parameters():
                    parameter.data.normal_()  # half of the scales are negative
            if isinstance(layer, nn.BatchNorm2d):
                layer.running_mean.normal_(), layer.running_var.uniform_(0.5, 2)
        self.layers.append(nn.Sequential(*layers))
        return len(self.layers) - 1

    def width(self):
        return self.rng.choice(self.widths)

    def activation(self):
        layer = self.rng.choice([nn.ReLU] * 5 + ACTIVATIONS)()
        layer.inplace = self.rng.random() < 0.5
        return layer

    def ending(self, channels):
        """BatchNorm, an activation and a pool: some of them, in any order."""
        layers = [
            nn.BatchNorm2d(channels),
            self.activation(),
            nn.MaxPool2d(2, ceil_mode=self.rng.random() < 0.5),
        ]
        if self.rng.random() < 0.3:
            self.rng.shuffle(layers)
        return [
            layer for layer in layers if self.rng.random() < (0.3 if isinstance(layer, nn.MaxPool2d) else 0.7)
        ]

    def chain(self, *layers):
        index = self.add(*layers)
        return lambda net, x, *_: net[index](x)

    def resizer(self):
        mode, aligned = self.rng.choice(
            [("nearest", None), ("nearest-exact", None), *[("bilinear", a) for a in (False, True)]]
        )
        return lambda x, like: F.interpolate(x, like.shape[2:], mode=mode, align_corners=aligned)


def conv(net, x, *_):
    window, dilation, out = net.rng.choice([1, 1, 2, 3, 3, 3, 5]), net.rng.choice([1, 1, 2]), net.width()
    options = net.rng.choice([1, 1, 1, 2]), window // 2 * dilation + net.rng.choice([0, 0, 0, 2]), dilation
    return net.chain(nn.Conv2d(x.shape[1], out, window, *options), *net.ending(out))


def grouped(net, x, *_):
    channels, window = x.shape[1], net.rng.choice([3, 3, 5])
    groups = net.rng.choice([channels, *(g for g in (2, 3, 4) if channels % g == 0)])
    out = channels * net.rng.choice([1, 1, 2])
    return net.chain(
        nn.Conv2d(channels, out, window, net.rng.choice([1, 2]), window // 2, groups=groups), *net.ending(out)
    )


def deconv(net, x, *_):
    window, stride, padding, extra = net.rng.choice(
        [(4, 2, 1, 0), (3, 2, 1, 1), (2, 2, 0, 0), (3, 1, 1, 0), (2, 1, 0, 0)]
    )
    out = net.width()
    return net.chain(nn.ConvTranspose2d(x.shape[1], out, window, stride, padding, extra), *net.ending(out))


def residual(net, x, *_):
    """One layer used twice, and sums in place."""
    index = net.add(nn.Conv2d(x.shape[1], x.shape[1], 3, padding=1), nn.BatchNorm2d(x.shape[1]))

    def step(layers, x, *_):
        y = layers[index](layers[index](x).relu_())
        y += x
        return y.relu_()

    return step


def merge(net, x, other, _):
    index, resize = net.add(nn.Conv2d(other.shape[1], net.rng.choice([1, x.shape[1]]), 1)), net.resizer()
    combine = net.rng.choice([torch.add, torch.mul, torch.sub, lambda a, b: 1 - a * b.sigmoid()])
    return lambda layers, x, other, _: combine(x, resize(layers[index](other), x))


def concatenate(net, *parts):
    count, resize = net.rng.choice([2, 3]), net.resizer()
    channels, out = sum(part.shape[1] for part in parts[:count]), net.width()
    after = net.rng.choice(
        [[], [nn.Conv2d(channels, out, 1)], [nn.Conv2d(channels, out, 3, padding=1), nn.ReLU()]]
    )
    index = net.add(*after)
    return lambda layers, *parts: layers[index](
        torch.cat([resize(part, parts[0]) for part in parts[:count]], 1)
    )


def decoder(net, x, *_):
    inner, out = net.width(), net.width()
    down = net.add(nn.Conv2d(x.shape[1], inner, 3, 2, 1), nn.ReLU())
    up = net.add(nn.Conv2d(inner + x.shape[1], out, 3, padding=1), *net.ending(out))

    def step(layers, x, *_):
        x = F.pad(x, (0, x.shape[3] % 2, 0, x.shape[2] % 2))
        return layers[up](torch.cat([F.interpolate(layers[down](x), scale_factor=2), x], 1))

    return step


def excite(net, x, *_):
    channels, inner = x.shape[1], net.width()
    last = net.rng.choice([nn.Sigmoid, nn.Hardsigmoid])()
    pool = net.rng.choice([nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d])(1)
    gate = net.add(pool, nn.Conv2d(channels, inner, 1), net.activation(), nn.Conv2d(inner, channels, 1), last)
    spatial = net.add(nn.Conv2d(channels, 1, 1), nn.Sigmoid())
    project = net.add(*net.rng.choice([[], [nn.Conv2d(channels, inner, 1)]]))
    if net.rng.random() < 0.3:
        return lambda layers, x, *_: x * layers[gate](x) + x * layers[spatial](x)
    return lambda layers, x, *_: layers[project](layers[gate](x) * x)


def pool(net, *_):
    ceil, counted = net.rng.random() < 0.5, net.rng.random() < 0.5
    return net.chain(net.rng.choice([
        nn.MaxPool2d(3, 2, 1, ceil_mode=ceil), nn.MaxPool2d(3, 1, 1), nn.AvgPool2d(2, ceil_mode=ceil),
        nn.AvgPool2d(3, 2, 1, ceil, counted), nn.AdaptiveAvgPool2d((4, 6)),
    ]))  # fmt: skip


def unpool(net, x, *_):
    out = net.width()
    before, inside = net.add(nn.Conv2d(x.shape[1], out, 3, padding=1)), net.add(nn.Conv2d(out, out, 1))
    ceil = net.rng.random() < 0.5
    # Where two pixels of a window differ only by rounding, either may win.
    y = net.layers[before](x)
    gaps = (
        F.interpolate(F.max_pool2d(y, 2, ceil_mode=True), scale_factor=2)[..., : y.shape[2], : y.shape[3]] - y
    )
    if ((gaps > 0) & (gaps < 1e-6 * y.abs().max())).any():
        return conv(net, x)

    def step(layers, x, *_):
        pooled, indices = F.max_pool2d(layers[before](x), 2, ceil_mode=ceil, return_indices=True)
        return F.max_unpool2d(layers[inside](pooled), indices, 2, output_size=x.shape[2:])

    return step


def resize(net, *_):
    mode = net.rng.choice(["nearest", "bilinear", "bicubic", "area"])
    factor, antialias = net.rng.choice([0.75, 1.5, 2.0]), mode.startswith("bi") and net.rng.random() < 0.4
    return lambda _, x, *__: F.interpolate(x, scale_factor=factor, mode=mode, antialias=antialias)


def normalise(net, x, *_):
    channels, width = x.shape[1], net.rng.choice([8, 12, 16])
    first, kind = nn.Conv2d(channels, width, 3, padding=1), net.rng.randrange(4)
    if kind == 3:
        before, after = net.add(first), net.add(nn.LayerNorm(width), nn.Linear(width, net.width()), nn.GELU())
        return lambda layers, x, *_: layers[after](layers[before](x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
    norm = [nn.GroupNorm(net.rng.choice([1, 4]), width), nn.InstanceNorm2d(width), nn.BatchNorm2d(width)][
        kind
    ]
    return net.chain(first, norm, net.rng.choice([net.activation(), nn.PReLU(width)]))


def softmax(net, *_):
    return net.chain(net.rng.choice([nn.Softmax(1), nn.LogSoftmax(1)]))


def reframe(net, x, *_):
    mode, half = net.rng.choice(["constant", "reflect", "replicate", "circular"]), x.shape[1] // 2
    return net.rng.choice([
        lambda _, x, *__: F.pad(x, (1, 2, 3, 0), mode),
        lambda _, x, *__: x[:, half:, 1:, :-2] * 2,
        lambda _, x, *__: torch.cat(x.chunk(2, 1)[::-1], 1),
        lambda _, x, *__: x[:, -1].tanh().unsqueeze(1),
    ])  # fmt: skip


BLOCKS = [
    conv, grouped, deconv, residual, merge, concatenate, decoder, excite, pool, unpool, resize, normalise,
    softmax, reframe, conv, concatenate,
]  # fmt: skip
