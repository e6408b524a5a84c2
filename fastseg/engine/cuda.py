"""An engine that replays one CUDA graph."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from fastseg.backends import TorchBackend
from fastseg.engine import selfcheck
from fastseg.engine.base import Engine
from fastseg.ir import ops
from fastseg.plan import Plan

T = TypeVar("T")
MOST_STAGED_BYTES = 2**26  # of pinned memory, which the system cannot page out


class CudaEngine(Engine):
    def __init__(self, plan: Plan, checked: bool) -> None:
        self._report = torch.zeros(1, dtype=torch.int32).pin_memory()
        self._reported = self._report.numpy()
        self._stream = torch.cuda.current_stream()
        self._graph: torch.cuda.CUDAGraph | None = None
        super().__init__(plan, checked)
        if all(task.node.op.capturable for task in plan.tasks if isinstance(task.node.op, ops.Region)):
            self._capture()
        self._stream.synchronize()
        self.clear_flag()

    def run(self, x: Tensor, take: Callable[[Tensor], T], *more: Tensor) -> list[T] | None:
        """What precedes the replay adds to the latency; what follows it runs while the GPU works."""
        with self._lock:
            if x.is_cpu and not more and self._staging:
                return self._run_for_host(x, take, *self._staging)
            results, ticket = self.submit(x, take, *more)
            if self._overflow is None:
                return results
            self._stream.synchronize()
            return None if self.overflowed(ticket) else results

    def submit(self, x: Tensor, take: Callable[[Tensor], T], *more: Tensor) -> tuple[list[T], int]:
        with self._lock:
            self._follow_caller()
            return super().submit(x, take, *more)

    def replay(self) -> None:
        if self._graph:
            self._graph.replay()
        else:
            with torch.cuda.device(self._device):
                self._launch_all()

    def _run_for_host(
        self, x: Tensor, take: Callable[[Tensor], T], staged: Tensor, *outputs: Tensor
    ) -> list[T] | None:
        """Through pinned memory, which torch fills on several cores; the driver would use one."""
        self._follow_caller()
        self._inputs[0].copy_(staged.copy_(x), non_blocking=True)
        self.replay()
        for on_host, output in zip(outputs, self._outputs, strict=True):
            on_host.copy_(output, non_blocking=True)
        self._stream.synchronize()
        return None if self.overflowed(self._overflows) else [take(output) for output in outputs]

    @functools.cached_property
    def _staging(self) -> list[Tensor]:
        """For the input, then each output. Empty if they are too large, or with only one core to copy."""
        tensors = (self._inputs[0], *self._outputs)
        if sum(tensor.nbytes for tensor in tensors) > MOST_STAGED_BYTES or torch.get_num_threads() == 1:
            return []
        with torch.inference_mode(False):
            return [
                torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").pin_memory() for tensor in tensors
            ]

    def clear_flag(self) -> None:
        with torch.cuda.stream(self._stream):
            super().clear_flag()
        self._reported[0] = 0

    def _flag_is_set(self) -> bool:
        if not self._reported[0]:
            return False
        self._stream.synchronize()  # or a call that is under way could set it again, or lose it
        return True

    def _new_flag(self) -> Tensor:
        """Our kernels write to the host, and only after an overflow, so the check costs no launch."""
        in_pytorch = any(isinstance(task.backend, TorchBackend) for task in self.plan.tasks)
        return super()._new_flag() if in_pytorch else self._report

    def _launch_all(self) -> None:
        super()._launch_all()
        if self._overflow is not None and self._overflow is not self._report:
            self._report.copy_(self._overflow, non_blocking=True)

    def _capture(self) -> None:
        """A run with a wait after each launch loads the kernels, which a capture must not do.

        In the graph, launches overlap. That is a fault's only chance to show, so both runs must agree.
        """
        for place in self._inputs.values():
            selfcheck.randomise(place)
        for task, launch in zip(self.plan.tasks, self.launches, strict=True):
            with selfcheck.blaming(task, "run"):
                launch()
                self._stream.synchronize()
        overlapping = next((task for task in self.plan.tasks if task.backend.name == "hopper"), None)
        if overlapping is None or any(isinstance(task.backend, TorchBackend) for task in self.plan.tasks):
            suspect = next((task for task in self.plan.tasks if task.backend.name == "tensorrt"), None)
            with selfcheck.blaming(suspect, "run in a CUDA graph") if suspect else contextlib.nullcontext():
                self._graph = capture(self._launch_all)
            return
        expected = [output.clone() for output in self._outputs]
        with selfcheck.blaming(overlapping, "run in a CUDA graph"):
            self._graph = capture(self._launch_all)
            self._arena.fill_(255)
            self._graph.replay()
            for output, wanted in zip(self._outputs, expected, strict=True):
                if not ((output == wanted) | ((output != output) & (wanted != wanted))).all():
                    raise RuntimeError("its result differs from that of one launch at a time")

    def _follow_caller(self) -> None:
        """The last call may still be running on the stream that it used."""
        if torch._C._cuda_getCurrentRawStream(self._device.index) == self._stream.cuda_stream:
            return
        stream = torch.cuda.current_stream(self._device)
        stream.wait_stream(self._stream)
        self._stream = stream

    def __del__(self) -> None:
        # torch reuses freed memory at once on the stream that allocated it, even if another still uses it.
        with contextlib.suppress(Exception):
            self._stream.synchronize()


def capture(launch: Callable[[], Any]) -> torch.cuda.CUDAGraph:
    """Unlike `torch.cuda.graph`, does not synchronise the device, and lets other threads launch and copy."""
    graph = torch.cuda.CUDAGraph()
    # torch hands out streams from small pools; other threads are least likely to hold one of these.
    with torch.cuda.stream(torch.cuda.Stream(priority=-1)):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            launch()
        finally:
            graph.capture_end()
    return graph
