"""How a model's arguments and results are arranged, apart from the sizes and values of its tensors."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_structure, tree_unflatten

from fastseg.errors import InputError
from fastseg.ir import Shape, Size


@dataclass(frozen=True)
class Output:
    """How the model returns one of the graph's outputs."""

    shape: tuple[Size, ...]
    dtype: torch.dtype | None = None  # None for floats, which follow the input


class Slot(NamedTuple):
    """The place of a floating-point tensor."""

    rank: int

    def filled(self, image: Tensor) -> Tensor:
        sides = {4: (0, 1, 2, 3), 3: (0, 2, 3)}.get(self.rank, range(self.rank))
        return image if self.rank == 4 else image.reshape([image.shape[axis] for axis in sides])


class Fixed(NamedTuple):
    """An argument that the trace takes as a constant. Its type tells 1 from True."""

    value: bool | int | float | str | None
    kind: str


class Signature(NamedTuple):
    structure: TreeSpec  # of (args, kwargs)
    leaves: tuple[Slot | Fixed, ...]

    def call(self, model: Callable[..., Any], images: Sequence[Tensor]) -> Any:
        """`images` are the tensors, each in the four dimensions that hold it."""
        rest = iter(images)
        leaves = [leaf.filled(next(rest)) if isinstance(leaf, Slot) else leaf.value for leaf in self.leaves]
        args, kwargs = tree_unflatten(leaves, self.structure)
        return model(*args, **kwargs)


ONE_IMAGE = Signature(tree_structure(((0,), {})), (Slot(4),))


class TensorRequest(NamedTuple):
    """Everything about a call of the compiled model that changes its graph."""

    shapes: tuple[Shape, ...]
    signature: Signature = ONE_IMAGE
    problem: str | None = None  # why no graph can take these arguments

    @staticmethod
    def of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple["TensorRequest", list[Tensor]]:
        """Also gives the tensors, each in the four dimensions that hold it."""
        values, structure = tree_flatten((args, kwargs))
        leaves: list[Slot | Fixed] = []
        images = []
        for value in values:
            if isinstance(value, Tensor) and value.is_floating_point() and value.ndim <= 4 and value.numel():
                leaves.append(Slot(value.ndim))
                images.append(value.detach().reshape(Shape.holding(value.shape)))
            elif isinstance(value, bool | int | float | str | None):
                leaves.append(Fixed(value, type(value).__name__))
            else:
                return TensorRequest((), problem=f"one of its arguments is {_kind(value)}"), []
        shapes = tuple(Shape(*image.shape) for image in images)
        return TensorRequest(shapes, Signature(structure, tuple(leaves))), images

    def __str__(self) -> str:
        return " and ".join(map(str, self.shapes))


def _kind(value: Hashable) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of {value.ndim} dimensions"
    return f"a {type(value).__name__}"


def tensor_request(
    args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[TensorRequest, list[Tensor], Tensor]:
    """Also gives the tensors as images, and the first one as it is."""
    if len(args) == 1 and not kwargs and isinstance(x := args[0], Tensor) and x.is_floating_point():
        if x.ndim != 4 or not x.numel():
            raise InputError(
                f"the input must be N x C x H x W and not empty, but its shape is {tuple(x.shape)}"
            )
        return TensorRequest((Shape(*x.shape),)), [x.detach()], x
    leaves = tree_leaves((args, kwargs)) or [None]
    first = next(filter(is_float_tensor, leaves), None)
    if first is None:
        kind = leaves[0].dtype if isinstance(leaves[0], Tensor) else type(leaves[0]).__name__
        raise InputError(
            f"the input must be a floating-point tensor, not {kind}; for an image, call segment()"
        )
    return *TensorRequest.of(args, kwargs), first


def is_float_tensor(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()
