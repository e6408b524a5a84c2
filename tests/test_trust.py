"""A kernel that cannot be built, launched or believed gives way to the next backend."""

import re
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from support import assert_best_class, compiled, eager, error, expected_scores, picture, tiny_fcn
from torch import nn

from fastseg import FallbackWarning, UnsupportedError
from fastseg.backends import HopperBackend, NativeBackend
from fastseg.engine import selfcheck
from fastseg.ir import ops
from fastseg.target import Trust

pytest.importorskip("triton")

from fastseg.backends.gpu import TritonBackend


def fresh(target):
    return replace(target, trust=Trust())


def stem():
    return nn.Sequential(nn.Conv2d(3, 12, 3, 2, 1), nn.ReLU(), nn.MaxPool2d(3, 2, 1))


def refuse(*_):
    raise RuntimeError("no such instruction")


def sabotage(monkeypatch, backend, op, damage):
    """Each of the backend's launches for this op is followed by `damage` of its output."""
    build = backend.build

    def damaged(self, node, memory):
        launch = build(self, node, memory)
        if not isinstance(node.op, op):
            return launch

        class Damaged(type(launch)):
            def __call__(self):
                launch()
                damage(memory.cells or memory.buffers[node])

        return Damaged(**vars(launch))

    monkeypatch.setattr(backend, "build", damaged)


FAULTS = {
    "could not be built.*no such instruction": lambda patch: patch.setattr(HopperBackend, "build", refuse),
    "could not run.*no such instruction": lambda patch: sabotage(patch, HopperBackend, ops.Conv, refuse),
    r"is wrong on this card, by \d": lambda patch: sabotage(
        patch, HopperBackend, ops.Conv, lambda out: out.data[0, -1, -1, 3].add_(0.05 * out.data.max())
    ),
    "is wrong on this card, by nan": lambda patch: sabotage(
        patch, HopperBackend, ops.Conv, lambda out: out.data[0, 0, 0, -1].fill_(torch.inf)
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_triton_takes_over_from_hopper_and_says_so_once(fault, hopper, monkeypatch):
    FAULTS[fault](monkeypatch)
    model, target = stem(), fresh(hopper)
    fast = compiled(model, target, "auto", strict=False)
    with pytest.warns(FallbackWarning, match=f"hopper kernel for conv {fault}") as caught:
        for x in (torch.randn(1, 3, 11, 9), torch.randn(2, 3, 8, 8)):
            assert error(fast(x), eager(model, x)) < 3e-3
    assert len(caught) == 1
    assert re.search(f"fallback to .*{fault}", fast.explain(x))
    assert {task.backend.name for task in fast.engine(x).plan.tasks} == {"triton"}
    with pytest.raises(UnsupportedError, match=fault):
        compiled(model, target, "auto")(x)


@pytest.mark.parametrize(
    ("problem", "excused"),
    [
        (torch.OutOfMemoryError("CUDA out of memory"), True),
        (RuntimeError("input tensor must fit into 32-bit index math"), True),
        (RuntimeError("shapes cannot be multiplied"), False),
    ],
)
def test_only_its_size_excuses_a_kernel_from_its_check(problem, excused, gpu, monkeypatch):
    def evaluate(*_):
        raise problem

    monkeypatch.setattr(selfcheck, "reference", SimpleNamespace(evaluate=evaluate))
    target, x = fresh(gpu), torch.randn(1, 3, 4, 4)
    with nullcontext() if excused else pytest.raises(UnsupportedError, match="could not be checked: shapes"):
        compiled(nn.Conv2d(3, 4, 1), target)(x)
    assert not target.trust.passed


def test_strict_raises_every_time(hopper, monkeypatch):
    sabotage(monkeypatch, HopperBackend, ops.Conv, lambda out: out.data.neg_())
    fast = compiled(stem(), fresh(hopper), "auto")
    for _ in range(2):
        with pytest.raises(UnsupportedError, match="hopper kernel for conv is wrong"):
            fast(torch.randn(1, 3, 9, 9))


def test_wrong_cell_sums_are_noticed(hopper, monkeypatch):
    sabotage(monkeypatch, HopperBackend, ops.Conv, lambda cells: cells.data.mul_(1.1))
    model = nn.Sequential(nn.Conv2d(32, 8, 1), nn.AdaptiveAvgPool2d(1))
    with pytest.raises(UnsupportedError, match="is wrong"):
        compiled(model, fresh(hopper), "auto")(torch.randn(1, 32, 9, 9))


def test_pytorch_takes_over_from_both(hopper, monkeypatch):
    for backend in (HopperBackend, TritonBackend):
        sabotage(monkeypatch, backend, ops.Conv, lambda out: out.data.zero_())
    model, x = stem(), torch.randn(1, 3, 11, 9)
    fast = compiled(model, fresh(hopper), "auto", strict=False)
    with pytest.warns(FallbackWarning) as caught:
        assert error(fast(x), eager(model, x)) < 3e-3
    assert re.search("PyTorch: .*triton kernel for conv is wrong", str(caught[-1].message))


@pytest.mark.parametrize("op", [ops.Normalise, ops.Mask])
def test_pytorch_takes_over_from_a_cuda_kernel(op, gpu, monkeypatch):
    sabotage(monkeypatch, NativeBackend, op, lambda out: out.data.copy_(out.data.flip(2)))
    model, image = tiny_fcn(), picture(12, 18)
    with pytest.warns(FallbackWarning, match=f"cuda kernel for {op.__name__.lower()} is wrong"):
        mask = compiled(model, fresh(gpu), strict=False).segment(image)
    assert_best_class(mask, expected_scores(model, image))


def test_a_configuration_is_checked_once_and_leaves_the_seed_alone(hopper, monkeypatch):
    checked, check, target = [], selfcheck._check, fresh(hopper)
    monkeypatch.setattr(selfcheck, "_check", lambda task, *rest: (checked.append(task), check(task, *rest)))
    models, x = [stem(), stem()], torch.randn(1, 3, 9, 9)
    state = torch.get_rng_state()
    for model in models:
        compiled(model, target, "auto")(x)
    assert [task.backend.name for task in checked] == ["cuda", "hopper"]
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("scale", [0, 1e-7, 3e3])
def test_extreme_weights_are_not_taken_for_a_fault(scale, hopper):
    model, x = nn.Conv2d(64, 8, 3, bias=False), torch.randn(1, 64, 5, 5) / 100
    nn.init.normal_(model.weight, std=scale)
    target = fresh(hopper)
    assert torch.allclose(compiled(model, target, "auto")(x), eager(model, x), 0, 1e-7 + 2e-3 * scale)
    assert not target.trust.failed


def test_a_pyramid_that_amplifies_rounding_is_not_taken_for_a_fault(gpu):
    """In FP16 the two taps would cancel."""
    model, x = nn.Sequential(nn.Conv2d(1, 1, 1), nn.Conv2d(1, 1, (1, 2), bias=False)), torch.randn(1, 1, 4, 4)
    model[0].weight.data.fill_(1e-3), model[0].bias.data.fill_(1000)
    model[1].weight.data = torch.tensor([1.0004, -1.0]).view(1, 1, 1, 2)
    assert error(compiled(model, fresh(gpu), "auto")(x), eager(model, x)) < 3e-3
