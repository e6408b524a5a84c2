"""`compile` and `load`."""

import os
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import nn

from fastseg import files, saved
from fastseg.compiled import CompiledModel
from fastseg.errors import InputError, check_choice
from fastseg.preprocess import Preprocess
from fastseg.runner import Options
from fastseg.target import Target, default_device

PRECISIONS = ("auto", "fp32", "fp16")
BACKENDS = ("auto", "tensorrt", "torch")


def compile(
    model: nn.Module | saved.Model,
    example: Any = None,
    *,
    device: str | int | torch.device | None = None,
    precision: Literal["auto", "fp32", "fp16"] = "auto",
    backend: Literal["auto", "tensorrt", "torch"] = "auto",
    preprocess: Preprocess | None = None,
    classes: Sequence[str] | None = None,
    strict: bool = False,
    tune: bool = False,
) -> CompiledModel:
    """Compiles a copy of `model`, in evaluation mode. The model itself is not changed.

    Args:
        example: A tensor, a tuple of the model's arguments or an image to build for now. Otherwise each shape
            is built when it first arrives.
        device: By default the model's GPU, else the current GPU, else the CPU.
        precision: "auto" is FP32 on a CPU. On a GPU it is FP16, with a rerun in FP32 after an overflow.
        backend: "auto" tries our kernels, then TensorRT, then PyTorch. The others run the whole model there.
        preprocess: What the model was trained on, for `segment` and `stream`. By default its own, if it
            has a `preprocess` attribute.
        classes: The class names.
        strict: Raise UnsupportedError instead of falling back to a slower backend.
        tune: On a GPU, time the likeliest tiles of each new layer and keep the fastest, in a cache on disk.
    """
    if not isinstance(model, nn.Module | saved.Model):
        raise InputError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    if not isinstance(preprocess, Preprocess | None):
        raise InputError(f"preprocess must be a fastseg.Preprocess, not {type(preprocess).__name__}")
    check_choice("precision", precision, PRECISIONS)
    check_choice("backend", backend, BACKENDS)
    if device is None:
        parameters = model.parameters() if isinstance(model, nn.Module) else ()
        on_gpu = (parameter.device for parameter in parameters if parameter.is_cuda)
        device = next(on_gpu, default_device())
    fast = CompiledModel(
        model,
        Options(Target.of(device), precision, backend, strict, tune),
        preprocess or (Preprocess.of(model) if isinstance(model, nn.Module) else Preprocess()),
        classes,
    )
    if example is not None:
        fast.prepare(*(example if isinstance(example, tuple) else (example,)))
    return fast


def load(
    path: str | os.PathLike[str],
    *,
    device: str | int | torch.device | None = None,
    precision: Literal["auto", "fp32", "fp16"] = "auto",
    backend: Literal["auto", "tensorrt", "torch"] = "auto",
    preprocess: Preprocess | None = None,
    classes: Sequence[str] | None = None,
    strict: bool = False,
    tune: bool = False,
) -> CompiledModel:
    """A model that `save` or `fastseg compile` wrote. No code runs from the file.

    The arguments are those of `compile`. By default, `preprocess` and `classes` are the file's.
    """
    found = saved.read(files.as_path(path))
    fast = compile(
        found.model,
        device=device,
        precision=precision,
        backend=backend,
        preprocess=found.preprocess if preprocess is None else preprocess,
        classes=found.classes if classes is None else classes,
        strict=strict,
        tune=tune,
    )
    fast.palette = found.palette
    return fast
