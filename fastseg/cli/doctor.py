"""`fastseg doctor`: every "works" here comes from running a small model and comparing it with PyTorch."""

import os
import platform
import shutil
import warnings
from argparse import Namespace
from importlib import metadata
from typing import Literal

import av
import torch
from torch import nn

from fastseg import __version__
from fastseg.compiler import compile
from fastseg.errors import one_line
from fastseg.preprocess import Preprocess
from fastseg.target import Target


def main(args: Namespace) -> None:
    print(f"fastseg {__version__}, Python {platform.python_version()}, ", end="")
    print(", ".join(f"{name} {_version(name)}" for name in ("torch", "triton", "av")))
    _report("cpu", _trial(Target.of("cpu")), f"C++ kernels, threads: {torch.get_num_threads()}")
    if not torch.cuda.is_available():
        _report("cuda", _why_no_gpu())
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        target = Target.of(index)
        _report(str(target), _trial(target), "a test model agrees with PyTorch")
        failed = {backend: cause for (backend, _), cause in target.trust.failed.items()}
        triton_problem = (
            target.triton_problem or _why_no_compiler() or failed.get("triton", failed.get("triton-tma"))
        )
        _report("  Triton kernels", triton_problem, "they run the network")
        _report(
            "  CUDA kernels",
            target.cuda_problem or failed.get("cuda"),
            "they run preprocessing, the mask and the overlay",
        )
        if target.hopper:
            _report("  Hopper kernel", failed.get("hopper"), "it runs FP16 convolutions")
        tensorrt_problem = target.tensorrt_problem or _trial(target, "tensorrt")
        _report("  TensorRT", tensorrt_problem, "it runs what the kernels lack")
    encoder = (
        None if "libx264" in av.codecs_available else "this PyAV has no libx264; install PyAV's own wheel"
    )
    _report("video", encoder, "reads what FFmpeg reads, writes H.264")


def _report(name: str, problem: str | None, detail: str = "") -> None:
    print(f"{name}: missing: {problem}" if problem else f"{name}: works ({detail})")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _trial(target: Target, backend: Literal["auto", "tensorrt"] = "auto") -> str | None:
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.ConvTranspose2d(16, 5, 2, 2)
    )
    frame = torch.randint(256, (64, 64, 3), dtype=torch.uint8)
    try:
        with warnings.catch_warnings(action="ignore"):
            scaled, strict = Preprocess(mean=0.5, std=0.25), backend == "tensorrt"
            fast = compile(model, device=target.device, backend=backend, preprocess=scaled, strict=strict)
            mask = fast.segment(frame)
    except Exception as error:
        return f"a test model failed: {one_line(error)}"
    expected = model((frame.permute(2, 0, 1) / 255 - 0.5) / 0.25).argmax(0)
    return None if (mask == expected).float().mean() > 0.99 else "a test model gave the wrong mask"


def _why_no_gpu() -> str:
    if torch.version.cuda is None:
        return "this torch is built without CUDA; for an NVIDIA GPU, install a CUDA build from pytorch.org"
    if shutil.which("nvidia-smi") is None:
        return "no NVIDIA driver was found; a GPU needs sm_80 (Ampere) or later and driver 580 or later"
    return (
        f"torch sees no GPU; check CUDA_VISIBLE_DEVICES, and that nvidia-smi shows CUDA {torch.version.cuda}"
    )


def _why_no_compiler() -> str | None:
    found = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return None if found else "Triton needs a C compiler; install gcc"
