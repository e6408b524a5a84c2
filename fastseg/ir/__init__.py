"""A small typed graph of image operations."""

from fastseg.ir import ops
from fastseg.ir.graph import Graph, Node, Pool, Readers, Rule, Step, reshaped
from fastseg.ir.printer import describe, format_graph
from fastseg.ir.sizes import Binding, Formula, Pair, Shape, Size
from fastseg.ir.verify import ANCHORS, verify
from fastseg.ir.yuv import Yuv

__all__ = [
    "ANCHORS",
    "Binding",
    "Formula",
    "Graph",
    "Node",
    "Pair",
    "Pool",
    "Readers",
    "Rule",
    "Shape",
    "Size",
    "Step",
    "Yuv",
    "describe",
    "format_graph",
    "ops",
    "reshaped",
    "verify",
]
