"""What stands for a tensor while a program is lowered, and calls that are left to PyTorch."""

import operator
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastseg.ir import Node, Shape, Size, ops, reshaped


@dataclass(frozen=True)
class Value:
    """An FP32 tensor that depends on the input: the node's elements, in order, in this shape.

    So a reshape costs nothing until an op needs its result as an image. Constants are plain tensors.
    """

    node: Node
    shape: tuple[Size, ...]

    @property
    def rank(self) -> int:
        return len(self.shape)

    def as_image(self) -> "Value":
        return Value(reshaped(self.node, Shape.holding(self.shape)), self.shape)


@dataclass(frozen=True, eq=False)
class Deferred:
    """A call that gives a tuple, or a tensor of another type. It runs inside each node that needs it."""

    function: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    shape: tuple[Size, ...] = ()

    def is_call_of(self, *names: str) -> bool:
        return self.function.__name__.partition(".")[0] in names

    @property
    def arguments(self) -> list[Any]:
        """In the schema's order, with its defaults."""
        if self.function is operator.getitem:
            return list(self.args)
        named, rest = dict(self.kwargs), self.function._schema.arguments[len(self.args) :]
        return [*self.args, *(named.get(argument.name, argument.default_value) for argument in rest)]


@dataclass(frozen=True)
class Call:
    """The result of the call that is being lowered."""

    name: str
    sides: tuple[Size, ...]

    @property
    def shape(self) -> Shape:
        return Shape.holding(self.sides)

    @property
    def rank(self) -> int:
        return len(self.sides)

    def node(self, op: ops.Op, *inputs: Node) -> Node:
        return Node(op, inputs, self.shape, self.name)

    def constant(self, value: Tensor | float) -> Node:
        """An operand of this call, aligned as torch broadcasts it."""
        tensor = torch.as_tensor(value, dtype=torch.float32)
        shape = Shape.holding((*[1] * (self.rank - tensor.ndim), *tensor.shape))
        return Node(ops.Constant(tensor.reshape(shape)), (), shape, self.name)

    def affine(self, x: Node, scale: Tensor | None, shift: Tensor | None) -> Node:
        """x * scale + shift, for each channel."""
        steps: list[tuple[ops.Op, Tensor | None]] = [(ops.Mul(), scale), (ops.Add(), shift)]
        for op, values in steps:
            if values is not None:
                shape = Shape(1, values.numel(), 1, 1)
                operand = Node(ops.Constant(values.float().reshape(shape)), (), shape, self.name)
                x = Node(op, (x, operand), x.shape, self.name)
        return x

    def foreign(self, last: Deferred, known: bool) -> Node:
        """`known` says that the function has a rule, which refused these arguments."""
        inputs: dict[Node, int] = {}
        done: dict[Deferred, ops.Call] = {}

        def placeholder(value: Any) -> Any:
            match value:
                case Value(node, shape):
                    return ops.Argument(inputs.setdefault(node, len(inputs)), shape)
                case Deferred(function, args, kwargs):
                    if value not in done:
                        done[value] = ops.Call(function, placeholder(args), placeholder(kwargs))
                    return ops.Earlier(list(done).index(value))
            return tuple(map(placeholder, value)) if isinstance(value, tuple) else value

        placeholder(last)
        cause = last.args[0] if last.function is operator.getitem else last
        reason = f"no kernel for {cause.function}" + (" with these arguments" if known else "")
        capturable = all(_is_capturable(call.function) for call in done)
        return self.node(ops.Foreign(tuple(done.values()), reason, capturable), *inputs)


def pair(value: Any) -> tuple[Size, Size]:
    return (value[0], value[-1]) if isinstance(value, tuple | list) else (value, value)


def are_constant(*values: Any) -> bool:
    return all(isinstance(value, Tensor | int | float | None) for value in values)


# Parts of the names of ops that never wait for the host. One that does would break a CUDA graph's capture.
_CAPTURABLE = re.compile(
    r"conv|pool|upsample|_norm$|softmax|pad|shuffle|hard|relu|attention"
    r"|^(cat|stack|slice|select|split|chunk|unbind|mean|sum|amax|permute|transpose|flip|roll|expand|linear"
    r"|matmul|bmm|mm|einsum|cumsum|grid_sampler|gather|index_select|im2col|col2im|unfold|repeat|movedim|t|var|std"
    r"|view|reshape|unsqueeze|squeeze|flatten|contiguous|arange|masked_fill|argmax|max|min|amin"
    r"|expand_as|copy|slice_scatter|select_scatter)$"
)


def _is_capturable(function: Any) -> bool:
    if function is operator.getitem:
        return True
    name = function.__name__.partition(".")[0].strip("_")
    known = torch.Tag.pointwise in function.tags or (_CAPTURABLE.search(name) and "linalg" not in name)
    return function.namespace == "aten" and bool(known)
