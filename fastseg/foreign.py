"""Runs the PyTorch calls that have no op of their own."""

import operator
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from fastseg.ir import ops


def run(op: ops.Foreign, inputs: list[Tensor]) -> Tensor:
    results: list[Any] = []
    for call in op.calls:
        args = _filled(call.args, inputs, results)
        if hasattr(call.function, "_schema") and call.function._schema.is_mutable:
            args[0] = args[0].clone()
        if _minds_strides(call.function):
            args = tree_map_only(Tensor, Tensor.contiguous, args)
        results.append(call.function(*args, **{name: _filled(x, inputs, results) for name, x in call.kwargs}))
    return results[-1]


def _minds_strides(function: Any) -> bool:
    """A value may have any strides here. Most of ATen allows that, and other code need not."""
    if getattr(function, "namespace", None) != "aten":
        return function is not operator.getitem
    return function.__name__.startswith(("view", "_unsafe_view", "as_strided"))


def _filled(value: Any, inputs: list[Tensor], results: list[Any]) -> Any:
    """No closure, which would refer to itself and keep the tensors until a collection."""
    match value:
        case ops.Argument(index, shape):
            return inputs[index].reshape(shape)
        case ops.Earlier(index):
            return results[index]
    return [_filled(item, inputs, results) for item in value] if isinstance(value, tuple) else value
