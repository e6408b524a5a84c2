"""What a backend is, and what it is given."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor

from fastseg import reference
from fastseg.ir import Node, describe
from fastseg.target import Target
from fastseg.weights import Weights

Launch: TypeAlias = Callable[[], None]
Timed: TypeAlias = Mapping[str, Sequence[int]]  # the fastest tile of each `layer`


@dataclass(frozen=True)
class Buffer:
    """N x H x W x pitch, where the channels past the real ones must stay finite.

    It is contiguous, with two exceptions. A pooled convolution may write into a rectangle of a larger buffer.
    And if a backend `takes_slices`, any value may be some channels of a concatenation, so that its pixels lie
    further apart than its pitch. On a GPU such a slice is whole vectors of 8, except for `ops.Channels`.
    """

    data: Tensor
    channels: int
    scale: float | None = None  # of INT8 data

    @property
    def nhwc(self) -> Tensor:
        return self.data[..., : self.channels]

    @property
    def nchw(self) -> Tensor:
        return self.nhwc.permute(0, 3, 1, 2)

    def read(self) -> Tensor:
        """In FP32, which may be the buffer's own memory."""
        return self.nchw.float() if self.scale is None else self.nchw * self.scale

    def write(self, values: Tensor) -> None:
        self.nchw.copy_(values if self.scale is None else reference.levels(values, self.scale))


@dataclass(frozen=True)
class Memory:
    """Where one launch works."""

    buffers: Mapping[Node, Buffer]
    scratch: Tensor  # bytes, as many as the backend asked for
    overflow: Tensor | None  # one int32, to be set when a value does not fit FP16
    cells: Buffer | None = None  # where the launch also writes `ops.Cells` of its result
    settled: bool = False  # whether what it convolves is complete even before the launch ahead of it is
    results: tuple[Buffer, ...] = ()  # where a region writes each of its outputs


@dataclass(frozen=True, eq=False)
class Backend:
    target: Target
    dtype: torch.dtype  # of activations and weights; sums are always FP32
    weights: Weights
    timed: Timed = field(default_factory=dict)
    chained: bool = False  # whether its launches start by dependent launch, while the one ahead still runs

    handles: ClassVar[tuple[type, ...]] = ()
    # Whether on a CPU it shares all its work through csrc/crew.h. Inside a crew, torch has only one thread.
    uses_crew: ClassVar[bool] = False

    @property
    def name(self) -> str:
        raise NotImplementedError

    def refusal(self, node: Node) -> str | None:
        """Why this backend cannot run a node that has one of its ops."""
        return None

    def takes_slices(self, node: Node) -> bool:
        """Whether the node's result and its sources may lie inside wider buffers, among other values."""
        return False

    def takes_int8(self, node: Node) -> bool:
        """Whether the kernel can run a node that has a `scale`, or a source with one."""
        return False

    def scratch_bytes(self, node: Node) -> int:
        return 0

    def workspace_bytes(self, launch: Any) -> int:
        """The memory that a launch needs outside the arena. All launches share it."""
        return 0

    def build(self, node: Node, memory: Memory) -> Launch:
        raise NotImplementedError

    def prepare(self, launches: Iterable[Any]) -> None:
        """Gets all that this backend built for one engine, before any of it runs."""

    def configuration(self, node: Node, launch: Any) -> Hashable | None:
        """Equal for launches that run the same code, so that one check covers them. None needs no check."""
        return None

    def runs_ahead(self, node: Node) -> bool:
        """Whether the next launch may start before the one ahead of this node's has ended."""
        return False

    def tiles(self, node: Node) -> Sequence[tuple[int, ...]]:
        """The ways to cut the node's work that are worth timing, the likeliest first."""
        return ()

    def tile(self, node: Node) -> Any:
        tiles = self.tiles(node)
        timed = tuple(self.timed.get(self.layer(node), ())) if self.timed else ()
        return next((tile for tile in tiles if tile == timed), tiles[0])

    def layer(self, node: Node) -> str:
        """Equal for nodes that take the same time."""
        shapes = " ".join(f"{value.shape}{'i' * bool(value.scale)}" for value in (*node.sources, node))
        return f"{self.name} {self.dtype} {describe(node)} {shapes}"
