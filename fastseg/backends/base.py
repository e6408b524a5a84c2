"""What a backend is, and what it is given."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias, TypeVar

import torch
from torch import Tensor

from fastseg.ir import Node
from fastseg.target import Target

T = TypeVar("T")
Launch: TypeAlias = Callable[[], None]


@dataclass(frozen=True)
class Buffer:
    data: Tensor  # contiguous N x H x W x pitch; the channels past the real ones must stay finite
    channels: int

    @property
    def nchw(self) -> Tensor:
        return self.data.permute(0, 3, 1, 2)[:, : self.channels]


@dataclass(frozen=True)
class Memory:
    """Where one launch works."""

    buffers: Mapping[Node, Buffer]
    scratch: Tensor  # bytes, as many as the backend asked for
    overflow: Tensor | None  # one int32, to be set when a value does not fit FP16


@dataclass
class Weights:
    """Weights in the forms that kernels take them, made once for all input sizes."""

    _made: dict[Hashable, tuple[Tensor, Any]] = field(default_factory=dict)

    def get(self, source: Tensor, form: Hashable, make: Callable[[], T]) -> T:
        # Keyed by memory, because each size's graph has its own views of the same weights.
        key = (source.data_ptr(), source.shape, source.stride(), form)
        if key not in self._made:
            self._made[key] = (source, make())
        return self._made[key][1]

    def layer(self, weight: Tensor, bias: Tensor, form: Hashable, make: Callable[[], T]) -> T:
        """One weight tensor can serve several layers, each with the bias that was folded into it."""
        return self.get(weight, (form, self.get(bias, "identity", object)), make)


@dataclass(frozen=True, eq=False)
class Backend:
    target: Target
    dtype: torch.dtype  # of activations and weights; sums are always FP32
    weights: Weights

    handles: ClassVar[tuple[type, ...]] = ()

    @property
    def name(self) -> str:
        raise NotImplementedError

    def refusal(self, node: Node) -> str | None:
        """Why this backend cannot run a node that has one of its ops."""
        return None

    def scratch_bytes(self, node: Node) -> int:
        return 0

    def build(self, node: Node, memory: Memory) -> Launch:
        raise NotImplementedError

    def prepare(self, launches: Iterable[Any]) -> None:
        """Gets all that this backend built for one engine, before any of it runs."""
