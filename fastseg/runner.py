"""Runs one static graph in FP16 where that is right, and in FP32 where it is not."""

import logging
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from fastseg import engine, passes
from fastseg.building import building
from fastseg.ir import ops
from fastseg.network import Static
from fastseg.plan import Plan, plan
from fastseg.target import Target

T = TypeVar("T")
log = logging.getLogger("fastseg")


class Runner:
    """Plans at once, and builds each engine when it is first needed."""

    def __init__(self, static: Static, target: Target, precision: str) -> None:
        self.static = static
        self._target = target
        self._graph = passes.optimise(static.graph)
        half = precision == "fp16" or (precision == "auto" and target.card is not None and self._suits_half())
        self._checked = half and precision == "auto"
        self.plan = self._plan(torch.float16 if half else torch.float32)
        self._first: engine.Engine | None = None
        self._rerun: engine.Engine | None = None

    def __call__(self, x: Tensor, take: Callable[[Tensor], T]) -> list[T]:
        results = (self._first or self.build()).run(x, take)
        if results is None:
            results = (self._rerun or self._build_rerun()).run(x, take)
        assert results
        return results

    def build(self) -> engine.Engine:
        with building():
            self._first = self._first or engine.build(self.plan, self._checked)
            return self._first

    def _build_rerun(self) -> engine.Engine:
        with building():
            if self._rerun is None:
                log.warning(
                    "A value did not fit FP16, so such calls run again in FP32; try precision='fp32'."
                )
                self._rerun = engine.build(self._plan(torch.float32), checked=False)
            return self._rerun

    def _plan(self, dtype: torch.dtype) -> Plan:
        return plan(self._graph, self._target, dtype, self.static.weights)

    def _suits_half(self) -> bool:
        """Kernels flag results, not weights. And a model that runs whole in PyTorch gains nothing."""
        for node in self._graph.nodes:
            match node.op:
                case ops.Foreign(whole_model=True):
                    return False
                case ops.Conv(weight) | ops.Deconv(weight) if not self._fits_half(weight):
                    return False
        return True

    def _fits_half(self, weight: Tensor) -> bool:
        return self.static.weights.get(
            weight, "fits", lambda: bool(torch.stack(weight.aminmax()).half().isfinite().all())
        )
