"""A short name for everything that decides a mask, the same in every process."""

import contextlib
import functools
import hashlib
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fastseg.arrays import bytes_of

PLAIN = (bool, int, float, str, bytes, type(None))


def fingerprint(model: nn.Module | Path, *settings: Any) -> str:
    """Of a module or a model's file, and of settings that their `repr` describes."""
    digest = hashlib.sha256(repr(settings).encode())
    for part in [_contents(model)] if isinstance(model, Path) else _parts(model):
        digest.update(part if isinstance(part, memoryview) else repr(part).encode())
    return digest.hexdigest()[:20]


def _parts(model: nn.Module) -> Iterator[Any]:
    """Each layer's code, weights and plain attributes."""
    code = functools.cache(_code)
    for name, module in model.named_modules():
        yield name, type(module).__name__, [code(kind) for kind in type(module).__mro__]
        if isinstance(module, torch.fx.GraphModule | torch.jit.ScriptModule):
            yield getattr(module, "code", None)
        public = [value for key, value in sorted(vars(module).items()) if not _is_torchs(module, key, value)]
        for value in (*module.parameters(False), *module.buffers(False), *tree_leaves(public)):
            if isinstance(value, Tensor):
                yield value.shape, value.dtype
                yield bytes_of(value.dequantize() if value.is_quantized else value.detach().to_dense())
            elif isinstance(value, np.ndarray | np.generic):
                yield value.tolist()
            elif isinstance(value, PLAIN):
                yield value
            elif inspect.isroutine(value):
                yield value.__name__, code(value)


def _is_torchs(module: nn.Module, key: str, value: Any) -> bool:
    """An exported module's attributes, other than its constants, tell of the process that loaded it."""
    return (isinstance(module, torch.fx.GraphModule) and not isinstance(value, Tensor)) or key in _BOOKKEEPING


_BOOKKEEPING = frozenset(vars(nn.Module()))


def _code(thing: Any) -> str | None:
    """Of the whole file that defines it. A new version of torch is not a new model."""
    if (getattr(thing, "__module__", None) or "").partition(".")[0] != "torch":
        with contextlib.suppress(TypeError, OSError):
            return _contents(Path(inspect.getfile(thing)))
    return None


def _contents(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
