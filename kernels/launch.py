"""A kernel bound to its arguments, and the layout of the tensors that kernels take.

Activations are N x H x W x pitch tensors. The channels past the real ones hold finite values that nothing
depends on, so that every access is a whole, aligned vector. A tensor is contiguous, or a slice: whole vectors
of 8 among the channels of a wider one, whose others a kernel must neither read nor write. INT8 comes in
vectors of 16.
"""

import contextvars
import inspect
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from torch.utils._pytree import tree_leaves
from triton.tools.tensor_descriptor import TensorDescriptor


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, except that the value of a `tl.int32` argument never causes another compilation."""
    sizes = [name for name, kind in inspect.get_annotations(function).items() if kind is tl.int32]
    return triton.jit(function, do_not_specialize=sizes)


def lanes(tensor: Tensor) -> tuple[int, int]:
    """The pitch as a count of vectors and their length. Their product is a pitch known to be aligned."""
    length = 16 if tensor.itemsize == 1 else 8 if tensor.shape[3] % 8 == 0 else 4
    return tensor.shape[3] // length, length


def spacing(tensor: Tensor) -> int:
    """How far apart its pixels lie, in those vectors."""
    apart = tensor.shape[3] if tensor.is_contiguous() else tensor.stride(2)  # a side of 1 may have any stride
    return apart // lanes(tensor)[1]


@dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    constants: dict[str, Any]
    alternatives: tuple["Launch", ...] = ()  # on the tiles that the same layer gets at other image sizes
    split: bool = False  # whether blocks share a sum, which the kernel finds out at run time

    @property
    def leaves(self) -> list[Any]:
        """The arguments, flat, with each descriptor as its tensor."""
        return [x.base if isinstance(x, TensorDescriptor) else x for x in tree_leaves(self.args)]

    @property
    def configuration(self) -> tuple:
        """Equal for launches that run the same code paths."""
        types = tuple(x.dtype if isinstance(x, Tensor) else type(x) for x in self.leaves)
        return self.kernel.__name__, tuple(self.constants.items()), types, self.split

    def __call__(self) -> None:
        self.kernel[self.grid](*self.args, **self.constants)

    def compile(self) -> list[Any]:
        return [x.kernel.warmup(*x.args, grid=x.grid, **x.constants) for x in (self, *self.alternatives)]


def compile_all(launches: Iterable[Launch]) -> None:
    """Compiles on several cores at once, and for every image size, so that a later size compiles nothing."""
    if triton.knobs.runtime.interpret:
        return

    def compile_in_parallel() -> None:
        with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool, triton.AsyncCompileMode(pool):
            for launch in launches:
                launch.compile()

    # In a context of its own, because Triton 3.6 stays in that mode after an error or Ctrl-C.
    contextvars.copy_context().run(compile_in_parallel)
