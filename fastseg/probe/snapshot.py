"""A copy of a model that shares nothing with it."""

import contextlib
import copy
from itertools import chain
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fastseg.errors import ModelError, one_line


def snapshot(model: nn.Module, device: torch.device | str) -> nn.Module:
    """In FP32 and in evaluation mode."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        for value in chain(module.parameters(False), module.buffers(False), tree_leaves(vars(module))):
            if isinstance(value, Tensor) and id(value) not in copies:
                moved = _moved(value, device)
                copies[id(value)] = nn.Parameter(moved, False) if isinstance(value, nn.Parameter) else moved
    try:
        clone = copy.deepcopy(model, copies)
    except Exception as error:
        raise ModelError(f"the model cannot be copied: {one_line(error)}") from error
    for module in clone.modules():
        for table in [vars(module), *(value for value in vars(module).values() if isinstance(value, dict))]:
            table.update(
                {key: _rebound(f, copies) for key, f in table.items() if isinstance(f, FunctionType)}
            )
        if isinstance(module, torch.jit.ScriptModule):  # it copies its own tensors
            for value in chain(module.parameters(False), module.buffers(False)):
                value.data = _moved(value, device)
    with contextlib.suppress(NotImplementedError):  # an exported module's mode is fixed
        clone.eval()
    return clone


def _moved(value: Tensor, device: torch.device | str) -> Tensor:
    return value.detach().to(device, torch.float32 if value.is_floating_point() else value.dtype, copy=True)


def _rebound(function: FunctionType, copies: dict[int, Any]) -> FunctionType:
    """deepcopy shares functions, so a hook or a lambda would still close over the original model."""

    def copied(cell: CellType) -> CellType:
        with contextlib.suppress(ValueError, KeyError):  # the cell is empty, or holds nothing of the model
            return CellType(copies[id(cell.cell_contents)])
        return cell

    cells = tuple(map(copied, function.__closure__ or ()))
    new = FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__, cells
    )
    new.__kwdefaults__ = function.__kwdefaults__
    vars(new).update(vars(function))
    return new
