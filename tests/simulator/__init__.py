"""Hopper's instructions on a CPU, under the source of the Hopper convolution."""

import ctypes
import functools
import itertools
import os
import subprocess
import tempfile
import threading
from pathlib import Path

HERE = Path(__file__).parent
FLAGS = (
    "-std=c++17 -O3 -march=native -fno-strict-aliasing -U_FORTIFY_SOURCE -fcf-protection=none -shared -fPIC"
)


@functools.cache
def library(source=HERE.parent.parent / "csrc"):
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "simulator.so")
        subprocess.run(
            [os.environ.get("CXX", "c++"), *FLAGS.split(), "-I", source, HERE / "simulate.cpp", "-o", built],
            check=True,
        )
        loaded = ctypes.CDLL(built)
    loaded.simulate.restype = ctypes.c_char_p
    return loaded


def simulate_hopper(monkeypatch, *source):
    seeds, lock = itertools.count(), threading.Lock()

    def convolve(job, device):
        with lock:
            if fault := library(*source).simulate(bytes(job), next(seeds)):
                raise RuntimeError(fault.decode())

    monkeypatch.setattr("fastseg.extension.convolve", convolve)
