"""The CPU's threads, which one parallel region keeps for many launches."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from miniatures import MiniPAN
from support import CPU, Net, compiled, eager, error, picture
from torch import nn

from fastseg.extension import native


def with_threads(threads, call, *args):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        return call(*args)
    finally:
        torch.set_num_threads(before)


def test_callers_and_their_threads_change_no_bit():
    fast, images = compiled(MiniPAN(), CPU), [picture(160, 192), picture(192, 160)]

    def scores(threads, image):
        return with_threads(threads, lambda: fast.segment(image, output="scores"))

    expected = [scores(1, image) for image in images]
    with ThreadPoolExecutor(3) as pool:
        found = with_threads(1, list, pool.map(scores, [2, 3, 16, 64, 1, 5] * 2, images * 6))
    assert all(map(np.array_equal, found, expected * 6))


def test_only_our_kernels_run_inside_a_crew(monkeypatch):
    """There torch's own would have one thread."""
    model = Net(lambda self, x: self.b(self.a(x).cumsum(3)), a=nn.Conv2d(3, 8, 3), b=nn.Conv2d(8, 2, 3))
    x, gather, crews = torch.randn(1, 3, 20, 20), native.gather_crew, []
    with pytest.warns(Warning, match="cumsum"):
        engine = (fast := compiled(model, CPU, strict=False)).engine(x)
    monkeypatch.setattr(native, "gather_crew", lambda n, run: (crews.append(run.args[0]), gather(n, run)))
    assert error(with_threads(3, fast, x), eager(model, x)) < 2e-5
    assert crews == [engine.launches[:1], engine.launches[2:]]


def test_an_exception_leaves_the_crew():
    def interrupted():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        native.gather_crew(3, lambda: native.gather_crew(2, interrupted))
    native.gather_crew(3, lambda: None)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.exhaustive
def test_a_forked_worker_runs_on_the_one_openmp_runtime():
    program = """
import os, fastseg, torch
torch.set_num_threads(3)
fast, x = fastseg.compile(torch.nn.Conv2d(8, 8, 3), device="cpu"), torch.randn(1, 8, 64, 64)
expected = fast(x)
assert len({line.split()[-1] for line in open("/proc/self/maps") if "libgomp" in line}) == 1
if not os.fork():
    torch.set_num_threads(1)
    os._exit(not torch.equal(fast(x), expected))
assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
