"""`compile` and `load`."""

import os
from collections.abc import Sequence
from numbers import Real
from typing import Any, Literal

import torch
from torch import nn

from fastseg import files, saved
from fastseg.compiled import CompiledModel
from fastseg.errors import InputError, check_choice
from fastseg.preprocess import Preprocess
from fastseg.quantise.record import Calibration
from fastseg.runner import Options
from fastseg.target import Target, default_device

PRECISIONS = ("auto", "fp32", "fp16", "int8")
MIN_AGREEMENT = 0.985
BACKENDS = ("auto", "tensorrt", "torch")


def compile(
    model: nn.Module | saved.Model,
    example: Any = None,
    *,
    device: str | int | torch.device | None = None,
    precision: Literal["auto", "fp32", "fp16", "int8"] = "auto",
    backend: Literal["auto", "tensorrt", "torch"] = "auto",
    preprocess: Preprocess | None = None,
    classes: Sequence[str] | None = None,
    strict: bool = False,
    tune: bool = False,
    calibration: Any = None,
    min_agreement: float = MIN_AGREEMENT,
) -> CompiledModel:
    """Compiles a copy of `model`, in evaluation mode. The model itself is not changed.

    Args:
        example: A tensor, a tuple of the model's arguments or an image to build for now. Otherwise each shape
            is built when it first arrives.
        device: By default the model's GPU, else the current GPU, else the CPU.
        precision: "auto" is FP32 on a CPU. On a GPU it is FP16, with a rerun in FP32 after an overflow.
            "int8" is the same, with the wider convolutions in 8 bits.
        backend: "auto" tries our kernels, then TensorRT, then PyTorch. The others run the whole model there.
        preprocess: What the model was trained on, for `segment` and `stream`. By default its own, if it
            has a `preprocess` attribute.
        classes: The class names.
        strict: Raise UnsupportedError instead of falling back to a slower backend.
        tune: On a GPU, time the likeliest tiles of each new layer and keep the fastest, in a cache on disk.
        calibration: For "int8", typical frames: a list of images as for `segment`, a folder or a video.
        min_agreement: Sensitive layers stay wide until this share of held-out masks is as in FP32.
    """
    if not isinstance(model, nn.Module | saved.Model):
        raise InputError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    if not isinstance(preprocess, Preprocess | None):
        raise InputError(f"preprocess must be a fastseg.Preprocess, not {type(preprocess).__name__}")
    check_choice("precision", precision, PRECISIONS)
    check_choice("backend", backend, BACKENDS)
    _check_int8(precision, backend, calibration, min_agreement)
    known = calibration if isinstance(calibration, Calibration) else None
    if device is None:
        parameters = model.parameters() if isinstance(model, nn.Module) else ()
        on_gpu = (parameter.device for parameter in parameters if parameter.is_cuda)
        device = next(on_gpu, default_device())
    fast = CompiledModel(
        model,
        Options(Target.of(device), precision, backend, strict, tune, known),
        preprocess or (Preprocess.of(model) if isinstance(model, nn.Module) else Preprocess()),
        classes,
    )
    if calibration is not None and not known:
        fast = fast.in_int8(calibration, min_agreement)
    if example is not None:
        fast.prepare(*(example if isinstance(example, tuple) else (example,)))
    return fast


def load(
    path: str | os.PathLike[str],
    *,
    device: str | int | torch.device | None = None,
    precision: Literal["auto", "fp32", "fp16", "int8"] = "auto",
    backend: Literal["auto", "tensorrt", "torch"] = "auto",
    preprocess: Preprocess | None = None,
    classes: Sequence[str] | None = None,
    strict: bool = False,
    tune: bool = False,
    calibration: Any = None,
    min_agreement: float = MIN_AGREEMENT,
) -> CompiledModel:
    """A model that `save` or `fastseg compile` wrote. No code runs from the file.

    The arguments are those of `compile`. By default, `preprocess` and `classes` are the file's. A model that
    was saved in INT8 runs so under "auto", and needs no calibration.
    """
    found = saved.read(files.as_path(path))
    int8 = with_saved_scales(found.calibration, precision, backend, calibration)
    fast = compile(
        found.model,
        device=device,
        backend=backend,
        preprocess=found.preprocess if preprocess is None else preprocess,
        classes=found.classes if classes is None else classes,
        strict=strict,
        tune=tune,
        min_agreement=min_agreement,
        **int8,
    )
    fast.palette = found.palette
    return fast


def with_saved_scales(
    known: Calibration | None, precision: str, backend: str, calibration: Any
) -> dict[str, Any]:
    """`compile`'s precision and calibration, for a file that may hold scales."""
    if known and (precision == "int8" or precision == backend == "auto"):
        return {"precision": "int8", "calibration": known if calibration is None else calibration}
    return {"precision": precision, "calibration": calibration}


def _check_int8(precision: str, backend: str, calibration: Any, min_agreement: float) -> None:
    if isinstance(min_agreement, bool) or not isinstance(min_agreement, Real) or not 0 <= min_agreement <= 1:
        raise InputError(f"min_agreement must be a share from 0 to 1, not {min_agreement!r}")
    if precision != "int8":
        if calibration is not None:
            raise InputError(f"calibration is only for precision 'int8', not {precision!r}")
        return
    if backend != "auto":
        raise InputError(f"precision 'int8' needs backend 'auto', not {backend!r}")
    if calibration is None:
        raise InputError(
            "precision 'int8' needs calibration= or --calibration: typical images, a folder or a video"
        )
    # A file that was saved with a lower agreement than the default still opens.
    if isinstance(calibration, Calibration) and calibration.agreement < min_agreement != MIN_AGREEMENT:
        raise InputError(
            f"the saved scales agreed on {calibration.agreement:.4f}, which is below min_agreement; "
            "give calibration= or --calibration to find others"
        )
