"""What running a model without data shows: the sizes that it takes, and how it starts and ends."""

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from fastseg.cache import Cache
from fastseg.errors import InputError, one_line
from fastseg.ir import Pair, Shape

# (multiple, least side) of the sizes that are tried for one that a model accepts.
SIZE_RULES = [(1, 1), (8, 1), (16, 1), (32, 1), (64, 1), (64, 128), (128, 256), (256, 512)]


def snapshot(model: nn.Module, device: torch.device | str) -> nn.Module:
    """An FP32 copy of the model, in evaluation mode."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        for value in chain(module.parameters(False), module.buffers(False), vars(module).values()):
            if isinstance(value, Tensor) and id(value) not in copies:
                dtype = torch.float32 if value.is_floating_point() else value.dtype
                moved = value.detach().to(device, dtype, copy=True)
                copies[id(value)] = nn.Parameter(moved, False) if isinstance(value, nn.Parameter) else moved
    clone = copy.deepcopy(model, copies)
    with contextlib.suppress(NotImplementedError):  # an exported module's mode is fixed
        clone.eval()
    return clone


def main_output(outputs: Any) -> Any:
    if isinstance(outputs, Mapping) and (key := next((k for k in ("out", "logits") if k in outputs), None)):
        return outputs[key]
    if hasattr(outputs, "logits"):
        return outputs.logits
    return next((leaf for leaf in tree_leaves(outputs) if leaf is not None), None)


@dataclass(frozen=True)
class Outcome:
    """The model's main output for one input shape, or why there is none."""

    rejection: str | None = None
    shape: tuple[int, ...] = ()
    ending: str | None = None  # "sigmoid" or "softmax", if the output is probabilities


class Probe:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._outcomes: Cache[Shape, Outcome] = Cache(256)
        self._needs_values = False
        self._takes_empty_batch: bool | None = None

    def outcome(self, shape: Shape) -> Outcome:
        """Raises InputError if the model rejects the shape."""
        if cause := self.rejection(shape):
            padded = self.padded(shape)
            hint = f"; the next size that it accepts is {padded.h} x {padded.w}" if padded else ""
            raise InputError(f"the model does not accept an input of {shape} ({cause}){hint}")
        return self._outcomes.get(shape, self._run)

    def rejection(self, shape: Shape) -> str | None:
        return self._outcomes.get(shape, self._run).rejection

    def accepts(self, shape: Shape) -> bool:
        # An empty batch goes through torch's C++ shape checks in a thirtieth of the time of a meta tensor.
        if self._takes_empty_batch and not self._runs_empty(shape):
            return False
        accepted = not self.rejection(shape)
        if accepted and self._takes_empty_batch is None:
            self._takes_empty_batch = self._runs_empty(shape)
        return accepted

    def padded(self, shape: Shape) -> Shape | None:
        """The smallest shape that holds `shape` and that the model accepts."""
        found = next(filter(self.accepts, _roomier(shape)), None)
        if found is None:
            return None
        found = next(filter(self.accepts, (found._replace(h=h) for h in range(shape.h, found.h + 1))))
        return next(filter(self.accepts, (found._replace(w=w) for w in range(shape.w, found.w + 1))))

    def is_fixed(self, accepted: Shape) -> bool:
        """Whether the model takes only about this size, as one with a dense layer on its pixels does."""
        return not any(
            self.accepts(accepted.at((2 * accepted.h - odd, 2 * accepted.w - odd))) for odd in (0, 1)
        )

    @cached_property
    def channels(self) -> int | None:
        """What the first convolution takes, which is nearly always what the model takes."""
        return next((m.in_channels for m in self._model.modules() if isinstance(m, nn.Conv2d)), None)

    def own_normalisation(self) -> float | None:
        """The pixel range, 1 or 255, that the model normalises before its first convolution, if it does."""
        levels = torch.arange(3.0).view(3, 1, 1, 1)
        spy = _FirstConvolution()
        with contextlib.suppress(Exception), _silently(), spy:
            self._model(levels.repeat(1, 3, 256, 256))
        if spy.input is None or spy.input.shape[:2] != (3, 3):
            return None
        at_0, at_1, at_2 = spy.input[:, :, spy.input.shape[2] // 2, spy.input.shape[3] // 2]
        if not torch.allclose(at_2 - at_1, at_1 - at_0, rtol=1e-2):
            return None
        grey = -at_0 / (at_1 - at_0)  # the level that it takes for the mean
        if torch.allclose(at_1, torch.tensor(1 / 255)):
            return 255
        return next((full for full in (1, 255) if ((grey > full / 8) & (grey < full)).all()), None)

    @cached_property
    def _hollow_model(self) -> nn.Module:
        return snapshot(self._model, "meta")

    def _runs_empty(self, shape: Shape) -> bool:
        with contextlib.suppress(Exception), _silently():
            self._model(torch.empty(shape._replace(n=0)))
            return True
        return False

    def _run(self, shape: Shape) -> Outcome:
        model, device = (self._model, "cpu") if self._needs_values else (self._hollow_model, "meta")
        try:
            with _silently(), torch.device(device), _Probabilities() as spy:
                main = main_output(model(torch.zeros(shape)))
        except Exception as error:
            if not self._needs_values and (
                isinstance(error, NotImplementedError) or "meta" in str(error).lower()
            ):
                self._needs_values = True
                return self._run(shape)
            return Outcome(one_line(error))
        return Outcome(None, tuple(getattr(main, "shape", ())), spy.ending(main))


def _roomier(shape: Shape) -> Iterator[Shape]:
    def sides(multiple: int, least: int, odd: int) -> Pair:
        h, w = (max(side - odd, least) for side in shape.hw)
        return h + -h % multiple + odd, w + -w % multiple + odd

    # Some models, such as the published PSPNet, want one pixel more than a multiple.
    return (shape.at(sides(multiple, least, odd)) for odd in (0, 1) for multiple, least in SIZE_RULES)


@contextlib.contextmanager
def _silently() -> Iterator[None]:
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        yield


class _FirstConvolution(TorchFunctionMode):
    """Keeps what reaches the first convolution, and stops the model there."""

    input: Tensor | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if _name(func) == "conv2d":
            self.input = args[0]
            raise InterruptedError
        return func(*args, **kwargs or {})


class _Probabilities(TorchFunctionMode):
    """Follows the results of sigmoids and softmaxes through the calls that only move values about."""

    KEEPING = frozenset(
        [
            "interpolate",
            "upsample_bilinear2d",
            "upsample_nearest2d",
            "getitem",
            "slice",
            "narrow",
            "view",
            "reshape",
            "flatten",
            "squeeze",
            "unsqueeze",
            "contiguous",
            "clone",
            "detach",
            "to",
            "float",
            "type_as",
            "dropout",
        ]
    )

    def __init__(self) -> None:
        super().__init__()
        self._found: dict[int, tuple[Any, str]] = {}  # holds the tensor too, so that its id stays its own

    def ending(self, tensor: Any) -> str | None:
        return self._found.get(id(tensor), (None, None))[1]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, name = func(*args, **kwargs or {}), _name(func)
        ending = (
            name
            if name in ("sigmoid", "softmax")
            else self.ending(args[0])
            if name in self.KEEPING and args
            else None
        )
        if ending:
            self._found[id(result)] = (result, ending)
        else:
            self._found.pop(id(result), None)
        return result


def _name(func: Callable[..., Any]) -> str:
    return getattr(func, "__name__", "").partition(".")[0].strip("_")
