"""Dependent launch: a kernel starts while the one ahead still runs, and waits before it touches memory."""

from dataclasses import replace

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .launch import Launch


def chained(launch: Launch) -> Launch:
    """Needs sm_90. The interpreter runs one kernel at a time, and has no such instructions."""
    extra = {"CHAINED": not triton.knobs.runtime.interpret, "launch_pdl": True}
    alternatives = tuple(map(chained, launch.alternatives))
    return replace(launch, constants=launch.constants | extra, alternatives=alternatives)


@triton.jit
def take_turn(CHAINED: tl.constexpr, RUN_AHEAD: tl.constexpr = False) -> None:
    """Every kernel's first statement. With `RUN_AHEAD`, the next launch starts even before the wait ends."""
    if CHAINED:
        if RUN_AHEAD:
            gdc_launch_dependents()
            gdc_wait()
        else:
            gdc_wait()
            gdc_launch_dependents()
