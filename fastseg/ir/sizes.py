"""Sizes that depend on the input's shape."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, NamedTuple, TypeAlias, TypeVar

T = TypeVar("T")

# An int, or a Formula until the graph is made static. Only the tracer and `fold` ever see a Formula.
Size: TypeAlias = Any
Pair: TypeAlias = tuple[Size, Size]


class Shape(NamedTuple):
    """Every value has four dimensions; N x C is held as N x C x 1 x 1."""

    n: Size
    c: Size
    h: Size
    w: Size

    @property
    def hw(self) -> Pair:
        return self.h, self.w

    def at(self, hw: Pair) -> "Shape":
        return Shape(self.n, self.c, *hw)

    def __str__(self) -> str:
        return "x".join(map(str, self))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "sum": lambda *terms: sum(terms),
    "product": lambda *factors: math.prod(factors),
    "floordiv": operator.floordiv,
    "truediv": operator.truediv,
    "mod": operator.mod,
    "pow": operator.pow,
    "min": min,
    "max": max,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "round": round,
    "float": float,
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "not": operator.not_,
    "all": lambda *conditions: all(conditions),
    "any": lambda *conditions: any(conditions),
    "slice_start": lambda start, size: slice(start, None).indices(size)[0],
}


@dataclass(frozen=True, eq=False)
class Formula:
    """One of FUNCTIONS applied to sizes, or ("input", (axis,)): that side of the graph's input."""

    function: str
    args: tuple[Size, ...]

    def __str__(self) -> str:
        if self.function == "input":
            return Shape._fields[self.args[0]]
        return f"{self.function}({', '.join(map(str, self.args))})"


class Binding:
    """Evaluates formulas for one input shape."""

    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        self._known: dict[Formula, Any] = {}

    def __call__(self, value: T) -> T:
        """`value` with every formula in it, through tuples, lists and dataclasses, made a number."""
        return self._bind(value)

    def _bind(self, value: Any) -> Any:
        match value:
            case Formula("input", (axis,)):
                return self._shape[axis]
            case Formula(function, args):
                if value not in self._known:
                    self._known[value] = FUNCTIONS[function](*map(self._bind, args))
                return self._known[value]
            case Shape():
                return Shape(*map(self._bind, value))
            case tuple() | list():
                return tuple(map(self._bind, value))
        if is_dataclass(value) and not isinstance(value, type):
            return replace(value, **{f.name: self._bind(getattr(value, f.name)) for f in fields(value)})
        return value
