"""A model, traced once for as many input shapes as its control flow allows."""

import operator
from collections.abc import MutableSequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch._export.non_strict_utils import _tensor_min_max
from torch.export import Dim, ExportedProgram
from torch.fx.experimental import _config
from torch.utils._pytree import TreeSpec, tree_unflatten

from fastseg.building import quietly
from fastseg.errors import UnsupportedError, one_line
from fastseg.ir import Binding, Formula, Graph, Node, Shape, Size, ops
from fastseg.signature import ONE_IMAGE, Output, Signature, Slot, TensorRequest
from fastseg.trace.lower import Lowering, SharedWriteError
from fastseg.trace.symbols import SizeError
from fastseg.trace.values import Call, Deferred, Value
from fastseg.trace.views import argmax
from fastseg.trace.watch import Watch

# Below this side, some feature map may be one pixel wide, and torch then ties the trace to such sizes.
ROOMY_SIDE = 512
_AUTOCAST_PASS = "replace_autocast_with_hop_pass"


@dataclass(frozen=True, eq=False)
class Trace:
    graph: Graph
    guards: tuple[Size, ...]
    leaves: tuple[Output | None, ...]  # of what the model returns; None where it returns None
    structure: TreeSpec
    signature: Signature = ONE_IMAGE

    def covers(self, request: TensorRequest) -> bool:
        return request.signature == self.signature and all(map(Binding(*request.shapes), self.guards))

    def nest(self, outputs: list[Any]) -> Any:
        """Something for each of the graph's outputs, arranged as the model returns them."""
        rest = iter(outputs)
        return tree_unflatten([leaf and next(rest) for leaf in self.leaves], self.structure)

    @property
    def outputs(self) -> tuple[Output, ...]:
        return tuple(filter(None, self.leaves))


def trace(
    model: nn.Module,
    *shapes: Shape,
    signature: Signature = ONE_IMAGE,
    made: MutableSequence[Trace] | None = None,
) -> Trace:
    """The most general trace that covers these inputs. Raises UnsupportedError if there is none.

    `made` collects the model's attempts, so that no later call exports one of them again.
    """
    wanted, made = TensorRequest(shapes, signature), [] if made is None else made
    if known := next((found for found in made if found.covers(wanted)), None):
        return known
    first = shapes[0]
    # The sizes of several inputs may depend on each other in any way.
    roomy = (first.at((_roomy(first.h), _roomy(first.w))),) if len(shapes) == 1 else shapes
    # torch 2.11 pins a batch of 1, and cannot follow a crop's size when it is size-oblivious.
    batched = tuple(shape._replace(n=max(shape.n, 2)) if shape.n == first.n else shape for shape in roomy)
    for examples, sizes in dict.fromkeys(
        [(batched, "any size"), (roomy, "2 or more"), (shapes, "2 or more")]
    ):
        example = TensorRequest(examples, signature)
        if any(found.covers(example) for found in made):
            continue
        try:
            made.append(found := _trace(model, example, sizes))
            if found.covers(wanted):
                return found
        except SizeError:
            continue
        except UnsupportedError:
            break
    return _trace(model, wanted, "fixed")


def _roomy(side: int) -> int:
    return side if side >= ROOMY_SIDE else side + ROOMY_SIDE


def _export(model: nn.Module, example: TensorRequest, sizes: str, functional: bool) -> ExportedProgram:
    images = tuple(map(torch.empty, example.shapes))
    ranks = [leaf.rank for leaf in example.signature.leaves if isinstance(leaf, Slot)]
    sides = tuple(dict.fromkeys((0, 2, 3) if rank > 2 else (0,)[:rank], Dim.AUTO) for rank in ranks)
    with (
        quietly(),
        # Unless it is size-oblivious, torch takes every size to be 2 or more without a guard.
        _config.patch(backed_size_oblivious=sizes == "any size"),  # type: ignore[attr-defined]
        # The same division, without the guard on its remainder that ties a pool to odd or even sizes in 2.11.
        mock.patch("torch._meta_registrations.div_rtn", operator.floordiv, create=True),
        mock.patch("torch._export.non_strict_utils._tensor_min_max", _min_max),
        # A block without autocast stays in the graph, and does not become a call of a graph of its own.
        mock.patch(f"torch._export.passes.{_AUTOCAST_PASS}.{_AUTOCAST_PASS}", lambda *kept: kept),
    ):
        wrapped, dynamic = _OnImages(model, example.signature), None if sizes == "fixed" else (sides,)
        program = torch.export.export(wrapped, (images,), dynamic_shapes=dynamic, strict=False)
        return program.run_decompositions({}) if functional else program


def _min_max(*args: Any, real_callable: Any, **kwargs: Any) -> Any:
    """Python's `min` and `max` during an export. Here max(size, 0) is a guard, and not a term of the size.

    TensorFlow's SAME padding has one in each strided layer. As a term it would triple all later sizes.
    """
    if [type(x) for x in args] == [torch.SymInt, int] and args[1] == 0:
        return real_callable(*args)
    return _tensor_min_max(*args, real_callable=real_callable, **kwargs)


def _trace(model: nn.Module, example: TensorRequest, sizes: str, functional: bool = False) -> Trace:
    """In a `functional` program, which takes longer to make, torch has turned each write into a copy."""
    try:
        program = _export(model, example, sizes, functional)
    except UnsupportedError:
        raise
    except Exception as error:  # perhaps only for this size, or for sizes that vary
        raise SizeError(f"torch.export cannot trace it ({one_line(error)})") from error
    try:
        lowering = Lowering(program)
    except SharedWriteError:
        if functional:
            raise
        return _trace(model, example, sizes, functional=True)
    returned = [None if value is None else _output(value) for value in lowering.outputs]
    graph = Graph(tuple(node for node, _ in filter(None, returned)))
    if not graph.inputs:
        raise UnsupportedError("it returns nothing that is computed from its input")
    # To an op that we do not know, a side of 1 may matter.
    has_foreign = any(isinstance(node.op, ops.Foreign) for node in graph.nodes)
    guards = (*lowering.symbols.guards(with_layout=has_foreign), *lowering.assumptions)
    # No op of ours gives an empty value. These come first, since another guard may divide by a side.
    lengths = dict.fromkeys(side for node in graph.nodes for side in node.shape if isinstance(side, Formula))
    guards = (*(Formula("lt", (0, side)) for side in lengths), *guards)
    if sizes == "2 or more":
        sides = (side for shape in lowering.symbols.shapes for side in shape if isinstance(side, Formula))
        guards += tuple(Formula("le", (2, side)) for side in sides)
    leaves = tuple(leaf and leaf[1] for leaf in returned)
    return Trace(graph, guards, leaves, program.call_spec.out_spec, example.signature)


def _output(value: Any) -> tuple[Node, Output]:
    if isinstance(value, Value):
        # A region gives an image as such, and not as the tokens or rows that it worked on.
        source = value.node
        while isinstance(source.op, ops.Activation):
            (source,) = source.inputs
        upright = value.rank == 4 and isinstance(source.op, ops.Foreign)
        return (value.as_image() if upright else value).node, Output(value.shape)
    if isinstance(value, Deferred) and (mask := argmax(value)):
        return mask, Output(value.shape, torch.int64)
    if isinstance(value, Tensor) and value.dtype == torch.float32 and value.ndim <= 4 and value.numel():
        return Call("constant", tuple(value.shape)).constant(value), Output(tuple(value.shape))
    raise UnsupportedError("it returns something other than float tensors and class ids")


class _OnImages(nn.Module):
    """Gives every model the same arguments, whatever its own `forward` takes."""

    def __init__(self, model: nn.Module, signature: Signature) -> None:
        super().__init__()
        self.model = model
        self.call = signature.call

    def forward(self, images: tuple[Tensor, ...]) -> Any:
        with Watch():
            return self.call(self.model, images)
