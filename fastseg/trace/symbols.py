"""torch's symbolic sizes and guards as formulas of the input's shape."""

from pathlib import Path
from typing import Any

import sympy
import torch

from fastseg.errors import UnsupportedError
from fastseg.ir import Formula, Size

_FUNCTIONS = {
    "Add": "sum",
    "Mul": "product",
    "FloorDiv": "floordiv",
    "CleanDiv": "floordiv",
    "IntTrueDiv": "truediv",
    "FloatTrueDiv": "truediv",
    "Mod": "mod",
    "PythonMod": "mod",
    "Pow": "pow",
    "PowByNatural": "pow",
    "Min": "min",
    "Max": "max",
    "FloorToInt": "floor",
    "CeilToInt": "ceil",
    "TruncToInt": "trunc",
    "RoundToInt": "round",
    "ToFloat": "float",
    "Equality": "eq",
    "Unequality": "ne",
    "StrictLessThan": "lt",
    "LessThan": "le",
    "Not": "not",
    "And": "all",
    "Or": "any",
}
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class SizeError(UnsupportedError):
    """A trace for other or fixed sizes may succeed."""


class Symbols:
    def __init__(self, examples: list[torch.Tensor]) -> None:
        """`examples` are the fake tensors that stood for the inputs while the model was traced."""
        self._sides: list[Any] = [side for example in examples for side in example.shape]
        self._known: dict[Any, Size] = {}
        self._environment = None
        for axis, side in enumerate(self._sides):
            if isinstance(side, torch.SymInt):
                self._environment = side.node.shape_env
                if side.node.expr.is_Symbol:
                    self._known.setdefault(side.node.expr, Formula("input", (axis,)))
        self.shapes = [tuple(map(self.size, example.shape)) for example in examples]

    def size(self, value: Any) -> Size:
        return self._convert(value.node.expr) if isinstance(value, SYMBOLIC) else value

    def guards(self, with_layout: bool) -> tuple[Size, ...]:
        """What must hold of an input's shape for the trace to be right."""
        # A side that the trace pinned, or tied to another, is no longer its own symbol.
        guards = [
            Formula("eq", (Formula("input", (i,)), self.size(side))) for i, side in enumerate(self._sides)
        ]
        if (environment := self._environment) is not None:
            conditions = [
                guard.expr for guard in environment.guards if with_layout or not _is_layout_guard(guard)
            ]
            conditions += [
                a.expr for asserts in environment.deferred_runtime_asserts.values() for a in asserts
            ]
            guards += [self._convert(environment.replace(condition)) for condition in conditions]
        return tuple(guards)

    def _convert(self, expression: Any) -> Size:
        if expression not in self._known:
            self._known[expression] = self._translate(expression)
        return self._known[expression]

    def _translate(self, expression: Any) -> Size:
        if isinstance(expression, sympy.logic.boolalg.BooleanAtom):
            return bool(expression)
        if expression.is_Number:
            return int(expression) if expression.is_Integer else float(expression)
        expression = _ascending(expression)
        if (function := _FUNCTIONS.get(type(expression).__name__)) is None:
            raise SizeError(f"the size {expression} does not follow from the input's shape")
        return Formula(function, tuple(map(self._convert, expression.args)))


def _ascending(expression: Any) -> Any:
    descending = isinstance(expression, sympy.GreaterThan | sympy.StrictGreaterThan)
    return expression.reversed if descending else expression


def _is_layout_guard(guard: Any) -> bool:
    """torch asks "more than one pixel?" to choose strides. The answer changes none of our own ops."""
    origin = getattr(guard.sloc.framework_loc, "filename", str(guard.sloc.framework_loc))
    inside_torch = origin.startswith(("torch/", "_", f"{Path(torch.__file__).parent}/"))
    condition = _ascending(guard.expr)
    if isinstance(condition, sympy.Unequality):
        return inside_torch and condition.rhs == 1
    return inside_torch and isinstance(condition, sympy.StrictLessThan) and condition.lhs == 1
