"""An engine that launches step by step."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

from fastseg.backends import Launch, Memory
from fastseg.engine import selfcheck
from fastseg.engine.buffers import allocate
from fastseg.extension import native
from fastseg.plan import Plan

T = TypeVar("T")


class Engine:
    """Calls take turns, because they share the arena."""

    def __init__(self, plan: Plan, checked: bool) -> None:
        """A `checked` engine notices values that do not fit FP16."""
        self.plan = plan
        self._device = plan.target.device
        self._lock = threading.RLock()
        self._overflows = 0
        self._overflow = self._new_flag() if checked else None
        self._arena, self._buffers = allocate(plan)
        self._inputs = {index: self._buffers[node].nhwc for index, node in plan.graph.inputs.items()}
        self._outputs = [self._buffers[output].nchw for output in plan.graph.outputs]
        self._stretches = list(_stretches(plan))
        self.launches = []
        memories = []
        for task in plan.tasks:
            cells = self._buffers[task.cells] if task.cells else None
            results = tuple(self._buffers[result] for result in task.results)
            scratch = self._arena[task.scratch]
            memories.append(Memory(self._buffers, scratch, self._overflow, cells, task.settled, results))
            with selfcheck.blaming(task, "be built"):
                self.launches.append(task.backend.build(task.node, memories[-1]))
        selfcheck.check_new_kernels(plan, self.launches, memories)
        selfcheck.check_tensorrt(plan, self.launches, memories, self._inputs.values())
        self.clear_flag()

    def run(self, x: Tensor, take: Callable[[Tensor], T], *more: Tensor) -> list[T] | None:
        """`take` of each output, or None after an overflow. `take` must copy: the memory is reused.

        `x` and any `more` inputs are N x H x W x C, with any strides and on any device. Outputs are NCHW.
        """
        with self._lock:
            results, ticket = self.submit(x, take, *more)
            return None if self.overflowed(ticket) else results

    def submit(self, x: Tensor, take: Callable[[Tensor], T], *more: Tensor) -> tuple[list[T], int]:
        """As `run`, but on a GPU does not wait. Once the results are there, give `overflowed` the ticket."""
        with self._lock:
            for index, place in self._inputs.items():
                place.copy_(more[index - 1] if index else x)
            self.replay()
            return [take(output) for output in self._outputs], self._overflows

    def overflowed(self, ticket: int) -> bool:
        """The flag does not say which call set it, so every call that was under way counts as spoiled."""
        with self._lock:
            if self._overflow is not None and self._flag_is_set():
                self.clear_flag()
                self._overflows += 1
            return ticket != self._overflows

    def replay(self) -> None:
        """Runs on whatever input is in place, and on a GPU does not wait."""
        self._launch_all()

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        """Undoes what launches do inside it, such as adding to a skip in place over and over."""
        before = self._arena.clone()
        yield
        self._arena.copy_(before)
        self.clear_flag()

    @property
    def memory_bytes(self) -> int:
        """Of activations: the arena, the input, the constants, the backgrounds and the threads' scratch."""
        storages = (buffer.data.untyped_storage() for buffer in self._buffers.values())
        tasks = zip(self.plan.tasks, self.launches, strict=True)
        workspace = max((task.backend.workspace_bytes(launch) for task, launch in tasks), default=0)
        return workspace + sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    def _launch_all(self) -> None:
        with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
            for stretch, uses_crew in self._stretches:
                run = functools.partial(_in_turn, self.launches[stretch])
                native.gather_crew(torch.get_num_threads(), run) if uses_crew else run()

    def _flag_is_set(self) -> bool:
        return self._overflow is not None and bool(self._overflow)

    def _new_flag(self) -> Tensor:
        return torch.zeros(1, dtype=torch.int32, device=self._device)

    def clear_flag(self) -> None:
        if self._overflow is not None:
            self._overflow.zero_()


def _stretches(plan: Plan) -> Iterator[tuple[slice, bool]]:
    """Launches in a row, and whether one crew of threads serves them all."""
    start, on_cpu = 0, plan.target.device.type == "cpu"
    for uses_crew, tasks in itertools.groupby(plan.tasks, lambda task: on_cpu and task.backend.uses_crew):
        end = start + len(list(tasks))
        yield slice(start, end), uses_crew
        start = end


def _in_turn(launches: list[Launch]) -> None:
    for launch in launches:
        launch()
