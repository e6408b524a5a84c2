"""Which of a model's outputs is the main one, and whether that holds probabilities."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

SQUASHING = ("sigmoid", "softmax", "log_softmax")
# Ops whose results stay within the range of their tensor arguments.
KEEPING = (
    "alias", "clone", "detach", "to_copy", "view", "unsafe_view", "squeeze", "unsqueeze", "permute", "expand",
    "slice", "select", "flip", "rot90", "cat", "stack", "constant_pad_nd", "clamp", "mean", "maximum",
    "upsample_bilinear2d", "upsample_nearest2d", "upsample_nearest_exact2d",
)  # fmt: skip


def main_output(outputs: Any) -> Any:
    for name in ("out", "logits"):
        if isinstance(outputs, Mapping) and name in outputs:
            return outputs[name]
        if hasattr(outputs, name):
            return getattr(outputs, name)
    return next((leaf for leaf in tree_leaves(outputs) if leaf is not None), None)


class _Squashed(NamedTuple):
    tensor: Tensor  # held, so that its id stays its own
    kind: str
    bound: float  # how many probabilities were added up, less what was divided out


class Endings(TorchDispatchMode):
    """Follows the results of sigmoids and softmaxes through resizes, flips, averages and the like."""

    def __init__(self) -> None:
        super().__init__()
        self._found: dict[int, _Squashed] = {}

    def of(self, tensor: Any) -> str | None:
        """One of SQUASHING, or None for raw scores."""
        found = self._found.get(id(tensor))
        return found.kind if found and found.bound < 1.001 else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.__name__.partition(".")[0].strip("_")
        found = _Squashed(result, name, 1) if name in SQUASHING else self._follow(name, args, result)
        self._found.pop(id(result), None)
        if found:
            self._found[id(result)] = found
        return result

    def _follow(self, name: str, args: Any, result: Tensor) -> _Squashed | None:
        if not self._found:
            return None
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
        sources = [self._found[id(tensor)] for tensor in tensors if id(tensor) in self._found]
        if not sources or len(sources) < len(tensors):
            return None
        bounds = [source.bound for source in sources]
        number = next((argument for argument in args if isinstance(argument, int | float)), 0)
        if name in KEEPING:
            bound = max(bounds)
        elif name == "add":
            bound = sum(bounds) + number
        elif name in ("mul", "div") and number > 0:
            bound = bounds[0] * (number if name == "mul" else 1 / number)
        else:
            return None
        return _Squashed(result, sources[0].kind, bound)
