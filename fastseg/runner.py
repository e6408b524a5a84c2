"""Runs one static graph in FP16 where that is right, and in FP32 where it is not."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from fastseg import engine, passes, tuning
from fastseg.backends import Declined, Timed
from fastseg.building import building
from fastseg.engine import Engine
from fastseg.ir import ops
from fastseg.network import Static
from fastseg.passes.quantise import quantise
from fastseg.plan import Fallback, Plan, Policy, fallbacks, plan
from fastseg.quantise.record import Calibration
from fastseg.target import Target

T = TypeVar("T")
log = logging.getLogger("fastseg")


@dataclass(frozen=True)
class Options:
    target: Target
    precision: str
    backend: str
    strict: bool
    tune: bool = False
    calibration: Calibration | None = None  # for "int8"


class Runner:
    """Plans at once, and builds each engine when it is first needed."""

    def __init__(
        self, static: Static, options: Options, policy: Policy, report: Callable[[list[Fallback]], None]
    ) -> None:
        """`report` hears of each engine's fallbacks before it is built, and may forbid them by raising."""
        self.static = static
        self._options, self._policy, self._report = options, policy, report
        if policy.backend == "tensorrt":
            self.graph = passes.tidy(static.graph)
        else:
            self.graph = passes.optimise(static.graph, static.weights)
        on_gpu = options.target.card is not None
        self._checked = options.precision in ("auto", "int8") and on_gpu and self._suits_half()
        half = self._checked or options.precision == "fp16"
        # Values past FP16 are far outside any calibrated range, so a GPU's FP32 plans have no INT8.
        self._in_fp32 = self.graph
        if options.calibration and (half or not on_gpu):
            self.graph = quantise(self.graph, dict(options.calibration.scales), static.weights)
        self.plan = self._plan(torch.float16 if half else torch.float32, {})
        self._first: Engine | None = None
        self._rerun: Engine | None = None

    def __call__(self, x: Tensor, take: Callable[[Tensor], T], *more: Tensor) -> list[T]:
        return self.engine.run(x, take, *more) or self.rerun(x, take, *more)

    @property
    def engine(self) -> Engine:
        return self._first or self.build()

    def rerun(self, x: Tensor, take: Callable[[Tensor], T], *more: Tensor) -> list[T]:
        """In FP32, after an overflow."""
        return (self._rerun or self._build_rerun()).run(x, take, *more) or []

    def build(self) -> Engine:
        with building():
            if self._first is None:
                card = self._options.target.card
                self._first = (
                    tuning.tuned(self._build_timed, card)
                    if card and self._options.tune
                    else self._build(self.plan, {})
                )
                self.plan = self._first.plan
            return self._first

    def _build_timed(self, timed: Timed) -> Engine:
        return self._build(self._plan(self.plan.dtype, timed), timed)

    def _build_rerun(self) -> Engine:
        with building():
            if self._rerun is None:
                log.warning(
                    "A value did not fit FP16, so such calls run again in FP32; try precision='fp32'."
                )
                self._rerun = self._build(self._plan(torch.float32, {}), {})
            return self._rerun

    def _build(self, plan: Plan, timed: Timed) -> Engine:
        """Each kernel that fails is struck off for this card, and the model is planned again without it.

        TensorRT is struck off only for the layers that it failed on.
        """
        failed, declined = plan.target.trust.failed, self._policy.declined
        while True:
            if failed or declined:
                plan = self._plan(plan.dtype, timed)
            self._report(fallbacks(plan))
            try:
                return engine.build(plan, self._checked and plan.dtype == torch.float16)
            except engine.KernelFailure as failure:
                failed[failure.kernel] = str(failure)
            except Declined as failure:
                declined.update(failure.causes)

    def _plan(self, dtype: torch.dtype, timed: Timed) -> Plan:
        graph = self._in_fp32 if dtype == torch.float32 and self._checked else self.graph
        return plan(graph, self._options.target, dtype, self.static.weights, timed, self._policy)

    def _suits_half(self) -> bool:
        """Kernels flag results, not constants. And a model that runs whole in PyTorch gains nothing."""
        for node in self.graph.nodes:
            match node.op:
                case ops.Foreign(whole_model=True):
                    return False
                case ops.Conv(weight) | ops.Deconv(weight) if not self._fits_half(weight):
                    return False
                case ops.Paste(table=table) if not table.half().isfinite().all():
                    return False
        return True

    def _fits_half(self, weight: Tensor) -> bool:
        return self.static.weights.get(
            weight, "fits", lambda: bool(torch.stack(weight.aminmax()).half().isfinite().all())
        )
