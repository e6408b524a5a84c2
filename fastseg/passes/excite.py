"""Squeeze-excite blocks, project(x * sigmoid(dense(activation(dense(mean(x)))))), in two launches."""

from dataclasses import replace

from fastseg.ir import Node, Readers, Step, ops
from fastseg.passes.fold import is_dense

MOST_SECOND_WEIGHTS = 2**16  # one block reads them, and for more than these a launch is quicker
BOUNDED = (ops.Activation("sigmoid"), ops.Activation("hardsigmoid"))


def fuse_second_layer(node: Node, readers: Readers) -> Node | None:
    """dense(activation(gate(x))) in the gate's launch."""
    match node:
        case Node(
            ops.Conv() as second,
            (Node(ops.Gate(excite=None) as gate, epilogue=(Step(ops.Activation() as between),)) as hidden,),
            pool=None,
        ) if readers[hidden] == 1 and is_dense(node) and second.weight.numel() <= MOST_SECOND_WEIGHTS:
            return replace(node, op=replace(gate, excite=(between, second)), inputs=hidden.inputs)
    return None


def fuse_product(node: Node, readers: Readers) -> Node | None:
    """conv1x1(x * gate) multiplies as it loads. No store checks that product, so it must not overflow."""
    match node:
        case Node(
            ops.Conv(window=(1, 1), stride=(1, 1), padding=(0, 0), groups=1) as conv,
            (Node(ops.Identity(), (a,), shape, epilogue=(Step(ops.Mul(), Node() as b, None),)) as product,),
            pool=None,
        ) if readers[product] == 1 and shape.hw == node.shape.hw and not product.scale:
            for x, gate in ((a, b), (b, a)):
                bounded = gate.epilogue and gate.epilogue[-1].op in BOUNDED
                fits = (x.shape, gate.shape) == (shape, shape.at((1, 1)))
                if bounded and fits and not isinstance(x.op, ops.Constant):  # which would be FP32
                    return replace(node, op=ops.Project(conv), inputs=(x, gate))
    return None
