"""Which input shapes a model accepts, found by running it without data."""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from fastseg.cache import Cache
from fastseg.errors import InputError, one_line
from fastseg.ir import Pair, Shape
from fastseg.probe.ending import Endings, main_output
from fastseg.probe.snapshot import snapshot
from fastseg.signature import ONE_IMAGE, Signature, TensorRequest

# (multiple, least side) of the sizes that are tried for one that a model accepts.
SIZE_RULES = [(1, 1), (8, 1), (16, 1), (32, 1), (64, 1), (64, 128), (128, 256), (256, 512)]


@dataclass(frozen=True)
class Outcome:
    """The model's main output for one input shape, or why there is none."""

    rejection: str | None = None
    shape: tuple[int, ...] = ()  # empty if it is not a tensor of scores
    ending: str | None = None  # the sigmoid or softmax that it comes from, if any


class Probe:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._outcomes: Cache[Shape, Outcome] = Cache(256)
        self._needs_values = any(isinstance(module, torch.jit.ScriptModule) for module in model.modules())
        self._takes_empty_batch: bool | None = None
        self._fixed: bool | None = None

    def outcome(self, shape: Shape) -> Outcome:
        """Raises InputError if the model rejects the shape."""
        if cause := self.rejection(shape):
            padded = self.padded(shape)
            hint = f"; the next size that it accepts is {padded.h} x {padded.w}" if padded else ""
            raise InputError(f"the model does not accept an input of {shape} ({cause}){hint}")
        return self._outcomes.get(shape, self._run)

    def check(self, request: TensorRequest) -> None:
        """Raises InputError if the model rejects these arguments."""
        if request.signature == ONE_IMAGE:
            self.outcome(*request.shapes)
        elif cause := self._run(*request.shapes, signature=request.signature).rejection:
            raise InputError(
                f"the model does not accept these arguments, with tensors of {request} ({cause})"
            )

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
        if self._fixed is None:
            larger = [(accepted.h + 256, accepted.w + 256), (2 * accepted.h, 2 * accepted.w)]
            self._fixed = not any(self.accepts(accepted.at(size)) for size in larger)
        return self._fixed

    @cached_property
    def _hollow_model(self) -> nn.Module:
        return snapshot(self._model, "meta")

    def _runs_empty(self, shape: Shape) -> bool:
        with contextlib.suppress(Exception), _silently():
            self._model(torch.empty(shape._replace(n=0)))
            return True
        return False

    def _run(self, *shapes: Shape, signature: Signature = ONE_IMAGE) -> Outcome:
        model, device = (self._model, "cpu") if self._needs_values else (self._hollow_model, "meta")
        try:
            with _silently(), torch.device(device), Endings() as endings:
                main = main_output(signature.call(model, [torch.zeros(shape) for shape in shapes]))
        except Exception as error:
            if not self._needs_values and (
                isinstance(error, NotImplementedError) or "meta" in str(error).lower()
            ):
                self._needs_values = True
                return self._run(*shapes, signature=signature)
            return Outcome(one_line(error))
        if not isinstance(main, Tensor) or not main.is_floating_point():
            return Outcome()
        return Outcome(None, tuple(main.shape), endings.of(main))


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
