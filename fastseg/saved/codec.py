"""Records to JSON values and tensors, and back. Either way, what the format lacks raises ValueError."""

import hashlib
import json
import math
from dataclasses import fields
from typing import Any

from torch import Tensor

from fastseg.arrays import bytes_of
from fastseg.ir import Formula, Graph, Node
from fastseg.preprocess import Preprocess
from fastseg.saved.functions import function_named, name_of
from fastseg.saved.schema import CONSTANTS, RECORDS

MAX_NESTING = 32
MAX_SHARED = 200_000
_NAMES = {kind: name for name, (kind, _) in RECORDS.items()}


class Encoder:
    """Nodes and formulas have many readers, so each goes once into `shared`, after those that it reads."""

    def __init__(self) -> None:
        self.shared: list[Any] = []
        self.tensors: dict[str, Tensor] = {}
        self._places: dict[Node | Formula, int] = {}
        self._formulas: dict[str, int] = {}
        self._tensor_names: dict[Any, str] = {}

    def __call__(self, value: Any) -> Any:
        match value:
            case Node() | Formula():
                if value not in self._places:
                    self._places[value] = self._share(value)
                return {"shared": self._places[value]}
            case Graph():
                for node in value.nodes:  # in order, because networks are deeper than Python recurses
                    self(node)
                return self._record(value)
            case _ if type(value) in _NAMES:
                return self._record(value)
            case tuple() | list():
                return list(map(self, value))
            case None | bool() | int() | str():
                return value
            case float() if math.isfinite(value):
                return value
            case Tensor():
                return {"tensor": self._tensor(value)}
            case _ if callable(value):
                return {"function": name_of(value)}
        if (name := str(value).removeprefix("torch.")) not in CONSTANTS:
            raise ValueError(f"the format has no place for a {type(value).__name__}")
        return {"constant": name}

    def _share(self, value: Node | Formula) -> int:
        record = self._record(value)
        place = len(self.shared)
        if isinstance(value, Formula):
            place = self._formulas.setdefault(json.dumps(record), place)
        if place == len(self.shared):
            self.shared.append(record)
        return place

    def _record(self, value: Any) -> dict[str, Any]:
        name = _NAMES[type(value)]
        known = RECORDS[name][1]
        for field in () if isinstance(value, tuple) else fields(value):
            if field.name not in known and getattr(value, field.name) != field.default:
                raise ValueError(f"the format has no place for the {field.name} of a {name}")
        given = value.given if isinstance(value, Preprocess) else known
        return {"is": name, **{field: self(getattr(value, field)) for field in given}}

    def _tensor(self, value: Tensor) -> str:
        """By content, because each trace folds the weights anew."""
        value = value.detach().contiguous()
        key = value.dtype, value.shape, hashlib.sha256(bytes_of(value)).digest()
        if key not in self._tensor_names:
            self._tensor_names[key] = str(len(self.tensors))
            self.tensors[self._tensor_names[key]] = value.clone()  # safetensors refuses views
        return self._tensor_names[key]


class Decoder:
    def __init__(self, shared: Any, tensors: dict[str, Tensor]) -> None:
        if not isinstance(shared, list) or len(shared) > MAX_SHARED:
            raise ValueError(f"it needs a list of at most {MAX_SHARED:,} nodes and formulas")
        self._tensors = tensors
        self._shared: list[Any] = []
        for entry in shared:
            self._shared.append(self(entry))
            if not isinstance(self._shared[-1], Node | Formula):
                raise ValueError("only nodes and formulas can be shared")

    def __call__(self, value: Any, depth: int = 0) -> Any:
        if depth > MAX_NESTING:
            raise ValueError("it is nested too deeply")
        match value:
            case None | bool() | float() | str():
                return value
            case int() if -(2**63) <= value < 2**63:
                return value
            case list():
                return tuple(self(item, depth + 1) for item in value)
            case {"is": str(name), **given} if name in RECORDS:
                return _record(name, {str(field): self(item, depth + 1) for field, item in given.items()})
            case {"shared": int(place)} if 0 <= place < len(self._shared):
                return self._shared[place]
            case {"tensor": str(name)} if name in self._tensors:
                return self._tensors[name]
            case {"constant": str(name)} if name in CONSTANTS:
                return CONSTANTS[name]
            case {"function": str(name)}:
                return function_named(name)
        raise ValueError(f"{json.dumps(value)[:60]} means nothing to this version of fastseg")


def _record(name: str, given: dict[str, Any]) -> Any:
    kind, tests = RECORDS[name]
    for field, value in given.items():
        if field not in tests:
            raise ValueError(f"this version of fastseg knows no {field[:60]!r} in a {name}")
        if not tests[field](value):
            raise ValueError(f"{name}.{field} is not valid")
    try:
        return kind(**given)
    except TypeError as error:
        raise ValueError(f"a {name} is incomplete: {error}") from error
