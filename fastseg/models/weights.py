"""Weights from a file into a model."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

from fastseg.errors import ModelError, one_line


def read_weights(path: Path) -> Mapping[str, Any]:
    """Takes safetensors, a state dict or a Lightning checkpoint, and runs no code from it."""
    try:
        saved: Any = (
            load_file(path)
            if path.suffix.lower() == ".safetensors"
            else torch.load(path, "cpu", weights_only=True)
        )
    except pickle.UnpicklingError as error:
        raise ModelError(
            f"cannot read the weights {path}: it holds more than tensors, or is no checkpoint"
        ) from error
    except Exception as error:
        raise ModelError(f"cannot read the weights {path}: {one_line(error)}") from error
    state = saved.get("state_dict", saved) if isinstance(saved, Mapping) else saved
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
    """Wrappers such as DataParallel and Lightning put their own name before every key."""
    while state and wanted.isdisjoint(state) and len({key.partition(".")[0] for key in state}) == 1:
        if not all("." in key for key in state):
            break
        state = {key.partition(".")[2]: value for key, value in state.items()}
    return state
