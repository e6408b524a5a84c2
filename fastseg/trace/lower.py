"""Walks an exported program and builds the IR for it."""

from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils._pytree import tree_leaves

from fastseg.errors import UnsupportedError
from fastseg.ir import Formula, Node, Shape, ops
from fastseg.trace.aten import RULES, Call, Value, is_capturable
from fastseg.trace.symbols import SYMBOLIC, SizeError, Symbols


class Lowering:
    """Each exported node becomes a Value, a size, a constant that is computed on the spot, or an error.

    An error is kept, not raised, because it matters only if an output depends on it.
    """

    def __init__(self, program: ExportedProgram) -> None:
        self._order = {node: i for i, node in enumerate(program.graph.nodes)}
        self.assumptions: list[Formula] = []
        self._values: dict[fx.Node, Any] = {}
        self._sharing: dict[fx.Node, list[fx.Node]] = {}  # the nodes that may share each node's memory
        stored = {**program.state_dict, **program.constants}
        placeholders = program.graph.find_nodes(op="placeholder")
        for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
            if spec.kind == InputKind.USER_INPUT:
                self.symbols = Symbols(node.meta["val"])
                call = self._result(node)
                self._values[node] = Value(call.node(ops.Input()), call.rank)
            else:
                self._values[node] = stored[str(spec.target)]
        for node in program.graph.nodes:
            if node.op not in ("placeholder", "output"):
                self._visit(node)
        self.outputs: tuple[Any, ...] = self._read(program.graph.output_node().args[0])

    def _read(self, argument: Any) -> Any:
        if isinstance(argument, tuple | list):
            return tuple(map(self._read, argument))
        value = self._values[argument] if isinstance(argument, fx.Node) else argument
        if isinstance(value, UnsupportedError):
            raise value
        return value

    def _visit(self, node: fx.Node) -> None:
        writes = self._track_memory(node)
        try:
            self._values[node] = self._lower(node, writes)
        except UnsupportedError as error:
            if writes:
                raise
            self._values[node] = error

    def _track_memory(self, node: fx.Node) -> bool:
        """Whether the call writes in place. That is a plain op if nothing reads the old value later."""
        if not isinstance(node.target, torch._ops.OpOverload):
            if isinstance(node.target, torch._ops.HigherOrderOperator):  # its body may write to anything
                raise UnsupportedError(f"it calls {node.target}")
            if node.args and node.args[0] in self._sharing:  # one part of a split
                self._share(node, node.args[0])
            return False
        schema = node.target._schema
        if any(argument.is_write for argument in schema.arguments[1:]):
            raise UnsupportedError(f"{node.target} writes to an argument")
        first = node.args[0] if node.args else None
        if not isinstance(first, fx.Node):
            return False
        if schema.is_mutable:
            for other in self._sharing.get(first, [first]):
                is_state = other.op == "placeholder" and not isinstance(self._values[other], Value)
                if is_state or any(self._order[reader] > self._order[node] for reader in other.users):
                    raise UnsupportedError(
                        f"{node.target} changes a tensor that is also read through another name"
                    )
        # In evaluation mode, dropout returns its argument although its schema does not say so.
        if schema.returns and (schema.returns[0].alias_info or "dropout" in schema.name):
            self._share(node, first)
        return schema.is_mutable

    def _share(self, node: fx.Node, source: Any) -> None:
        self._sharing[node] = self._sharing.setdefault(source, [source])
        self._sharing[node].append(node)

    def _lower(self, node: fx.Node, writes: bool) -> Any:
        result = node.meta.get("val")
        if isinstance(result, (*SYMBOLIC, int, float)):
            return self.symbols.size(result)
        if result is None or not callable(node.target):
            raise UnsupportedError(f"{node.target} gives no tensor")
        args, kwargs = self._read(node.args), {name: self._read(x) for name, x in node.kwargs.items()}
        leaves = tree_leaves((args, kwargs))
        if not any(isinstance(leaf, Value) for leaf in leaves):
            if any(isinstance(leaf, Formula) for leaf in leaves):
                raise SizeError(f"{node.target} makes a tensor from the input's size")
            if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
                raise UnsupportedError(f"{node.target} is random")
            # A write goes to a copy, because nodes that are already built may hold the old value.
            return node.target(*((args[0].clone(), *args[1:]) if writes else args), **kwargs)
        call = self._result(node)
        assert isinstance(node.target, torch._ops.OpOverload)
        name, overload = node.target.__name__.split(".")
        if name.startswith("squeeze"):  # it drops the sides that are 1, and torch does not guard on that
            sides = args[0].node.shape[: args[0].rank]
            named = [sides[axis] for axis in tree_leaves(args[1:])] or sides
            self.assumptions += [Formula("ne", (side, 1)) for side in named if isinstance(side, Formula)]
        rule = RULES.get(f"{name.removesuffix('_')}.{overload}") if node.target.namespace == "aten" else None
        lowered = rule(call, *_every_argument(node.target, args, kwargs)) if rule else None
        return Value(lowered or _foreign(call, node.target, args, kwargs, known=rule is not None), call.rank)

    def _result(self, node: fx.Node) -> Call:
        result = node.meta["val"]
        if not isinstance(result, Tensor) or result.dtype != torch.float32 or result.ndim not in (2, 4):
            raise UnsupportedError(f"{node.target} does not give one float tensor of 2 or 4 dimensions")
        shape = Shape(*map(self.symbols.size, result.shape), *[1] * (4 - result.ndim))
        modules = list(node.meta.get("nn_module_stack", {}).values())
        path = modules[-1][0].partition(".")[2] if modules else ""  # without the wrapper's own attribute
        return Call(path or node.name, shape, result.ndim)


def _every_argument(
    target: torch._ops.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[Any]:
    """The arguments in the schema's order, with its defaults."""
    rest = target._schema.arguments[len(args) :]
    return [*args, *(kwargs.get(argument.name, argument.default_value) for argument in rest)]


def _foreign(call: Call, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], known: bool) -> Node:
    inputs: list[Node] = []

    def placeholder(value: Any) -> Any:
        if isinstance(value, Value):
            inputs.append(value.node)
            return ops.Argument(len(inputs) - 1, value.rank)
        return tuple(map(placeholder, value)) if isinstance(value, tuple) else value

    reason = f"no kernel for {target}" + (" with these arguments" if known else "")
    op = ops.Foreign(
        target, placeholder(args), placeholder(tuple(kwargs.items())), reason, is_capturable(target)
    )
    return call.node(op, *inputs)
