"""Each peer's best settings."""

import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastseg import onnx_export
from fastseg.bench import exported
from fastseg.bench.graphs import graphed
from fastseg.bench.work import Work
from fastseg.compiler import compile
from fastseg.errors import UnsupportedError

ONNX = ("onnx", "onnxscript")
MAX_AUTOTUNE = {"max_autotune": True, "coordinate_descent_tuning": True}


@dataclass(frozen=True)
class Setup:
    """One way to run a peer. The fastest of a peer's setups stands for it."""

    settings: str
    build: Callable[[Any, Tensor], Callable[[], Any]]
    needs: tuple[str, ...] = ()
    last_resort: bool = False  # it is built only if those before it fail

    def start(self, work: Work, dtype: torch.dtype) -> Callable[[], Any]:
        return self.build(work.module(dtype), work.frames)

    def load(self) -> str:
        """Imports what it needs, so that build time and memory leave that out. Gives the peer's version."""
        try:
            modules = [importlib.import_module(name) for name in self.needs]
        except ModuleNotFoundError as error:
            raise UnsupportedError(f"{error.name} is not installed") from error
        if "onnx" in self.needs:
            onnx_export.export_nothing()  # the first export loads much more
        return str(getattr(modules[0] if modules else torch, "__version__", torch.__version__))


class OpenVinoSetup(Setup):
    def load(self) -> str:
        # Importing its converter sends usage statistics. The runtime does without it.
        sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]
        return super().load().partition("-")[0]


class TensorRtSetup(Setup):
    """The whole network in TensorRT, between fastseg's preprocessing and mask."""

    def start(self, work: Work, dtype: torch.dtype) -> Callable[[], Any]:
        fast = compile(
            work.model,
            device=work.device,
            precision="fp16" if dtype == torch.float16 else "fp32",
            backend="tensorrt",
            preprocess=work.preprocess,
            strict=True,  # no part of its time may be PyTorch's
        )
        return self.build(fast.segment, work.frames)


def setups(peer: str, device: torch.device, max_autotune: bool = False) -> list[Setup]:
    on_gpu = device.type == "cuda"
    match peer:
        case "eager":
            return [Setup("cudnn.benchmark" if on_gpu else "", partial)]
        case "torch.compile":
            return _torch_compile_setups(on_gpu, max_autotune)
        case "onnxruntime":
            return _onnx_runtime_setups(on_gpu)
        case "openvino" if on_gpu:
            raise UnsupportedError("it is compared on a CPU only")
        case "openvino":
            return [OpenVinoSetup("", exported.openvino_on_cpu, ("openvino", *ONNX))]
        case "tensorrt" if on_gpu:
            return [TensorRtSetup("strongly typed, CUDA graph", partial, ("tensorrt", *ONNX))]
    raise UnsupportedError("it needs a GPU")


def torch_compile(module: nn.Module, x: Tensor, graph: bool, **options: Any) -> Callable[[], Any]:
    from torch._inductor import config

    # Its kernels are tuned here and now, and not read from a run that may have shared the GPU.
    options |= {"freezing": True, "autotune_local_cache": False}
    call = partial(torch.compile(module, dynamic=False, options=options), x)
    # Dynamo does not see `options`, and would pass the weights as inputs, which cannot be frozen.
    with config.patch(freezing=True):
        call()
        return graphed(call) if graph else call


def _torch_compile_setups(on_gpu: bool, max_autotune: bool) -> list[Setup]:
    def setup(settings: str, graph: bool, **options: Any) -> Setup:
        build = partial(torch_compile, graph=graph, **options)
        return Setup(
            settings + ", CUDA graph" * graph, build, ("torch._inductor.compile_fx",), on_gpu != graph
        )

    tuned = [setup("frozen, max-autotune", on_gpu, **MAX_AUTOTUNE)] if max_autotune else []
    return [setup("frozen", on_gpu), *tuned, *([setup("frozen", False)] if on_gpu else [])]


def _onnx_runtime_setups(on_gpu: bool) -> list[Setup]:
    needs, on_cuda = ("onnxruntime", *ONNX), exported.onnx_runtime_on_gpu
    if not on_gpu:
        return [Setup("", exported.onnx_runtime_on_cpu, needs)]
    return [
        Setup("NHWC, IO binding, CUDA graph", partial(on_cuda, nhwc=True, graph=True), needs),
        Setup("IO binding, CUDA graph", partial(on_cuda, nhwc=False, graph=True), needs),
        Setup("IO binding", partial(on_cuda, nhwc=False, graph=False), needs, last_resort=True),
    ]
