"""Epilogues that blend several resized maps, as in a pyramid pooling head."""

from dataclasses import replace

from fastseg.ir import Node, Readers, ops


def blend_apart(node: Node, readers: Readers) -> Node | None:
    """They get a launch of their own. A convolution has too few threads and registers for so many loads."""
    if not isinstance(node.op, ops.Conv | ops.Deconv | ops.Project) or node.pool or node.shape.c == 1:
        return None
    blends = [
        i
        for i, step in enumerate(node.epilogue)
        if isinstance(step.view, ops.Resize) and step.view.mode == "bilinear"
    ]
    if len(blends) < 2:
        return None
    sums = replace(node, epilogue=node.epilogue[: bool(node.shortcut)], scale=None)
    return replace(node, op=ops.Identity(), inputs=(sums,), epilogue=node.epilogue[bool(node.shortcut) :])
