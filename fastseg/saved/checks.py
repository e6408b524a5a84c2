"""Makes a file's graphs static, and trusts nothing in them. Whatever is wrong raises ValueError."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fastseg import reference
from fastseg.building import quietly
from fastseg.errors import one_line
from fastseg.ir import Binding, Formula, Graph, Node, Shape, ops, verify
from fastseg.plan.planner import MAX_ELEMENTS
from fastseg.saved import geometry
from fastseg.saved.contents import Form, Model, Path
from fastseg.saved.nests import filled, leaves_of
from fastseg.signature import Fixed, Output, Slot

MAX_EXPONENT = 64


def check_model(model: Model) -> None:
    for form in model.forms:
        with _as_value_errors():
            _check_form(form)


def covers(path: Path, shapes: Sequence[Shape]) -> bool:
    with contextlib.suppress(ValueError), _as_value_errors():
        return all(map(_Bounded(*shapes), path.guards))
    return False


def static(path: Path, shapes: Sequence[Shape]) -> tuple[Graph, tuple[Output, ...]]:
    """Checked for each size anew, since a formula can be right for one size and wrong for the next."""
    with _as_value_errors():
        bind = _Bounded(*shapes)
        graph, outputs = path.graph.static(bind), bind(tuple(leaves_of(path.results)))
        for node in graph.nodes:
            if not all(type(side) is int and side > 0 for side in node.shape):
                raise ValueError(f"{node.name} would be {node.shape}")
        verify(graph)
        for node in graph.nodes:
            if not _fits(node, shapes):
                raise ValueError(f"{node.name} does not fit its input of {_shapes(node.inputs, shapes)}")
        for node, output in zip(graph.outputs, outputs, strict=True):
            is_mask = isinstance(node.op, ops.Mask)
            if not _holds(node, output.shape) or is_mask != (output.dtype is not None):
                raise ValueError(f"{node.name} is not what the model is said to return")
    return graph, outputs


class _Bounded(Binding):
    """Keeps numbers small enough to compute with."""

    def _bind(self, value: Any) -> Any:
        if not isinstance(value, Formula):
            return super()._bind(value)
        if value.function == "pow" and not abs(self._bind(value.args[-1])) <= MAX_EXPONENT:
            raise OverflowError("a size is too large")
        result = super()._bind(value)
        if isinstance(result, complex) or not abs(result) <= 2**63:
            raise OverflowError("a size is too large")
        return result


@contextlib.contextmanager
def _as_value_errors() -> Iterator[None]:
    try:
        yield
    except (ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError) as error:
        raise ValueError(one_line(error)) from error


def _check_form(form: Form) -> None:
    leaves = list(leaves_of(form.arguments))
    args, kwargs = filled(form.arguments, id)
    if (type(args), type(kwargs)) != (tuple, dict) or not all(type(x) in (Slot, Fixed) for x in leaves):
        raise ValueError("its arguments are not valid")
    for sides in (form.sizes.heights, form.sizes.widths) if form.sizes else ():
        if set(sides.taken) - {"0", "1"} or sides.period > len(sides.taken):
            raise ValueError("its size rule is not valid")
    for path in form.paths:
        filled(path.results, id)
        if not all(type(leaf) is Output for leaf in leaves_of(path.results)):
            raise ValueError("its results are not valid")
        if len(path.example) != sum(type(x) is Slot for x in leaves) or not covers(path, path.example):
            raise ValueError("a graph does not take its own example")
        static(path, path.example)


def _fits(node: Node, shapes: Sequence[Shape]) -> bool:
    if any(isinstance(x.op, ops.Mask) for x in node.inputs):  # no kernel reads integers
        return False
    match node.op:
        case ops.Input(index=index):
            return node.shape == shapes[index]
        case ops.Foreign():
            return _runs_hollow(node, node.op)
    return geometry.fits(node)


class _Hollow:
    """A function that makes its new tensors on the meta device too."""

    def __init__(self, function: Any, is_last: bool) -> None:
        self._function, self._is_last = function, is_last  # the last one's size is the node's

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if schema := getattr(self._function, "_schema", None):
            kwargs |= {x.name: "meta" for x in schema.arguments if x.name == "device" and x.kwarg_only}
            args = (args[0].clone(), *args[1:]) if schema.is_mutable else args
        result = self._function(*args, **kwargs)
        if not self._is_last and any(x.numel() > MAX_ELEMENTS for x in tree_leaves(result)):
            raise OverflowError("a value is too large")
        return result


def _runs_hollow(node: Node, op: ops.Foreign) -> bool:
    """On meta tensors, which shows torch the arguments without allocating what they ask for."""

    def hollow(value: Any) -> Any:
        if isinstance(value, Tensor | torch.device):
            return value.to("meta") if isinstance(value, Tensor) else torch.device("meta")
        return tuple(map(hollow, value)) if isinstance(value, tuple) else value

    calls = tuple(
        ops.Call(_Hollow(call.function, call is op.calls[-1]), hollow(call.args), hollow(call.kwargs))
        for call in op.calls
    )
    inputs = [torch.empty(x.shape, device="meta") for x in node.inputs]
    try:
        with quietly():
            return reference.apply(replace(op, calls=calls), inputs, node.shape).dtype == torch.float32
    except Exception as error:
        raise ValueError(f"{node.name}: {one_line(error)}") from error


def _holds(node: Node, sides: Sequence[Any]) -> bool:
    return all(type(side) is int and side > 0 for side in sides) and math.prod(sides) == math.prod(node.shape)


def _shapes(nodes: Sequence[Node], otherwise: Sequence[Shape]) -> str:
    return " and ".join(map(str, [node.shape for node in nodes] or otherwise))
