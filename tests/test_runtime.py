"""Memory, threads and FP16 overflow."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from miniatures import MiniFCN, MiniPAN
from support import GPU, Net, compiled, eager, error, needs_gpu, picture, tiny_fcn
from torch import nn

import fastseg
from fastseg import Preprocess
from fastseg.compiled import MAX_ENGINES
from fastseg.plan.arena import ALIGNMENT, Block, place


def test_results_stay_valid_after_later_calls(target):
    fast = compiled(tiny_fcn(), target, "auto")
    x, image = (
        torch.randn(1, 3, 8, 8, device=target.device),
        torch.from_numpy(picture(8, 8)).to(target.device),
    )
    results = fast(x), fast.segment(image), fast.segment(image, output="scores")
    kept = [result.clone() for result in results]
    later = fast(-x), fast.segment(255 - image), fast.segment(255 - image, output="scores")
    assert all(map(torch.equal, results, kept))
    assert not any(map(torch.equal, results, later))


@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_four_threads_get_their_own_results(precision):
    model = MiniPAN()
    inputs = [torch.randn(1, 3, 64, 64 + 8 * (i % 2)) for i in range(4)]
    expected = [eager(model, x) for x in inputs]
    fast, start = fastseg.compile(model, precision=precision), threading.Barrier(4)

    def work(i):
        start.wait()
        with torch.cuda.stream(torch.cuda.Stream() if torch.cuda.is_available() else None):
            x = inputs[i].to(fast.device)
            return max(error(y, expected[i]) for y in [fast(x) for _ in range(25)])

    with ThreadPoolExecutor(4) as pool:
        assert max(pool.map(work, range(4))) < 1e-2


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_compiling_does_not_disturb_a_running_thread(backend):
    image = picture(64, 64)
    fast, done = fastseg.compile(MiniPAN(), image, backend=backend), threading.Event()
    expected = fast.segment(image)

    def keep_running():
        agreed = []
        while not done.wait(0.005):
            agreed.append(np.array_equal(fast.segment(image), expected))
        return agreed

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(keep_running)
        try:
            for size in (20, 30, 40):
                model, x = MiniFCN(), torch.randn(1, 3, size, size)
                assert error(fastseg.compile(model)(x), eager(model, x)) < 5e-3
        finally:
            done.set()
        assert set(running.result()) == {True}


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")]
)
def test_the_callers_modes_do_not_stick(mode):
    model, x = MiniFCN(), torch.randn(1, 3, 20, 20)
    with mode():
        fast = fastseg.compile(model, precision="fp32")
        inside = fast(x)
    assert error(inside, eager(model, x)) < 1e-5
    assert error(fast(x), eager(model, x)) < 1e-5


def test_engines_are_bounded_and_freed_at_once():
    fast = fastseg.compile(tiny_fcn())
    engines = []
    gc.disable()
    try:
        for side in range(4, 8 + MAX_ENGINES):
            x = torch.randn(1, 3, side, 4)
            fast(x)
            engines.append(weakref.ref(fast.engine(x)))
        assert sum(engine() is not None for engine in engines) == MAX_ENGINES
    finally:
        gc.enable()


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 5000), st.integers(0, 20), st.integers(0, 6)), max_size=30))
def test_blocks_that_live_together_never_overlap(wanted):
    blocks = [Block(size, first, first + length) for size, first, length in wanted]
    offsets, total = place(blocks)
    for i, (a, start) in enumerate(zip(blocks, offsets, strict=True)):
        assert start % ALIGNMENT == 0
        assert start + a.size <= total
        for b, other in zip(blocks[:i], offsets, strict=False):
            if a.size and b.size and a.first <= b.last and b.first <= a.last:
                assert start + a.size <= other or other + b.size <= start


def test_a_chain_needs_two_buffers():
    assert place([Block(1024, i, i + 1) for i in range(50_000)])[1] == 2048


def filled(layer, value):
    nn.init.constant_(layer.weight, value)
    nn.init.zeros_(layer.bias)
    return layer


def shrink():
    return filled(nn.Conv2d(64, 2, 1), 1e-3)


# Each overflows in another kernel on an input of 255, and comes back into range afterwards.
OVERFLOWS = {
    "convolution": lambda: nn.Sequential(filled(nn.Conv2d(64, 64, 3), 1), shrink()),
    "hidden by a relu": lambda: Net(
        lambda net, x: (net.shrink(net.conv(x)) * -1 + 20000).relu(),
        conv=filled(nn.Conv2d(64, 64, 3), 1),
        shrink=shrink(),
    ),
    "negative": lambda: nn.Sequential(filled(nn.Conv2d(64, 64, 3), -1), shrink()),
    "pooled": lambda: nn.Sequential(filled(nn.Conv2d(64, 64, 3), 1), nn.ReLU(), nn.MaxPool2d(2), shrink()),
    "deconvolution": lambda: nn.Sequential(filled(nn.ConvTranspose2d(64, 64, 2, 2), 9), shrink()),
    "gate": lambda: nn.Sequential(nn.AdaptiveAvgPool2d(1), filled(nn.Conv2d(64, 64, 1), 9), shrink()),
    "product": lambda: Net(lambda net, x: net.shrink(x * x * 2), shrink=shrink()),
    "fallback": lambda: Net(lambda net, x: net.shrink(x**3), shrink=shrink()),
}


@pytest.mark.filterwarnings("ignore::fastseg.FallbackWarning")
@pytest.mark.parametrize("case", OVERFLOWS)
def test_overflow_reruns_in_fp32_on_those_calls_only(case, gpu):
    model = OVERFLOWS[case]()
    fast = compiled(model, gpu, "auto", strict=False)
    small, large = torch.rand(1, 64, 4, 4), torch.full((1, 64, 4, 4), 255.0)
    before = fast(small)
    assert error(before, eager(model, small)) < 3e-3
    torch.testing.assert_close(fast(large), eager(model, large), rtol=1e-5, atol=0)
    assert fast._runners.get(fast._request((large,), {}), None)._rerun
    assert torch.equal(fast(small), before), "the flag must not stay set"


def test_explicit_fp16_is_unchecked(gpu):
    assert compiled(OVERFLOWS["convolution"](), gpu, "fp16")(torch.full((1, 64, 4, 4), 255.0)).isinf().all()


def test_an_input_past_fp16(gpu):
    model, x = filled(nn.Conv2d(3, 2, 1), -1e-3), torch.rand(1, 3, 4, 4) * 1e6
    assert error(compiled(model, gpu, "auto")(x), eager(model, x)) < 1e-5


def test_a_frame_past_fp16(gpu):
    model, image = filled(nn.Conv2d(3, 2, 1), -1e-3), np.full((4, 4, 3), 65535, np.uint16)
    fast = compiled(model, gpu, "auto", Preprocess(mean=0, std=0.5, scale=1))
    np.testing.assert_allclose(fast.segment(image, output="scores"), -393.21, rtol=1e-5)


def test_weights_past_fp16(gpu):
    model = Net(lambda net, x: F.relu(net.conv(x) + 10), conv=filled(nn.Conv2d(3, 2, 1), -1e6))
    x = torch.rand(1, 3, 4, 4) * 1e-6
    assert error(compiled(model, gpu, "auto")(x), eager(model, x)) < 1e-5


@needs_gpu
def test_a_call_allocates_only_its_result():
    image = torch.from_numpy(picture(64, 64)).cuda()
    fast = compiled(MiniPAN(), GPU, "auto")
    fast.segment(image)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    fast.segment(image)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before + 1
