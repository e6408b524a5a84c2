"""A model's arguments and results, arranged as it arranges them but without its library's classes."""

import copyreg
from collections import OrderedDict, namedtuple
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from functools import cache
from typing import Any

from torch.utils._pytree import TreeSpec, register_pytree_node, tree_unflatten

from fastseg.errors import UnsupportedError

KINDS = ("tuple", "list", "dict", "ordered_dict", "named_tuple", "record")


@dataclass(frozen=True)
class Nest:
    kind: str  # one of KINDS
    items: tuple[Any, ...]  # nests and leaves
    keys: tuple[str | int, ...] = ()


class Record(OrderedDict[str, Any]):
    """Stands for a dataclass, such as transformers' ModelOutput. Each field is an attribute.

    Those that are not None are items too, by name and by position.
    """

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else self.to_tuple()[key]

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())


def nest_of(structure: TreeSpec, leaves: Sequence[Any]) -> Any:
    def converted(value: Any) -> Any:
        keys: Sequence[Any] = ()
        if value is None or isinstance(value, int):
            return None if value is None else leaves[value]
        if is_dataclass(value):
            kind, keys = "record", [field.name for field in fields(value)]
            items = [getattr(value, key) for key in keys]
        elif isinstance(value, Mapping):
            kind = "ordered_dict" if isinstance(value, OrderedDict) else "dict"
            keys, items = list(value), list(value.values())
        elif isinstance(value, tuple | list):
            keys, items = getattr(value, "_fields", ()), list(value)
            kind = "named_tuple" if keys else "tuple" if isinstance(value, tuple) else "list"
        else:
            raise UnsupportedError(f"it takes or returns a {type(value).__name__}")
        return Nest(kind, tuple(map(converted, items)), tuple(keys))

    return converted(tree_unflatten(range(len(leaves)), structure))


def leaves_of(nest: Any) -> Iterator[Any]:
    """All but those that are None."""
    if isinstance(nest, Nest):
        for item in nest.items:
            yield from leaves_of(item)
    elif nest is not None:
        yield nest


def filled(nest: Any, value_of: Callable[[Any], Any]) -> Any:
    """The containers themselves, with `value_of` each leaf that is not None."""
    if not isinstance(nest, Nest):
        return None if nest is None else value_of(nest)
    items = [filled(item, value_of) for item in nest.items]
    match nest.kind:
        case "tuple" | "list":
            return tuple(items) if nest.kind == "tuple" else items
        case "named_tuple":
            return _named_tuple(nest.keys, items)
        case "record":
            return _record(items, nest.keys)
    return (dict if nest.kind == "dict" else OrderedDict)(zip(nest.keys, items, strict=True))


def _record(items: Any, keys: Any) -> Record:
    named = dict(zip(keys, items, strict=True))
    record = Record((key, item) for key, item in named.items() if item is not None)
    vars(record).update((key, item) for key, item in named.items() if not hasattr(Record, key))
    return record


def _named_tuple(keys: Any, items: Sequence[Any]) -> Any:
    return _named_tuple_class(keys)(*items)


@cache
def _named_tuple_class(keys: tuple[str, ...]) -> Any:
    kind: Any = namedtuple("Outputs", keys, rename=True)  # type: ignore[misc]
    copyreg.pickle(kind, lambda value: (_named_tuple, (keys, tuple(value))))  # no import finds the class
    return kind


register_pytree_node(Record, lambda record: (list(record.values()), list(record)), _record)
