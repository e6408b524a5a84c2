"""Sizes that depend on the input's shape."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, NamedTuple, TypeAlias, TypeVar

T = TypeVar("T")

# An int, or a Formula until the graph is made static. Only the tracer and `fold` ever see a Formula.
Size: TypeAlias = Any
Pair: TypeAlias = tuple[Size, Size]


class Shape(NamedTuple):
    """Every value has four dimensions."""

    n: Size
    c: Size
    h: Size
    w: Size

    @staticmethod
    def holding(sides: Sequence[Size]) -> "Shape":
        """N x C is held as N x C x 1 x 1, and N x H x W as one channel. Sides past the fourth join that."""
        if len(sides) > 4:
            return Shape(sides[0], sides[1], sides[2], Formula("product", tuple(sides[3:])))
        return Shape(sides[0], 1, *sides[1:]) if len(sides) == 3 else Shape(*(*sides, 1, 1, 1, 1)[:4])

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
    """One of FUNCTIONS applied to sizes, or ("input", (4 * index + axis,)): that side of that input."""

    function: str
    args: tuple[Size, ...]

    def __str__(self) -> str:
        if self.function == "input":
            index, axis = divmod(self.args[0], 4)
            return f"{Shape._fields[axis]}{index or ''}"
        return f"{self.function}({', '.join(map(str, self.args))})"


class Binding:
    """Evaluates formulas for one shape of each input."""

    def __init__(self, *shapes: Shape) -> None:
        self._sides = [side for shape in shapes for side in shape]
        self._known: dict[Formula, Any] = {}

    def __call__(self, value: T) -> T:
        """`value` with every formula in it, through tuples, lists and dataclasses, made a number."""
        return self._bind(value)

    def _bind(self, value: Any) -> Any:
        match value:
            case Formula("input", (axis,)):
                return self._sides[axis]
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
