"""Every pass, in order. Dead branches need none: a graph is only what its outputs reach."""

from collections.abc import Callable
from functools import partial

from fastseg.ir import Graph, Node, Rule, verify
from fastseg.passes import blends, border, excite, fold, fuse, pyramid, stem, ties, upsample
from fastseg.weights import Weights


def fold_weights(graph: Graph) -> Graph:
    """Runs once, on symbolic sizes, so that all input sizes share the weights that it computes."""
    return graph.rewrite(fold.fold_constant)


def optimise(graph: Graph, weights: Weights | None = None) -> Graph:
    """Runs for each input shape, on a static graph."""
    verify(graph)
    graph = ties.keep_ties(graph)
    stages: list[tuple[Rule, ...]] = [
        (fold.fold_sizes, fold.fold_mean, fold.fold_products, upsample.join_concatenations),
        # Geometry first: a crop moves into a convolution only while that has no epilogue.
        (fold.drop_identity, fold.fold_padding, fold.fold_crop, fold.fold_flatten),
        (partial(upsample.convolve_first, weights or Weights()),),
        # The mask takes the last upsampling before an epilogue can claim it.
        (fuse.fuse_mask, fuse.fuse_gate),
        (fuse.fuse_epilogue, fuse.fuse_pool),
    ]
    for rules in stages:
        graph = graph.rewrite(*rules)
        verify(graph)
    graph = border.hoist_borders(graph)
    verify(graph)
    return graph


def tidy(graph: Graph) -> Graph:
    """In place of `optimise`, for a network that another library optimises."""
    return graph.rewrite(fold.fold_sizes, fold.drop_identity, fuse.fuse_mask)


def specialise(graph: Graph, backend_of: Callable[[Node], str], weights: Weights) -> Graph:
    """Runs for each plan. A rewrite stands only if a kernel that gains by it takes the result."""

    def has_kernel(node: Node) -> bool:
        return backend_of(node) != "torch"

    def on_triton(node: Node) -> bool:
        return backend_of(node) == "triton"

    def on_hopper(node: Node) -> bool:
        return backend_of(node) == "hopper"

    def writes_cells(node: Node) -> bool:
        return backend_of(node) in ("hopper", "depthwise") and node.shape.c > 4

    graph = graph.rewrite(partial(stem.pair_rows, weights), keep=on_hopper)
    graph = graph.rewrite(excite.fuse_second_layer, excite.fuse_product, blends.blend_apart, keep=on_triton)
    graph = graph.rewrite(
        fuse.fuse_shortcut, fuse.fuse_any_pool, partial(pyramid.spread_rows, weights), keep=has_kernel
    )
    graph = pyramid.gather(graph, has_kernel)
    # Last, because it depends on the kernel that each convolution ends up with.
    graph = fuse.fuse_means(graph, writes_cells)
    verify(graph)
    return graph
