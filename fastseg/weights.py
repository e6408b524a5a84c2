"""Weights in the forms that passes and kernels take them, made once for all input sizes."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor

T = TypeVar("T")


@dataclass
class Weights:
    _made: dict[Hashable, tuple[tuple[Tensor, ...], Any]] = field(default_factory=dict)

    def get(self, sources: Tensor | tuple[Tensor, ...], form: Hashable, make: Callable[[], T]) -> T:
        """What `make` computes from `sources`. One weight can serve several layers, each with its bias."""
        sources = sources if isinstance(sources, tuple) else (sources,)
        # Keyed by memory, because each size's graph has its own views of the same weights.
        key = (form, *((source.data_ptr(), source.shape, source.stride()) for source in sources))
        if key not in self._made:
            self._made[key] = (sources, make())
        return self._made[key][1]
