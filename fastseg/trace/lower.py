"""Walks an exported program and builds the IR for it."""

import re
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils._pytree import tree_leaves

from fastseg.errors import UnsupportedError
from fastseg.ir import Formula, ops
from fastseg.trace import aten
from fastseg.trace.symbols import SYMBOLIC, SizeError, Symbols
from fastseg.trace.values import Call, Deferred, Value

_UNDECLARED_VIEWS = re.compile(
    "dropout|type_as|meshgrid|broadcast_tensors|atleast_|sum_to_size|unsafe_(split|chunk|view)"
)


class SharedWriteError(UnsupportedError):
    """The program's functional form may succeed."""


class Lowering:
    """Each exported node becomes a Value, a Deferred, a size, a constant computed on the spot, or an error.

    An error is kept, not raised, because it matters only if an output depends on it.
    """

    def __init__(self, program: ExportedProgram) -> None:
        self._order = {node: i for i, node in enumerate(program.graph.nodes)}
        self.assumptions: list[Formula] = []
        self._values: dict[fx.Node, Any] = {}
        self._sharing: dict[fx.Node, list[fx.Node]] = {}  # the nodes that may share each node's memory
        self._shared_write: str | None = None
        stored = {**program.state_dict, **program.constants}
        placeholders = program.graph.find_nodes(op="placeholder")
        for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
            if spec.kind != InputKind.USER_INPUT:
                self._values[node] = stored[str(spec.target)]
        inputs = [node for node in placeholders if node not in self._values]
        self._from_pixels = set(inputs)
        self.symbols = Symbols([node.meta["val"] for node in inputs])
        for index, node in enumerate(inputs):
            call = Call(f"input {index + 1}" if index else "input", self.symbols.shapes[index])
            self._values[node] = Value(call.node(ops.Input(index=index)), call.sides)
        for node in program.graph.nodes:
            if node.op not in ("placeholder", "output"):
                self._visit(node)
        if self._shared_write:
            raise SharedWriteError(self._shared_write)
        kinds = [spec.kind for spec in program.graph_signature.output_specs]
        if set(kinds) - {OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION}:
            raise UnsupportedError("it changes its own state")
        results: Any = program.graph.output_node().args[0]
        self.outputs: tuple[Any, ...] = self._read(
            [x for x, kind in zip(results, kinds, strict=True) if kind == OutputKind.USER_OUTPUT]
        )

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
            if node.target is torch.amp.autocast_mode._enter_autocast and node.args[2]:
                raise UnsupportedError("it turns autocast on")
            if node.args and node.args[0] in self._sharing:  # one part of a split
                self._share(node, node.args[0])
            return False
        schema = node.target._schema
        if any(argument.is_write for argument in schema.arguments[1:]):
            raise UnsupportedError(f"{node.target} writes to an argument")
        first = node.args[0] if node.args else None
        if _is_undeclared_view(node):
            self._share(node, *(node.all_input_nodes if not isinstance(first, fx.Node) else [first]))
        if not isinstance(first, fx.Node):
            if schema.is_mutable:
                raise UnsupportedError(f"{node.target} writes to a list of tensors")
            return False
        if schema.is_mutable:
            for other in self._sharing.get(first, [first]):
                if other.op == "placeholder" and not isinstance(self._values[other], Value):
                    raise UnsupportedError("it changes its own state")
                if any(self._order[reader] > self._order[node] for reader in other.users):
                    self._shared_write = (
                        f"{node.target} changes a tensor that is also read through another name"
                    )
                    # A functional program would miss the write too.
                    if any(map(_is_undeclared_view, self._sharing.get(first, []))):
                        raise UnsupportedError(self._shared_write)
        if schema.returns and schema.returns[0].alias_info:
            self._share(node, first)
        return schema.is_mutable

    def _share(self, *nodes: Any) -> None:
        together = list(dict.fromkeys(x for node in nodes for x in self._sharing.get(node, [node])))
        self._sharing |= dict.fromkeys(together, together)

    def _lower(self, node: fx.Node, writes: bool) -> Any:
        result = node.meta.get("val")
        if isinstance(result, (*SYMBOLIC, int, float)):
            return self.symbols.size(result)
        if result is None or not callable(node.target):
            raise UnsupportedError(f"{node.target} gives no tensor")
        args, kwargs = self._read(node.args), {name: self._read(x) for name, x in node.kwargs.items()}
        if self._from_pixels.intersection(node.all_input_nodes):
            self._from_pixels.add(node)
        varies = any(isinstance(leaf, Value | Deferred | Formula) for leaf in tree_leaves((args, kwargs)))
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if is_random and node not in self._from_pixels:
            raise UnsupportedError(f"{node.target} is random")
        if not varies:
            # A write goes to a copy, because nodes that are already built may hold the old value.
            return node.target(*((args[0].clone(), *args[1:]) if writes else args), **kwargs)
        sides = tuple(map(self.symbols.size, result.shape)) if isinstance(result, Tensor) else ()
        source = Deferred(node.target, args, tuple(kwargs.items()), sides)
        if source.is_call_of("squeeze", "squeeze_"):  # torch does not guard on which sides are 1
            named = [args[0].shape[axis] for axis in tree_leaves(args[1:]) if args[0].shape] or args[0].shape
            self.assumptions += [Formula("ne", (side, 1)) for side in named if isinstance(side, Formula)]
        if not isinstance(result, Tensor) or result.dtype != torch.float32 or 0 in sides:
            return source
        value = aten.lower(Call(_name(node), sides), source)
        if isinstance(value.node.op, ops.Foreign) and aten.has_rule(source) and self._mixes_in_sizes(node):
            raise SizeError(f"{node.target} has a kernel only if the input's size is fixed")
        return value

    def _mixes_in_sizes(self, node: fx.Node) -> bool:
        """Whether the call takes both pixels and a tensor that is made from sizes alone."""
        tensors = [x for x in node.all_input_nodes if isinstance(self._values[x], Value | Deferred)]
        return len({x in self._from_pixels for x in tensors}) > 1


def _is_undeclared_view(node: fx.Node) -> bool:
    """Whether the call may return an argument, or a view of one, although its schema does not say so."""
    if not isinstance(node.target, torch._ops.OpOverload) or node.target._schema.is_mutable:
        return False
    if node.target is torch.ops.aten.einsum.default:
        return len(tree_leaves(node.args[1])) == 1
    return bool(_UNDECLARED_VIEWS.search(node.target._schema.name))


def _name(node: fx.Node) -> str:
    modules = list(node.meta.get("nn_module_stack", {}).values())
    path = modules[-1][0].partition(".")[2] if modules else ""  # without the wrapper's own attribute
    return path or node.name
