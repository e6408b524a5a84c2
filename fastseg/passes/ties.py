"""Unpooling puts a value where its window's first maximum was, so flat regions need exact ties."""

from dataclasses import replace

from fastseg.ir import Graph, Node, ops


def keep_ties(graph: Graph) -> Graph:
    """Marks the convolutions that lead to such a choice."""
    ahead: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in ahead or isinstance(node.op, ops.Winners):
            ahead.update(node.sources)
    marked = {node.op for node in ahead if isinstance(node.op, ops.Conv)}

    def mark(node: Node) -> Node:
        if isinstance(node.op, ops.Conv) and node.op in marked:
            return replace(node, op=replace(node.op, keeps_ties=True))
        return node

    return graph.map(mark) if marked else graph
