"""The first time that a kernel's configuration is used on a card, it must agree with the reference."""

import contextlib
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from fastseg import reference
from fastseg.backends import Buffer, Declined, Launch, Memory, TensorRtBackend, TorchBackend
from fastseg.errors import one_line
from fastseg.ir import Node, ops
from fastseg.plan import Plan, Task
from fastseg.weights import Weights

# Of the largest value. FP16 rounds at a twentieth of this, and a faulty kernel errs by far more.
TOLERANCE = 1e-2
HALF_STEP = 2**-23  # two of FP16's smallest
# How torch, cuDNN and cuBLAS say that a tensor is past their memory or their indices.
TOO_LARGE = re.compile(
    r"out of memory|alloc|int_?max|int32|32.?bit|too large|unable to find|invalid configuration",
    re.IGNORECASE,
)
GAIN_TRIES = 6  # the loudest noise still fits FP16
UNWRITTEN = {torch.uint8: 255, torch.int32: 255, torch.int8: -128}


class KernelFailure(Exception):
    def __init__(self, task: Task, what: str) -> None:
        kind = type(task.node.op)
        super().__init__(f"the {task.backend.name} kernel for {kind.__name__.lower()} {what}")
        self.kernel = task.backend.name, kind


@contextlib.contextmanager
def blaming(task: Task, action: str) -> Iterator[None]:
    """Running out of memory is no fault of a kernel's, and PyTorch has no backend after it."""
    try:
        yield
    except (torch.OutOfMemoryError, MemoryError, Declined):
        raise
    except Exception as error:
        if isinstance(task.backend, TensorRtBackend):
            raise task.backend.declining(task.node, f"could not {action}: {one_line(error)}") from error
        if isinstance(task.backend, TorchBackend) or task.backend.target.card is None:
            raise
        raise KernelFailure(task, f"could not {action} on this card: {one_line(error)}") from error


def check_new_kernels(plan: Plan, launches: Sequence[Launch], memories: Sequence[Memory]) -> None:
    """Overwrites the input and the arena."""
    for backend in {task.backend for task in plan.tasks}:
        # A kernel that fails to compile here fails again at its launch, which tells whose fault it is.
        with contextlib.suppress(Exception):
            backend.prepare(
                run for task, run in zip(plan.tasks, launches, strict=True) if task.backend is backend
            )
    for task, launch, memory in zip(plan.tasks, launches, memories, strict=True):
        configuration = task.backend.configuration(task.node, launch)
        key = task.backend.name, plan.dtype, configuration
        if configuration is not None and key not in plan.target.trust.passed:
            try:
                _check(task, launch, memory)
                plan.target.trust.passed.add(key)
            except RuntimeError as error:
                # If the input is too large for the reference, the check waits for a smaller one.
                if not isinstance(error, torch.OutOfMemoryError) and not TOO_LARGE.search(str(error)):
                    raise KernelFailure(task, f"could not be checked: {one_line(error)}") from error


def check_tensorrt(
    plan: Plan, launches: Sequence[Launch], memories: Sequence[Memory], inputs: Iterable[Tensor]
) -> None:
    """Each region gets what the model makes of noise. Noise itself could be an index out of range."""
    if not any(isinstance(task.backend, TensorRtBackend) for task in plan.tasks):
        return
    for place in inputs:
        randomise(place)
    for task, launch, memory in zip(plan.tasks, launches, memories, strict=True):
        with blaming(task, "run"):
            if isinstance(task.backend, TensorRtBackend):
                task.backend.check(task.node, launch, memory)
            else:
                launch()


def randomise(data: Tensor, gain: float = 1.0) -> None:
    """N x H x W x C noise. In its upper half some channels stand out, as classes do in a region."""
    generator = torch.Generator(data.device).manual_seed(data.numel())
    if data.is_floating_point():
        data.normal_(generator=generator)
        data[:, : data.shape[1] // 2] += 4 * data.new_empty(data.shape[3]).normal_(generator=generator)
        data *= gain
    elif data.dtype == torch.int8:
        most = min(math.ceil(32 * gain), 127)
        data.random_(-most, most + 1, generator=generator)
    else:
        data.view(torch.uint8).random_(generator=generator)


def _fill_sources(node: Node, buffers: Mapping[Node, Buffer], pytorch: TorchBackend) -> None:
    """An INT8 result that is mostly saturated, or all near zero, would hide faults. So the noise adapts."""
    gain = 1.0
    for _ in range(GAIN_TRIES):
        for source in node.sources:
            if not isinstance(source.op, ops.Constant):
                randomise(
                    buffers[source.inputs[0] if isinstance(source.op, ops.Paste) else source].data, gain
                )
        if node.scale is None:
            return
        values = {source: buffers[source].read() for source in node.sources}
        levels = reference.levels(reference.evaluate(pytorch.moved(node), values), node.scale).abs_()
        if 4 * (levels == 127).sum() > levels.count_nonzero():
            gain /= 4
        elif levels.max() < 32:
            gain *= 4
        else:
            return


def _check(task: Task, launch: Launch, memory: Memory) -> None:
    node, buffers = task.node, memory.buffers
    results = [node, task.cells] if task.cells else [node]
    for result in results:
        buffers[result].data.fill_(UNWRITTEN.get(buffers[result].data.dtype, torch.nan))
    # A pyramid keeps its weights in FP32.
    rounding = torch.float32 if isinstance(node.op, ops.Pyramid) else task.backend.dtype
    pytorch = TorchBackend(task.backend.target, rounding, Weights())
    _fill_sources(node, buffers, pytorch)
    if isinstance(node.op, ops.Unpool):  # noise names no pixel of a window
        buffers[node.inputs[1]].data.mul_(16).floor_().remainder_(math.prod(node.op.pool.window))
    # Copies, because a result may overwrite its skip.
    values = {source: buffers[source].read().clone() for source in node.sources}
    with blaming(task, "run"):
        launch()
        buffers[node].data[0, 0, 0, 0].item()  # an error on a GPU shows only once the host waits

    for result in results:
        if result is task.cells:
            values = {node: buffers[node].read()}
        if isinstance(result.op, ops.Mask):
            error, largest = _mask_error(
                pytorch.moved(result), buffers[result].nchw[-1:], values[node.inputs[0]][-1:]
            )
        else:
            expected = reference.evaluate(pytorch.moved(result), values)
            if (
                not expected.to(task.backend.dtype).isfinite().all()
            ):  # the weights are too large for this noise
                return
            spare = buffers[result].data[..., result.shape.c :]
            error = (buffers[result].read() - expected).abs_().max() + (spare * 0).sum()  # NaN unless finite
            largest = expected.abs_().max()
        if not error <= TOLERANCE * largest + (result.scale or HALF_STEP):
            raise KernelFailure(
                task, f"is wrong on this card, by {error:.3g} on values of up to {largest:.3g}"
            )


def _mask_error(node: Node, mask: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """By how much the scores speak against the mask. Comparing two masks would trip over every near tie.

    It takes one image, since its scores at the mask's size are far larger than anything in the engine.
    """
    assert isinstance(node.op, ops.Mask)
    scores, threshold = reference.mask_scores(node.op, x, node.shape), node.op.threshold
    if threshold is None:
        ids = mask.long()
        error = scores.amax(1, keepdim=True) - scores.gather(1, ids.clamp(0, node.op.classes - 1))
        error[ids >= node.op.classes] = torch.inf
    else:
        error = torch.where(mask == (scores > threshold), 0, (scores - threshold).abs())
    return error.max(), scores.abs_().max()
