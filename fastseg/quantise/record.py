"""What calibration found."""

from dataclasses import dataclass, field

SMALLEST_SCALE, LARGEST_SCALE = 1e-12, 1e12  # so that their products and ratios fit FP32


@dataclass(frozen=True)
class Calibration:
    agreement: float  # the share of the held-out frames' masks that is as in FP32
    frames: int  # that gave the ranges
    held_out: int  # the further frames that gave `agreement`
    kept_wide: int  # layers, to reach `min_agreement`
    scales: tuple[tuple[str, float], ...] = field(repr=False)  # of each layer's input, by the layer's name

    def __str__(self) -> str:
        frames, wide = _counted(self.held_out, "held-out frame"), _counted(self.kept_wide, "sensitive layer")
        return (
            f"agreement with FP32: {self.agreement:.2%} of the mask on {frames}, "
            f"after calibration on {self.frames}; {wide} kept wide"
        )


def _counted(count: int, thing: str) -> str:
    return f"{count} {thing}{'s' * (count != 1)}"
