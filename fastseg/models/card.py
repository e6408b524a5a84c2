"""`fastseg.json`: what a model was trained on, kept in its folder."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from fastseg.errors import InputError, ModelError
from fastseg.painting import DEFAULT_PALETTE, Colour, palette_table
from fastseg.preprocess import Preprocess

FILE_NAME = "fastseg.json"


@dataclass(frozen=True)
class ModelCard:
    preprocess: Preprocess = field(default_factory=Preprocess)
    classes: Sequence[str] | None = None
    palette: Sequence[Colour] = DEFAULT_PALETTE


def read_card(folder: Path) -> ModelCard:
    """The defaults, if the folder has no such file."""
    path = folder / FILE_NAME
    if not path.exists():
        return ModelCard()
    try:
        settings = _known(json.loads(path.read_bytes()), ModelCard, "the file")
        preprocess = Preprocess(**_known(settings.get("preprocess", {}), Preprocess, "preprocess"))
        card = ModelCard(preprocess, settings.get("classes"), settings.get("palette", DEFAULT_PALETTE))
        names = [] if card.classes is None else card.classes
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise InputError("classes must be a list of names")
        palette_table(card.palette)
    except (OSError, ValueError, RecursionError) as error:
        raise ModelError(f"cannot use {path}: {error}") from error
    return card


def _known(settings: Any, kind: type, name: str) -> dict[str, Any]:
    """A misspelt key must not quietly leave its default in force."""
    keys = [entry.name for entry in fields(kind)]
    if not isinstance(settings, dict):
        raise InputError(f"{name} must be an object with some of the keys {', '.join(keys)}")
    if unknown := [key for key in settings if key not in keys]:
        raise InputError(f"{name} has the key {unknown[0]!r}, which is not one of {', '.join(keys)}")
    return settings
