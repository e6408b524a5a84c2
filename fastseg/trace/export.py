"""A model, traced once for as many input shapes as its control flow allows."""

import operator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.fx.experimental import _config
from torch.utils._pytree import TreeSpec, tree_unflatten

from fastseg.building import quietly
from fastseg.errors import UnsupportedError, one_line
from fastseg.ir import Binding, Formula, Graph, Shape, Size, ops
from fastseg.trace.aten import Value
from fastseg.trace.lower import Lowering
from fastseg.trace.symbols import SizeError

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
    # torch 2.11 pins a batch of 1, and cannot follow a crop's size when it is size-oblivious.
    attempts = [(roomy._replace(n=max(shape.n, 2)), "any size"), (roomy, "2 or more"), (shape, "2 or more")]
    for example, sizes in dict.fromkeys(attempts):
        try:
            if (found := _trace(model, example, sizes)).covers(shape):
                return found
        except SizeError:
            continue
        except UnsupportedError:
            break
    return _trace(model, shape, "fixed")


def _roomy(side: int) -> int:
    return side if side >= ROOMY_SIDE else side + ROOMY_SIDE


def _export(model: nn.Module, shape: Shape, sizes: str) -> ExportedProgram:
    sides = None if sizes == "fixed" else ({0: Dim.AUTO, 2: Dim.AUTO, 3: Dim.AUTO},)
    with (
        quietly(),
        # Unless it is size-oblivious, torch takes every size to be 2 or more without a guard.
        _config.patch(backed_size_oblivious=sizes == "any size"),  # type: ignore[attr-defined]
        # The same division, without the guard on its remainder that ties a pool to odd or even sizes in 2.11.
        mock.patch("torch._meta_registrations.div_rtn", operator.floordiv, create=True),
    ):
        return torch.export.export(
            _OneInput(model), (torch.empty(shape),), dynamic_shapes=sides, strict=False
        )


def _trace(model: nn.Module, shape: Shape, sizes: str) -> Trace:
    try:
        program = _export(model, shape, sizes)
    except Exception as error:  # perhaps only for this size, or for sizes that vary
        raise SizeError(f"torch.export cannot trace it ({one_line(error)})") from error
    lowering = Lowering(program)
    values = [output for output in lowering.outputs if output is not None]
    if not values or not all(isinstance(value, Value) for value in values):
        raise UnsupportedError("it returns something that is not a tensor computed from its input")
    ranks = tuple(None if output is None else output.rank for output in lowering.outputs)
    graph = Graph(tuple(value.node for value in values))
    # To an op that we do not know, a side of 1 may matter.
    has_foreign = any(isinstance(node.op, ops.Foreign) for node in graph.nodes)
    guards = (*lowering.symbols.guards(with_layout=has_foreign), *lowering.assumptions)
    if sizes == "2 or more":
        guards += tuple(Formula("le", (2, side)) for side in graph.input.shape if isinstance(side, Formula))
    return Trace(graph, guards, ranks, program.call_spec.out_spec)


class _OneInput(nn.Module):
    """Gives every model the same signature, whatever `*args` its own `forward` has."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Any:
        return self.model(x)
