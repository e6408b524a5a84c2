"""Which input shapes a PyTorch module accepts, found by running it without data."""

import contextlib
import warnings
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from fastseg.errors import one_line
from fastseg.ir import Shape
from fastseg.probe.ending import Endings, main_output
from fastseg.probe.shapes import Outcome, Probe
from fastseg.probe.snapshot import snapshot
from fastseg.signature import ONE_IMAGE, Signature, TensorRequest


class ModuleProbe(Probe):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._model = model
        self._needs_values = any(isinstance(module, torch.jit.ScriptModule) for module in model.modules())
        self._takes_empty_batch: bool | None = None

    def accepts(self, shape: Shape) -> bool:
        # An empty batch goes through torch's C++ shape checks in a thirtieth of the time of a meta tensor.
        if self._takes_empty_batch and not self._runs_empty(shape):
            return False
        accepted = not self.rejection(shape)
        if accepted and self._takes_empty_batch is None:
            self._takes_empty_batch = self._runs_empty(shape)
        return accepted

    def takes(self, request: TensorRequest, traced: bool = False) -> bool:
        """If a trace covers the call, its ops have passed the checks that only a meta tensor makes."""
        if request.signature != ONE_IMAGE:
            return not self.run(*request.shapes, signature=request.signature).rejection
        return (self._runs_empty if traced and self._takes_empty_batch else self.accepts)(*request.shapes)

    def run(self, *shapes: Shape, signature: Signature = ONE_IMAGE) -> Outcome:
        model, device = (self._model, "cpu") if self._needs_values else (self._hollow_model, "meta")
        try:
            with _silently(), torch.device(device), _Checked() as endings:
                main = main_output(signature.call(model, [torch.zeros(shape) for shape in shapes]))
        except Exception as error:
            if not self._needs_values and (
                isinstance(error, NotImplementedError) or "meta" in str(error).lower()
            ):
                self._needs_values = True
                return self.run(*shapes, signature=signature)
            return Outcome(one_line(error))
        if not isinstance(main, Tensor) or not main.is_floating_point():
            return Outcome()
        return Outcome(None, tuple(main.shape), endings.of(main))

    @cached_property
    def _hollow_model(self) -> nn.Module:
        return snapshot(self._model, "meta")

    def _runs_empty(self, shape: Shape) -> bool:
        with contextlib.suppress(Exception), _silently():
            self._model(torch.empty(shape._replace(n=0)))
            return True
        return False


class _Checked(Endings):
    """On meta tensors, torch 2.11 lets a convolution give no pixels. With data it refuses to."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if func is torch.ops.aten.convolution.default and 0 in result.shape[2:]:
            size = " x ".join(map(str, args[0].shape[2:]))
            raise RuntimeError(f"a map of {size} is too small for a convolution")
        return result


@contextlib.contextmanager
def _silently() -> Iterator[None]:
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        yield
