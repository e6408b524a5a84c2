"""Every pass, in order. Dead branches need none: a graph is only what its outputs reach."""

from collections.abc import Callable

from fastseg.ir import Graph, Node, verify
from fastseg.passes import fold, fuse


def fold_weights(graph: Graph) -> Graph:
    """Runs once, on symbolic sizes. No later pass computes weights, so all input sizes share them."""
    return graph.rewrite(fold.fold_constant)


def optimise(graph: Graph) -> Graph:
    """Runs for each input shape, on a static graph."""
    verify(graph)
    for rules in [
        # Geometry first: a crop moves into a convolution only while that has no epilogue.
        (fold.drop_identity, fold.fold_padding, fold.fold_crop, fold.fold_flatten),
        # The mask takes the last upsampling before an epilogue can claim it.
        (fuse.fuse_mask, fuse.fuse_gate),
        (fuse.fuse_epilogue, fuse.fuse_pool),
    ]:
        graph = graph.rewrite(*rules)
        verify(graph)
    return graph


def specialise(graph: Graph, has_kernel: Callable[[Node], bool]) -> Graph:
    """Runs for each plan: the rewrites that only some backends can run."""
    graph = graph.rewrite(fuse.fuse_shortcut, keep=has_kernel)
    verify(graph)
    return graph
