"""Finds the model that `--model` names."""

import contextlib
import io
import pkgutil
import re
import sys
from pathlib import Path

import torch
from torch import nn

from fastseg.building import quietly
from fastseg.errors import ModelError, one_line
from fastseg.models.card import FILE_NAME, ModelCard, read_card
from fastseg.models.catalogue import BUILT_IN, Choices, Order, build, is_built_in
from fastseg.models.weights import load_weights, read_weights
from fastseg.preprocess import Preprocess
from fastseg.saved import SUFFIX


def load_model(
    name: str, weights: Path | None = None, need_trained: bool = True, choices: Choices | None = None
) -> tuple[nn.Module, ModelCard]:
    """Without `need_trained`, a built-in model keeps random weights, unless it is given some."""
    choices = choices or Choices()
    if not (built_in := is_built_in(name)):
        choices.allow(name)
    state = read_weights(weights) if weights else None
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # libraries print as they load
            model, card = build(Order(name, choices, state, need_trained)) if built_in else _find(name)
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(f"cannot load the model {name}: {one_line(error)}") from error
    if state is not None:
        load_weights(model, state)
    return model, card


def is_saved(name: str) -> bool:
    return Path(name).suffix.lower() == SUFFIX


def _find(name: str) -> tuple[nn.Module, ModelCard]:
    path = Path(name)
    if is_saved(name):
        raise ModelError(f"{name} holds no PyTorch model to compare with; name the one that it was made from")
    if path.is_dir():
        if not (path / "config.json").is_file():
            raise ModelError(f"{name} is not a segmentation_models_pytorch folder: it has no config.json")
        return _segmentation_models(path)
    if path.is_file() and path.suffix.lower() == ".pt2":
        with path.open("rb") as file, quietly():
            return torch.export.load(file).module(), read_card(path.parent)
    if re.fullmatch(r"[\w.]+:[\w.]+", name):
        return (model := _imported(name)), ModelCard(Preprocess.of(model))
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not path.parent.exists():
        return _segmentation_models(_download(name))
    raise ModelError(
        f"unknown model {name!r}: give a segmentation_models_pytorch folder or hub id, a .fastseg or .pt2 "
        f"file, module:callable (with --weights for a checkpoint), or one of {', '.join(BUILT_IN)}"
    )


def _download(repository: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(
            snapshot_download(repository, allow_patterns=["config.json", "model.safetensors", FILE_NAME])
        )
    except Exception as error:
        raise ModelError(
            f"unknown model {repository!r}: it is no folder, and the hub says: {one_line(error)}"
        ) from error


def _segmentation_models(folder: Path) -> tuple[nn.Module, ModelCard]:
    card = read_card(folder)
    import segmentation_models_pytorch as smp

    # The folder's weights replace the encoder's, so those need not be downloaded.
    return smp.from_pretrained(str(folder), encoder_weights=None), card


def _imported(name: str) -> nn.Module:
    sys.path.insert(0, "")  # as `python -m` does
    found = pkgutil.resolve_name(name)
    model = found if isinstance(found, nn.Module) else found()
    if not isinstance(model, nn.Module):
        raise ModelError(f"{name} gives a {type(model).__name__}, not a torch.nn.Module")
    return model
