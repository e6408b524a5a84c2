"""Steps in while a model is traced, where torch would follow its sizes badly."""

from typing import Any

import torch.nn.functional as F
from torch import SymInt, Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._sympy.functions import Mod, PythonMod

from fastseg.errors import UnsupportedError

_GLOBAL_FORMS: dict[Any, Any] = {F.avg_pool2d: F.adaptive_avg_pool2d, F.max_pool2d: F.adaptive_max_pool2d}


class Watch(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # torch pins the sizes in a pool's window.
        if func in _GLOBAL_FORMS and _is_global(*args, **kwargs):
            return _GLOBAL_FORMS[func](args[0] if args else kwargs["input"], 1)
        result = func(*args, **kwargs)
        # torch takes minutes to prove Swin's windows right for every size, and seconds to trace one size.
        if isinstance(result, Tensor) and result.ndim > 5:
            sides: list[Any] = [side for side in result.shape if isinstance(side, SymInt)]
            if any(side.node.expr.has(Mod, PythonMod) for side in sides):
                raise UnsupportedError("its windows depend on a remainder of the input's size")
        return result


def _is_global(input: Tensor, kernel_size: Any, stride: Any = None, *rest: Any, **named: Any) -> bool:
    """Whether a pool's window is its input's own size, and it has no other option."""
    if any(rest) or named.pop("dilation", 1) != 1 or not named.pop("count_include_pad", True):
        return False
    if any(named.values()) or not isinstance(kernel_size, tuple | list):
        return False
    return _expressions(kernel_size) == _expressions(input.shape[-2:])


def _expressions(sides: Any) -> list[Any]:
    """Comparing these adds no guard."""
    return [side.node.expr if isinstance(side, SymInt) else side for side in sides]
