"""An inference engine for semantic segmentation: `fastseg.compile(model).segment(image)`."""

import importlib
from typing import TYPE_CHECKING, Any

from fastseg.errors import (
    FallbackWarning,
    FastsegError,
    InputError,
    ModelError,
    OutputError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from fastseg import models
    from fastseg.compiled import CompiledModel
    from fastseg.compiler import compile, load
    from fastseg.evaluation import evaluate
    from fastseg.painting import overlay
    from fastseg.preprocess import Preprocess
    from fastseg.video.result import Result

__version__ = "0.1.0"
__all__ = [
    "CompiledModel",
    "FallbackWarning",
    "FastsegError",
    "InputError",
    "ModelError",
    "OutputError",
    "Preprocess",
    "Result",
    "UnsupportedError",
    "compile",
    "evaluate",
    "load",
    "models",
    "overlay",
]

# Imported on first use, so that `fastseg --help` does not wait for torch.
_MODULES = {
    "CompiledModel": "compiled",
    "compile": "compiler",
    "evaluate": "evaluation",
    "load": "compiler",
    "overlay": "painting",
    "Preprocess": "preprocess",
    "Result": "video.result",
}


def __getattr__(name: str) -> Any:
    if name == "models":
        return importlib.import_module("fastseg.models")
    if name not in _MODULES:
        raise AttributeError(f"module 'fastseg' has no attribute {name!r}")
    return getattr(importlib.import_module(f"fastseg.{_MODULES[name]}"), name)
