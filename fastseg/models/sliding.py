"""Rewrites the end of a classifier's graph, where it holds one vector for an image, to hold a map of them."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.nn.modules.utils import _pair

from fastseg.errors import ModelError
from fastseg.ir import Pair
from fastseg.models.layers import dense_as_conv
from fastseg.models.outline import label

# Without case or underscores, a layer, its function and its method have one name.
RESHAPES = ("flatten", "view", "reshape", "squeeze", "unsqueeze", "unflatten")
GLOBAL_POOLS = ("mean", "amax", "adaptiveavgpool2d", "adaptivemaxpool2d")


class SlidingPool(nn.Module):
    """A global pool, at each place of its window. Over a map that is smaller it stays global."""

    def __init__(self, window: Pair, maximum: bool) -> None:
        super().__init__()
        self.window, self.maximum = window, maximum

    def forward(self, x: Tensor) -> Tensor:
        if self.window == (1, 1):
            return x
        window = [
            int(side) if side < most else most for side, most in zip(x.shape[2:], self.window, strict=True)
        ]
        return F.max_pool2d(x, window, 1) if self.maximum else F.avg_pool2d(x, window, 1)

    def extra_repr(self) -> str:
        return f"window={self.window}, maximum={self.maximum}"


class _Flat(NamedTuple):
    """A vector that stands for a window of a map, until a dense layer reads it."""

    window: Pair = (1, 1)
    norm: nn.BatchNorm1d | None = None  # has a scale for each place in the window, so joins that layer


class Sliding:
    """Changes `graph`, and adds the new layers to `model`."""

    def __init__(self, model: nn.Module, graph: fx.Graph, values: dict[fx.Node, Any]) -> None:
        self._model, self._graph, self._values = model, graph, values
        self._inputs = {node: [x for x in node.all_input_nodes if self._is_tensor(x)] for node in graph.nodes}
        self._flat: dict[fx.Node, _Flat] = {}
        self._replaced: dict[fx.Node, fx.Node] = {}
        self.needs_full_size = False  # some layer's weights span the whole of the last map
        maps, vectors = self._maps_and_vectors()
        for node in maps:
            if self._kind(node).startswith("adaptive"):
                self._fix_pool(node)
        for node in vectors:
            self._slide(node)

    def _maps_and_vectors(self) -> tuple[list[fx.Node], list[fx.Node]]:
        """A vector that goes back into a map, as a squeeze-excite gate does, is in neither list."""
        maps, live = [next(iter(self._graph.nodes))], {next(iter(self._graph.nodes))}
        for node in filter(self._is_tensor, self._graph.nodes):
            if live.intersection(self._inputs[node]):
                live.add(node)
            if math.prod(self._values[node].shape[2:]) > 1 and any(x in maps for x in self._inputs[node]):
                maps.append(node)
        trunk = set(maps)
        for node in reversed(self._graph.nodes):
            if node in trunk:
                trunk.update(self._inputs[node])
        return maps, [node for node in self._graph.nodes if node in live - trunk]

    def _fix_pool(self, node: fx.Node) -> None:
        source = self._inputs[node][0]
        before, after = self._size(source), self._size(node)
        if before[0] % after[0] or before[1] % after[1]:
            raise ModelError(f"{label(node)} pools {before} to {after}, which no one window does")
        window = (before[0] // after[0], before[1] // after[1])
        pool = nn.MaxPool2d if "max" in self._kind(node) else nn.AvgPool2d
        self._replace(node, source, None if window == (1, 1) else pool(window))

    def _slide(self, node: fx.Node) -> None:
        kind, layer, source = self._kind(node), self._layer(node), self._inputs[node][0]
        flat = self._flat[node] = self._flat.get(source, _Flat())
        if self._is_global_pool(node):
            if self._values[source].ndim == 3:  # in two steps, as `x.flatten(2).mean(2)` is
                source = self._inputs[source][0]
            self._replace(node, source, SlidingPool(self._size(source), "max" in kind))
            return
        self.needs_full_size |= self._size(source) != (1, 1)
        if kind in RESHAPES:
            if self._size(source) != (1, 1):
                self._flat[node] = _Flat(self._size(source))
            self._replace(node, source, None)
        elif self._values[source].ndim != 2:
            return
        elif isinstance(layer, nn.Linear):
            self._flat[node] = _Flat()
            self._replace(node, source, _convolution(layer, flat))
        elif isinstance(layer, nn.BatchNorm1d) and flat.window != (1, 1):
            self._flat[node] = flat._replace(norm=layer)
            self._replace(node, source, None)
        elif isinstance(layer, nn.BatchNorm1d):
            norm = nn.BatchNorm2d(layer.num_features, layer.eps, layer.momentum, layer.affine)
            norm.load_state_dict(layer.state_dict())
            self._replace(node, source, norm)
        elif kind in ("softmax", "logsoftmax"):
            self._replace(node, source, nn.Softmax(1) if kind == "softmax" else nn.LogSoftmax(1))
        elif kind in ("cat", "concat"):
            node.args, node.kwargs = (node.args[0], 1), {}

    def _is_global_pool(self, node: fx.Node) -> bool:
        kind, source = self._kind(node), self._inputs[node][0]
        if kind in ("avgpool2d", "maxpool2d"):
            layer = self._layer(node)
            window = layer.kernel_size if layer else node.kwargs.get("kernel_size") or node.args[1]
            return _pair(fx.map_arg(window, self._values.__getitem__)) == self._size(source)
        return kind in GLOBAL_POOLS and self._values[source].ndim > 2

    def _replace(self, node: fx.Node, source: fx.Node, layer: nn.Module | None) -> None:
        new = self._replaced.get(source, source)
        if layer is not None:
            self._model.add_module(name := f"{node.name}_sliding", layer)
            with self._graph.inserting_before(node):
                new = self._graph.call_module(name, (new,))
            self._values[new] = self._values[node]
        node.replace_all_uses_with(new)
        self._graph.erase_node(node)
        self._replaced[node] = new

    def _is_tensor(self, node: fx.Node) -> bool:
        return node.op not in ("get_attr", "output") and isinstance(self._values[node], Tensor)

    def _size(self, node: fx.Node) -> Pair:
        sides = [*self._values[node].shape[2:], 1, 1]
        return sides[0], sides[1]

    def _layer(self, node: fx.Node) -> Any:
        return self._model.get_submodule(str(node.target)) if node.op == "call_module" else None

    def _kind(self, node: fx.Node) -> str:
        named = type(self._layer(node)) if node.op == "call_module" else node.target
        return str(getattr(named, "__name__", named)).lower().replace("_", "")


@torch.no_grad()
def _convolution(dense: nn.Linear, flat: _Flat) -> nn.Conv2d:
    if flat.norm is None:
        return dense_as_conv(dense.weight, dense.bias, flat.window)
    shift, at_one = flat.norm(torch.tensor([[0.0], [1.0]]).expand(2, dense.in_features))
    return dense_as_conv(dense.weight * (at_one - shift), dense(shift), flat.window)
