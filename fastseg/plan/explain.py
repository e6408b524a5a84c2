"""A plan as text: each launch, what was fused into it, and each fallback with its cause."""

from collections import Counter
from typing import NamedTuple

from fastseg.ir import Node, describe, ops
from fastseg.plan.planner import Plan, Task

FUSIONS = ("conv-ReLU-pool", "skip-add-upsample", "attention-multiply")
LIBRARIES = {"torch": "PyTorch", "tensorrt": "TensorRT"}


def fusions(node: Node) -> list[str]:
    """Which of FUSIONS the node is an instance of. The first counts a ReLU or a pool alone too."""
    adds = [step for step in node.epilogue if isinstance(step.op, ops.Add)]
    products = [step.operand for step in node.epilogue if isinstance(step.op, ops.Mul) and step.operand]
    has_relu = any(step.op == ops.Activation("relu") for step in node.epilogue)
    found = (
        isinstance(node.op, ops.Conv) and (has_relu or node.pool),
        any(
            isinstance(node.op, ops.Deconv | ops.Resize) or isinstance(step.view, ops.Resize) for step in adds
        ),
        any(not isinstance(operand.op, ops.Constant) for operand in products),
    )
    return [name for name, present in zip(FUSIONS, found, strict=True) if present]


class Fallback(NamedTuple):
    backend: str  # the one that takes over
    layers: str
    cause: str

    def __str__(self) -> str:
        return f"{LIBRARIES.get(self.backend, self.backend)}: {self.layers}: {self.cause}"


def fallbacks(plan: Plan) -> list[Fallback]:
    """One for each cause."""
    layers: dict[str, list[tuple[str, str]]] = {}
    for task in plan.tasks:
        for layer, cause in _causes(task):
            layers.setdefault(cause, []).append((task.backend.name, layer))
    # A failed kernel may have cost a fusion, and so have left no task that it would have run.
    unfused = [
        Fallback("other kernels", layer, cause)
        for cause, layer in plan.failures.items()
        if cause not in layers
    ]
    return unfused + [
        Fallback(backend, layer + (f" and {len(rest)} more" if rest else ""), cause)
        for cause, ((backend, layer), *rest) in layers.items()
    ]


def _causes(task: Task) -> tuple[tuple[str, str], ...]:
    if isinstance(task.node.op, ops.Region):
        return task.node.op.causes
    return ((task.node.name, task.fallback),) if task.fallback else ()


def explain(plan: Plan) -> str:
    rows = [("#", "layer", "output", "backend", "work", "fusion")]
    found = fallbacks(plan)
    numbers = {fallback.cause: i for i, fallback in enumerate(found, 1)}
    for i, task in enumerate(plan.tasks, 1):
        node = task.node
        work = (
            describe(node)
            + ", cell sums" * bool(task.cells)
            + ", inside a constant border" * (node not in plan.offsets and node not in plan.slices)
            + ", into a concatenation" * (node in plan.slices)
            + "".join(f" [{number}]" for number in sorted({numbers[cause] for _, cause in _causes(task)}))
        )
        rows.append((str(i), node.name, str(node.shape), task.backend.name, work, ", ".join(fusions(node))))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    counts = Counter(name for task in plan.tasks for name in fusions(task.node))
    precision = "INT8 and " * plan.graph.has_int8 + plan.precision
    return "\n".join(
        [
            *table,
            "",
            f"{len(plan.tasks)} launches on {plan.target} in {precision}",
            f"arena: {plan.arena_bytes / 2**20:.1f} MiB",
            "fusions: " + (", ".join(f"{counts[name]} {name}" for name in FUSIONS if counts[name]) or "none"),
            *([f"[{i}] fallback to {line}" for i, line in enumerate(found, 1)] or ["fallbacks: none"]),
        ]
    )
