"""One plan, made real: its memory, its launches and, on a GPU, its CUDA graph."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from fastseg.backends import Buffer, Memory
from fastseg.errors import InputError, one_line
from fastseg.ir import Node, ops
from fastseg.plan import Layout, Plan

T = TypeVar("T")
SPARE_BYTES = 64  # the C++ kernels read whole vectors, even at a buffer's last pixel


class Engine:
    """Calls take turns, because they share the arena."""

    def __init__(self, plan: Plan, checked: bool) -> None:
        """A `checked` engine notices values that do not fit FP16."""
        self.plan = plan
        self._device = plan.target.device
        self._lock = threading.Lock()
        self._overflow = torch.zeros(1, dtype=torch.int32, device=self._device) if checked else None
        try:
            self._arena = torch.empty(plan.arena_bytes + SPARE_BYTES, dtype=torch.uint8, device=self._device)
        except RuntimeError as error:
            needed = f"{plan.arena_bytes / 2**30:.1f} GiB on {plan.target}"
            raise InputError(
                f"an input of {plan.graph.input.shape} needs {needed}: {one_line(error)}"
            ) from error
        buffers = {node: self._standing_buffer(node) for node in plan.graph.nodes if not node.inputs}
        for task in plan.tasks:
            buffers[task.node] = _buffer(self._arena[task.offset :], plan.layouts[task.node], task.node)
        self._input = buffers[plan.graph.input].nchw
        self._outputs = [buffers[output].nchw for output in plan.graph.outputs]
        self._buffers = buffers  # some launches hold only addresses
        self.launches = [
            task.backend.build(task.node, Memory(buffers, self._arena[task.scratch], self._overflow))
            for task in plan.tasks
        ]
        for backend in {task.backend for task in plan.tasks}:
            backend.prepare(
                run for task, run in zip(plan.tasks, self.launches, strict=True) if task.backend is backend
            )

    def run(self, x: Tensor, take: Callable[[Tensor], T]) -> list[T] | None:
        """`take` of each output, or None after an overflow. `take` must copy: the memory is reused.

        `x` is N x C x H x W, with any strides and on any device.
        """
        with self._lock:
            self._input.copy_(x)
            self._launch_all()
            if self._overflow is not None and self._overflow.item():
                self._overflow.zero_()
                return None
            return [take(output) for output in self._outputs]

    def replay(self) -> None:
        """Runs on whatever input is in place, and on a GPU does not wait."""
        self._launch_all()

    @property
    def memory_bytes(self) -> int:
        """Of activations: the arena, the input and the constants."""
        storages = (buffer.data.untyped_storage() for buffer in self._buffers.values())
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    def _launch_all(self) -> None:
        with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
            for launch in self.launches:
                launch()

    def _standing_buffer(self, node: Node) -> Buffer:
        """The input and the constants stay out of the arena, so that their spare channels stay zero."""
        layout = self.plan.layouts[node]
        buffer = _buffer(
            torch.zeros(layout.size + SPARE_BYTES, dtype=torch.uint8, device=self._device), layout, node
        )
        if isinstance(node.op, ops.Constant):
            buffer.nchw.copy_(node.op.value)
        return buffer


class CudaEngine(Engine):
    def __init__(self, plan: Plan, checked: bool) -> None:
        super().__init__(plan, checked)
        self._report = torch.zeros(1, dtype=torch.int32).pin_memory()
        self._reported = self._report.numpy()
        self._stream = torch.cuda.current_stream()
        self._graph = None
        if all(task.node.op.capturable for task in plan.tasks if isinstance(task.node.op, ops.Foreign)):
            self._launch_all()  # loads the kernels, which a capture must not do
            if self._overflow is not None:
                self._overflow.zero_()
            self._graph = _capture(self._launch_all)
        self._stream.synchronize()

    def run(self, x: Tensor, take: Callable[[Tensor], T]) -> list[T] | None:
        with self._lock, torch.cuda.device(self._device):
            stream = torch.cuda.current_stream(self._device)
            if stream != self._stream:
                self._move_to(stream)
            self._input.copy_(x)
            self.replay()
            results = [take(output) for output in self._outputs]
            if self._overflow is None:
                return results
            stream.synchronize()
            if self._reported[0]:
                self._overflow.zero_()
                return None
            return results

    def replay(self) -> None:
        self._graph.replay() if self._graph else self._launch_all()

    def _launch_all(self) -> None:
        super()._launch_all()
        if self._overflow is not None:
            self._report.copy_(self._overflow, non_blocking=True)

    def _move_to(self, stream: torch.cuda.Stream) -> None:
        """The last call may still be running on the stream that it used."""
        stream.wait_stream(self._stream)
        self._stream = stream

    def __del__(self) -> None:
        # torch reuses freed memory at once on the stream that allocated it, even if another still uses it.
        with contextlib.suppress(Exception):
            self._stream.synchronize()


def build(plan: Plan, checked: bool) -> Engine:
    if plan.target.device.type != "cuda":
        return Engine(plan, checked)
    with torch.cuda.device(plan.target.device):
        return CudaEngine(plan, checked)


def _buffer(memory: Tensor, layout: Layout, node: Node) -> Buffer:
    return Buffer(memory[: layout.size].view(layout.dtype).view(layout.shape), node.shape.c)


def _capture(launch: Callable[[], Any]) -> torch.cuda.CUDAGraph:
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
