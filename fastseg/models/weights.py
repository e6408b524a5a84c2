"""Weights from a file into a model."""

import argparse
import pickle
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

from fastseg.errors import ModelError, one_line

STATE_KEYS = ("state_dict", "model_state_dict", "model")


class _Skipped:
    """Stands for a NumPy scalar, such as a trainer's best score, so that none of NumPy runs on the file."""

    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...


HARMLESS: list[Any] = [
    argparse.Namespace,  # Lightning's hyperparameters
    *((_Skipped, f"numpy.{name}") for name in ("dtype", "core.multiarray.scalar", "_core.multiarray.scalar")),
]


def read_weights(path: Path) -> Mapping[str, Any]:
    """Takes safetensors, a state dict or a trainer's checkpoint, and runs no code from it."""
    try:
        with torch.serialization.safe_globals(HARMLESS), warnings.catch_warnings(action="ignore"):
            saved: Any = (
                load_file(path)
                if path.suffix.lower() == ".safetensors"
                else torch.load(path, "cpu", weights_only=True, encoding="latin1")  # for Python 2's bytes
            )
    except pickle.UnpicklingError as error:
        raise ModelError(
            f"cannot read the weights {path}: it holds more than tensors, or is no checkpoint"
        ) from error
    except Exception as error:
        raise ModelError(f"cannot read the weights {path}: {one_line(error)}") from error
    state = (
        next((saved[key] for key in STATE_KEYS if key in saved), saved)
        if isinstance(saved, Mapping)
        else saved
    )
    if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
        raise ModelError(f"{path} holds a {type(state).__name__}, not a state dict")
    return state


def load_weights(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Every weight must match."""
    try:
        model.load_state_dict(_without_prefix(state, set(model.state_dict())))
    except RuntimeError as error:
        detail = " ".join(str(error).split("\n", 1)[-1].split())[:300]
        raise ModelError(f"the weights do not fit the model: {detail}") from error


def _without_prefix(state: Mapping[str, Any], wanted: set[str]) -> Mapping[str, Any]:
    """Wrappers such as DataParallel and Lightning put their own name before the model's keys."""
    anchor = min(wanted, default="")
    prefixes = [key.removesuffix(anchor) for key in state if f".{key}".endswith(f".{anchor}")]
    fitting = [prefix for prefix in prefixes if all(prefix + key in state for key in wanted)]
    if len(fitting) > 1 and "" not in fitting:
        raise ModelError(f"the weights hold the model more than once, under {' and '.join(fitting)}")
    prefix = min(fitting or prefixes or [""], key=len)
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
