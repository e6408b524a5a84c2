"""CudaEngine's order of work, on stand-ins for torch.cuda. With a GPU, every other test runs the real one."""

import contextlib
import functools
from dataclasses import replace

import pytest
import torch
from support import Net, compiled, eager, error
from torch import nn

from fastseg import FallbackWarning, engine
from fastseg.target import Trust

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the real engine runs instead")


@pytest.fixture
def cuda(monkeypatch):
    """The calls that were made, and the stream that is current."""

    class Stream:
        def __init__(self, priority=0):
            self.cuda_stream = id(self)

        def synchronize(self):
            Cuda.calls.append("synchronise")

        def wait_stream(self, other):
            Cuda.calls.append(("wait", self, other))

    class Graph:
        def capture_begin(self, capture_error_mode):
            Cuda.calls.append(f"capture {capture_error_mode}")

        def capture_end(self):
            pass

        def replay(self):
            Cuda.calls.append("replay")
            self.launch()

    class Cuda:
        calls = []  # noqa: RUF012
        stream, other = Stream(), Stream()

    def capture(launch, real=engine.cuda.capture):
        graph = real(lambda: None)
        graph.launch = launch
        return graph

    for name, value in {
        "Stream": Stream,
        "CUDAGraph": Graph,
        "current_stream": lambda *_: Cuda.stream,
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.Tensor, "pin_memory", functools.partialmethod(torch.clone))
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: Cuda.stream.cuda_stream, False)
    monkeypatch.setattr(engine.cuda, "MOST_STAGED_BYTES", 0)  # so that tensors count as being on the GPU
    monkeypatch.setattr(engine.cuda, "capture", capture)
    monkeypatch.setattr(engine, "build", engine.CudaEngine)
    return Cuda


def test_one_capture_and_a_second_for_the_rerun(cuda, gpu):
    model, x = nn.Conv2d(3, 4, 1), torch.randn(1, 3, 2, 2)
    fast = compiled(model, gpu, "auto")
    for scale, replays, tolerance in [(1, 1, 3e-3), (1e6, 2, 1e-5), (1, 1, 3e-3), (1e6, 2, 1e-5)]:
        before = cuda.calls.count("replay")
        assert error(fast(x * scale), eager(model, x * scale)) < tolerance
        assert cuda.calls.count("replay") - before == replays
    assert cuda.calls.count("capture thread_local") == 2


def test_explicit_fp16_never_waits_on_the_host_but_orders_streams(cuda, gpu):
    fast, x = compiled(nn.Conv2d(3, 4, 1), gpu, "fp16"), torch.randn(1, 3, 2, 2)
    fast.prepare(x)
    cuda.calls.clear()
    fast(x)
    first, cuda.stream = cuda.stream, cuda.other
    fast(x)
    assert cuda.calls == ["replay", ("wait", cuda.other, first), "replay"]


@pytest.mark.filterwarnings("ignore::fastseg.FallbackWarning")
@pytest.mark.parametrize(("function", "captured"), [(torch.erf, True), (torch.linalg.inv, False)])
def test_an_op_that_may_wait_for_the_host_is_not_captured(function, captured, cuda, gpu):
    model, x = Net(lambda _, x: function(x)), torch.eye(2) + torch.rand(1, 3, 2, 2) / 4
    assert error(compiled(model, gpu, strict=False)(x), function(x)) < 1e-5
    assert ("replay" in cuda.calls) == captured


def test_host_tensors_go_through_pinned_memory_and_results_stay_valid(cuda, gpu, monkeypatch):
    monkeypatch.setattr(engine.cuda, "MOST_STAGED_BYTES", 2**20)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    model, inputs = nn.Conv2d(3, 4, 1), [scale * torch.randn(2, 3, 2, 5) for scale in (1, 2, 1e6, 3)]
    fast = compiled(model, gpu, "auto")
    results = [fast(x) for x in inputs]
    assert all(error(y, eager(model, x)) < 3e-3 for x, y in zip(inputs, results, strict=True))
    assert torch.equal(fast.engine(inputs[0])._staging[0], inputs[-1].permute(0, 2, 3, 1))


@pytest.mark.filterwarnings("ignore::fastseg.FallbackWarning")
def test_an_overflow_in_pytorch_reaches_the_host(cuda, gpu):
    model, x = Net(lambda _, x: x.exp()), torch.full((1, 3, 2, 2), 12.0)
    fast = compiled(model, gpu, "auto", strict=False)
    assert [error(fast(y), y.exp()) < 1e-3 for y in (x, x / 12, x)] == [True] * 3


def test_hopper_is_dropped_if_its_launches_go_wrong_only_when_they_overlap(cuda, hopper, monkeypatch):
    capture = engine.cuda.capture

    def racing(launch_all):
        early = [task.backend.chained for task in launch_all.__self__.plan.tasks]
        launches = launch_all.__self__.launches
        return capture(lambda: [launch() for launch in (launches[::-1] if any(early) else launches)])

    monkeypatch.setattr(engine.cuda, "capture", racing)
    model, x = nn.Conv2d(32, 8, 1), torch.randn(1, 32, 3, 3)
    fast = compiled(model, replace(hopper, trust=Trust()), "auto", strict=False)
    with pytest.warns(FallbackWarning, match="hopper kernel .* differs from that of one launch at a time"):
        assert error(fast(x), eager(model, x)) < 3e-3
