"""A model, traced once for as many input shapes as its control flow allows."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.fx.experimental import _config
from torch.utils._pytree import TreeSpec, tree_unflatten

from fastseg.errors import UnsupportedError, one_line
from fastseg.ir import Binding, Graph, Shape, Size, ops
from fastseg.trace.aten import Value
from fastseg.trace.lower import Lowering

# Below this side, some feature map may be one pixel wide, and torch then ties the trace to such sizes.
ROOMY_SIDE = 512


@dataclass(frozen=True, eq=False)
class Trace:
    graph: Graph
    guards: tuple[Size, ...]
    ranks: tuple[int | None, ...]  # of each leaf that the model returns; None where the leaf is None
    structure: TreeSpec

    def covers(self, shape: Shape) -> bool:
        return all(map(Binding(shape), self.guards))

    def nest(self, outputs: list[Any]) -> Any:
        """Something for each of the graph's outputs, arranged as the model returns them."""
        rest = iter(outputs)
        return tree_unflatten([None if rank is None else next(rest) for rank in self.ranks], self.structure)

    @property
    def output_ranks(self) -> list[int]:
        return [rank for rank in self.ranks if rank is not None]


def trace(model: nn.Module, shape: Shape) -> Trace:
    """The most general trace that covers `shape`. Raises UnsupportedError if there is none."""
    roomy = shape.at((_roomy(shape.h), _roomy(shape.w)))
    for example in dict.fromkeys([roomy, shape]):
        with contextlib.suppress(UnsupportedError):
            if (found := _trace(model, example, dynamic=True)).covers(shape):
                return found
    return _trace(model, shape, dynamic=False)


def _roomy(side: int) -> int:
    return side if side >= ROOMY_SIDE else side + ROOMY_SIDE


def _trace(model: nn.Module, shape: Shape, dynamic: bool) -> Trace:
    sides = ({0: Dim.AUTO, 2: Dim.AUTO, 3: Dim.AUTO},) if dynamic else None
    example = torch.empty(shape)
    try:
        # Unless it is size-oblivious, torch takes every size to be 2 or more, and misses `if batch == 1`.
        with _quiet(), _config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
            program = torch.export.export(_OneInput(model), (example,), dynamic_shapes=sides, strict=False)
    except Exception as error:
        raise UnsupportedError(f"torch.export cannot trace it ({one_line(error)})") from error
    lowering = Lowering(program)
    values = [output for output in lowering.outputs if output is not None]
    if not values or not all(isinstance(value, Value) for value in values):
        raise UnsupportedError("it returns something that is not a tensor computed from its input")
    ranks = tuple(None if output is None else output.rank for output in lowering.outputs)
    graph = Graph(tuple(value.node for value in values))
    # To an op that we do not know, a side of 1 may matter.
    has_foreign = any(isinstance(node.op, ops.Foreign) for node in graph.nodes)
    guards = (*lowering.symbols.guards(with_layout=has_foreign), *lowering.assumptions)
    return Trace(graph, guards, ranks, program.call_spec.out_spec)


class _OneInput(nn.Module):
    """Gives every model the same signature, whatever `*args` its own `forward` has."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Any:
        return self.model(x)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """A failed export logs pages and prints its partial graph; the caller reports the cause in a line."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
