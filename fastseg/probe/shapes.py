"""Which input shapes a model accepts, and the nearest one to a shape that it rejects."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from fastseg.cache import Cache
from fastseg.errors import InputError
from fastseg.ir import Pair, Shape
from fastseg.signature import ONE_IMAGE, Signature, TensorRequest

# (multiple, least side) of the sizes that are tried for one that a model accepts.
SIZE_RULES = [(1, 1), (8, 1), (16, 1), (32, 1), (64, 1), (64, 128), (128, 256), (256, 512)]


@dataclass(frozen=True)
class Outcome:
    """The model's main output for one input shape, or why there is none."""

    rejection: str | None = None
    shape: tuple[int, ...] = ()  # empty if it is not a tensor of scores
    ending: str | None = None  # the sigmoid or softmax that it comes from, if any


class Probe(ABC):
    def __init__(self) -> None:
        self._outcomes: Cache[Shape, Outcome] = Cache(256)
        self._fixed: bool | None = None
        self.first_calls: dict[Signature, TensorRequest] = {}  # that passed `check`

    @property
    def first_size(self) -> Pair | None:
        """A dense layer fixes only the product of the sides, so a fixed-size model keeps its first size."""
        return next((call.shapes[0].hw for call in self.first_calls.values()), None)

    @abstractmethod
    def run(self, *shapes: Shape, signature: Signature = ONE_IMAGE) -> Outcome: ...

    def outcome(self, shape: Shape) -> Outcome:
        """Raises InputError if the model rejects the shape."""
        if cause := self.rejection(shape):
            padded = self.padded(shape)
            hint = f"; the next size that it accepts is {padded.h} x {padded.w}" if padded else ""
            raise InputError(f"the model does not accept an input of {shape} ({cause}){hint}")
        return self._outcomes.get(shape, self.run)

    def check(self, request: TensorRequest) -> None:
        """Raises InputError if the model rejects these arguments."""
        if request.signature == ONE_IMAGE:
            self.outcome(*request.shapes)
        elif cause := self.run(*request.shapes, signature=request.signature).rejection:
            raise InputError(
                f"the model does not accept these arguments, with tensors of {request} ({cause})"
            )
        self.first_calls.setdefault(request.signature, request)

    def rejection(self, shape: Shape) -> str | None:
        return self._outcomes.get(shape, self.run).rejection

    def accepts(self, shape: Shape) -> bool:
        return not self.rejection(shape)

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


def _roomier(shape: Shape) -> Iterator[Shape]:
    def sides(multiple: int, least: int, odd: int) -> Pair:
        h, w = (max(side - odd, least) for side in shape.hw)
        return h + -h % multiple + odd, w + -w % multiple + odd

    # Some models, such as the published PSPNet, want one pixel more than a multiple.
    return (shape.at(sides(multiple, least, odd)) for odd in (0, 1) for multiple, least in SIZE_RULES)
