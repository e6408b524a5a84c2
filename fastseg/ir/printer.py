"""Nodes and graphs as text."""

import operator
from collections import Counter

from fastseg.ir import ops
from fastseg.ir.graph import Graph, Node, Step

MOST_NAMED = 3  # of the kinds of op in a region


def format_graph(graph: Graph) -> str:
    number = {node: f"%{i}" for i, node in enumerate(graph.nodes)}
    lines = [
        f"{number[node]}: {node.shape} = {describe(node)} ({', '.join(number[x] for x in node.sources)})"
        for node in graph.nodes
    ]
    return "\n".join([*lines, f"return {', '.join(number[x] for x in graph.outputs)}"])


def describe(node: Node) -> str:
    """The op and everything fused into it, in the order that they run."""
    parts = [_op(node.op), *(_step(step, node) for step in node.epilogue)]
    if node.pool:
        parts.append(f"maxpool {node.pool.window}x{node.pool.window}")
        parts[-1] += _pair("stride", node.pool.op.stride) if node.pool.overlaps else ""
    return ", ".join(parts + ["to INT8"] * (node.scale is not None))


def _pair(word: str, pair: tuple[int, int]) -> str:
    if pair == (1, 1):
        return ""
    return f" {word} {pair[0]}" + (f"x{pair[1]}" if pair[0] != pair[1] else "")


def _op(op: ops.Op) -> str:
    match op:
        case ops.Conv(weight, _, stride, _, dilation, groups):
            options = (
                _pair("stride", stride) + _pair("dilation", dilation) + _pair("groups", (groups, groups))
            )
            return "INT8 " * (op.scales is not None) + f"conv {weight.shape[2]}x{weight.shape[3]}{options}"
        case ops.Deconv(weight, _, stride):
            return f"deconv {weight.shape[2]}x{weight.shape[3]}{_pair('stride', stride)}"
        case ops.MaxPool(window, stride) | ops.AvgPool(window, stride) | ops.Winners(window, stride):
            return f"{type(op).__name__.lower()} {window[0]}x{window[1]}{_pair('stride', stride)}"
        case ops.Gate(excite=(between, second)):
            return f"mean, conv 1x1, {_op(between)}, {_op(second)}"
        case ops.Gate():
            return "mean, conv 1x1"
        case ops.Project(conv):
            return f"mul gate, {_op(conv)}"
        case ops.Resample("area"):
            return "adaptive avgpool"
        case ops.Resize(mode) | ops.Resample(mode):
            return f"{mode} resize"
        case ops.Extend(mode):
            return f"{mode} padding"
        case ops.Activation(kind) | ops.AcrossChannels(kind):
            return kind
        case ops.Channels():
            return "copy channels"
        case ops.Identity():
            return "copy"
        case ops.Normalise(pairing=pairing, yuv=yuv):
            return "preprocess" + " from YUV" * bool(yuv) + ", rows in pairs" * bool(pairing)
        case ops.Pyramid(graph):
            return f"pyramid of {len(graph.nodes) - 1} layers"
        case ops.Mask(threshold=threshold, upsample=upsample):
            return (f"{_op(upsample)}, " if upsample else "") + (
                "argmax" if threshold is None else "threshold"
            )
        case ops.Foreign(calls):
            return ", ".join(str(call.function) for call in calls if call.function is not operator.getitem)
        case ops.Region(graph):
            return _region([node for node in graph.nodes if node.inputs])
    return type(op).__name__.lower()


def _region(layers: list[Node]) -> str:
    if len(layers) == 1:
        return describe(layers[0])
    kinds = Counter(_op(node.op) for node in layers if not isinstance(node.op, ops.Reshape | ops.Identity))
    named = [kind for kind, _ in kinds.most_common(MOST_NAMED)] or ["copies"]
    rest = f" and {len(kinds) - MOST_NAMED} more" if len(kinds) > MOST_NAMED else ""
    return f"region of {len(layers)} layers: {', '.join(named)}{rest}"


def _step(step: Step, node: Node) -> str:
    if step.operand is None:
        return _op(step.op)
    if isinstance(step.operand.op, ops.Constant):
        operand = "constant"
    elif step.operand.shape.hw == (1, 1) != node.unpooled.hw:
        operand = "pooled" if isinstance(step.op, ops.Add) else "gate"
    else:
        operand = "map" if step.operand.shape.c < node.shape.c and step is not node.shortcut else "skip"
    return f"{_op(step.op)} {operand}" + (f" ({_op(step.view)})" if step.view else "")
