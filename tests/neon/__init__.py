"""The CPU's convolutions, compiled for ARM and run in QEMU."""

import shutil
import struct
import subprocess
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import CPU, ROOT

from fastseg.backends import CpuBackend
from fastseg.weights import Weights

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"


def backend(folder):
    if not (shutil.which(COMPILER) and shutil.which(EMULATOR)):
        pytest.skip("needs the packages g++-aarch64-linux-gnu and qemu-user")
    program, csrc = folder / "convolve", ROOT / "csrc"
    sources = [Path(__file__).with_name("main.cpp"), csrc / "cpu/convolve.cpp", csrc / "cpu/kernels.cpp"]
    options = ["-std=c++17", "-O2", "-fno-schedule-insns", "-fopenmp-simd", "-DFASTSEG_SET=baseline"]
    subprocess.run([COMPILER, *options, "-static", f"-I{csrc}", *sources, "-o", program], check=True)

    class Emulated(CpuBackend):
        def build(self, node, memory):
            launch = super().build(node, memory)
            tensors = [memory.buffers[value].data for value in (node, *node.sources)] + launch.weights
            kernels = SimpleNamespace(convolve=lambda job, threads: _run(program, job, tensors))
            return replace(launch, kernels=kernels)

    return Emulated(CPU, torch.float32, Weights(), kernels=SimpleNamespace(name="neon", lanes=4, panel=16))


def _run(program, job, tensors):
    """Sends the job and a copy of each tensor's memory, and takes the first one's back."""
    memories = {
        t.untyped_storage().data_ptr(): torch.empty(0).set_(t.untyped_storage()).numpy() for t in tensors
    }
    parts = [
        struct.pack("QQ", address, memory.nbytes) + memory.tobytes() for address, memory in memories.items()
    ]
    done = subprocess.run(
        [EMULATOR, program], input=b"".join([bytes(job), *parts]), stdout=subprocess.PIPE, check=True
    )
    memoryview(next(iter(memories.values()))).cast("B")[:] = done.stdout
