"""Fits the Hopper kernel's time model on some trunks, and judges its tile choice on the others.

Run with `python bench/tiles_hopper.py`; the fit needs SciPy. Split and alternating tiles have no timings, so
the choice is judged among the rest.
"""

import math

from layers import H100, TRUNKS, Layer, timings

from fastseg.kernels import hopper, hopper_tiles
from fastseg.kernels.hopper_tiles import Costs

FITTED = ["pan-resnet18 512x512", "fcn-resnet50 512x512"]
SEEN = {layer for name in FITTED for layer in TRUNKS[name]}
TIMES, INT8_TIMES = (
    {
        layer: {hopper.Tile(*tile): time for tile, time in times.items()}
        for layer, times in timings("hopper", dtype).items()
    }
    for dtype in ("fp16", "int8")
)


def as_hopper(layer: Layer, int8: bool = False) -> hopper.Layer:
    """A layer of 24 channels was timed with tiles of one line."""
    line, window, skip = hopper.line(int8), 2 if layer.pool else 1, bool(layer.residual)
    term = hopper.Term(layer.cin // line, (layer.r, layer.s), (layer.stride,) * 2, (layer.dilation,) * 2)
    size = math.ceil(layer.out[0] / window), math.ceil(layer.out[1] / window)
    plain = hopper.Layer(1, size, max(layer.cout, line), (term,), (window, window), skip)
    return plain._replace(int8_sum=int8, int8_skip=int8 and skip, int8_result=int8)


def fit() -> Costs:
    """Least squares on logarithms, from round first guesses."""
    from scipy.optimize import least_squares

    samples = [
        (as_hopper(layer), tile, pieces, time)
        for layer in sorted(SEEN)
        for tile, time in TIMES[layer].items()
        if tile in hopper_tiles.ranked(as_hopper(layer), H100)
        if (pieces := hopper.cut(as_hopper(layer), tile, H100.shared_memory))
    ]

    def errors(logs: list[float]) -> list[float]:
        costs = Costs(*map(math.exp, logs))
        return [math.log(hopper_tiles.estimate(*sample, H100, costs) / time) for *sample, time in samples]

    guess = [2.0, 0.5, 0.001, 0.01, 0.01, 0.1, 0.5, 0.3, 0.5, 0.002, 0.03, 0.5, 4.0]
    logs = least_squares(errors, list(map(math.log, guess))).x
    return Costs(*(float(f"{math.exp(log):.3g}") for log in logs))


def excess(layers: list[Layer], int8: bool = False) -> float:
    """The chosen tiles' time over the best tiles', less one. Only wide layers were timed in INT8."""
    times = INT8_TIMES if int8 else TIMES
    layers = [layer for layer in layers if not int8 or layer in times]

    def chosen(layer: Layer) -> float:
        return next(
            times[layer][t] for t in hopper_tiles.ranked(as_hopper(layer, int8), H100) if t in times[layer]
        )

    return sum(map(chosen, layers)) / sum(min(times[layer].values()) for layer in layers) - 1


def main() -> None:
    print(f"fitted: {fit()}\nin use: {Costs()}\n")
    print(f"{'trunk':26}{'all layers':>12}{'unseen layers':>15}{'INT8':>8}")
    for name, layers in TRUNKS.items():
        unseen = [layer for layer in layers if layer not in SEEN]
        note = "fitted" if name in FITTED else f"{excess(unseen):.1%}" if unseen else "none"
        print(f"{name:26}{excess(layers):12.1%}{note:>15}{excess(layers, int8=True):8.1%}")


if __name__ == "__main__":
    main()
