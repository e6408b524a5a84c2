"""Finds out, while the module is still there, all that a saved model will need to know of it."""

import contextlib
import inspect
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING

from fastseg.errors import UnsupportedError
from fastseg.ir import Pair, Shape
from fastseg.network import ModuleNetwork, Network
from fastseg.preprocess import Preprocess
from fastseg.probe import Opening, Sides, SizeRule, size_rule
from fastseg.saved.contents import Form, Model, Path
from fastseg.saved.nests import nest_of
from fastseg.saved.network import SavedNetwork
from fastseg.signature import ONE_IMAGE, TensorRequest

if TYPE_CHECKING:
    from fastseg.trace import Trace

USUAL_SIDES = (512, 224, 256, 384, 299, 227, 128, 96, 64, 32, 28)
SAMPLE_SIDES = (2048, 1024, 512, 256, 128, 64, 32, 16, 8)
SAMPLE_BATCHES = (1, 2, 3)
MAX_FURTHER_TRACES = 6


def portable(network: Network, preprocess: Preprocess) -> Model:
    """Raises UnsupportedError if the model cannot be traced. It changes nothing that a later call sees."""
    if isinstance(network, SavedNetwork):
        return replace(network.model, opening=opening_now(network))
    assert isinstance(network, ModuleNetwork)
    calls = dict(network.probe.first_calls)
    if ONE_IMAGE not in calls and (
        shape := next(filter(network.probe.accepts, _guesses(network, preprocess)), None)
    ):
        calls[ONE_IMAGE] = TensorRequest((shape,))
    forms, cause = (
        [],
        "it accepts none of the usual inputs; call it once first, or give Preprocess(size=...) or --size",
    )
    for call in calls.values():
        try:
            forms.append(_form(network, call))
        except UnsupportedError as error:
            cause = str(error)
    if not forms:
        raise UnsupportedError(f"the model cannot be saved: {cause}")
    return Model(tuple(forms), opening_now(network), _keyword(network))


def opening_now(network: Network) -> Opening:
    """A model of one size keeps the first that it was called with."""
    return replace(network.opening, size=network.opening.size or network.probe.first_size)


def _guesses(network: ModuleNetwork, preprocess: Preprocess) -> Iterator[Shape]:
    yield from (call.shapes[0] for call in network.probe.first_calls.values())
    opening = network.opening
    channels = preprocess.channels_for(opening)
    for size in filter(None, (preprocess.size, opening.size)):
        yield from filter(None, [network.probe.padded(Shape(1, channels, *size))])
    yield from (Shape(1, channels, side, side) for side in USUAL_SIDES)
    yield from filter(None, [network.probe.padded(Shape(1, channels, 224, 224))])


def _form(network: ModuleNetwork, first: TensorRequest) -> Form:
    traces = {found: call for found, call, _ in network.traces if call.signature == first.signature}
    traces = traces or {network.new_trace(first): first}
    n, _, h, w = first.shapes[0]

    def covered(call: TensorRequest) -> bool:
        with contextlib.suppress(ArithmeticError):  # a guard may divide by a side that has shrunk to 0
            return any(found.covers(call) for found in traces)
        return False

    def accepts(size: Pair) -> bool:
        call = _resized(first, n, size)
        return network.probe.takes(call, covered(call))

    def grows(*sizes: Pair) -> bool:
        return any(covered(_resized(first, n, size)) or accepts(size) for size in sizes)

    # In a model of one size, area or shape, the guards tell more than a rule for each side could.
    free = grows((h + 256, w), (2 * h, w)) and grows((h, w + 256), (h, 2 * w))
    rule = size_rule(accepts, (h, w)) if free else None
    # No trace can be made later, so the model's other branches are traced now.
    samples, wanted = _samples(network, first, rule), len(traces) + MAX_FURTHER_TRACES
    for call in samples:
        if len(traces) < wanted and not covered(call) and network.probe.takes(call):
            try:
                found = network.new_trace(call)
            except UnsupportedError:
                break
            covers = {sample.shapes[0].hw for sample in samples if found.covers(sample)}
            if rule and len(covers) < 2:  # each size would need a trace of its own
                break
            traces[found] = call
    return Form(nest_of(*first.signature), tuple(_path(network, *entry) for entry in traces.items()), rule)


def _samples(network: ModuleNetwork, first: TensorRequest, rule: SizeRule | None) -> list[TensorRequest]:
    """The roomiest come first, since their traces tend to cover the others."""

    def some(sides: Sides) -> list[int]:
        return sorted({side for least in SAMPLE_SIDES for side in sides.first(2, least)})

    known = first.shapes[0].hw
    batches = [n for n in SAMPLE_BATCHES if network.probe.takes(_resized(first, n, known))]
    sizes = product(some(rule.heights), some(rule.widths)) if rule else [known]
    return [_resized(first, n, size) for size in sorted(sizes, key=min, reverse=True) for n in batches]


def _resized(call: TensorRequest, n: int, size: Pair) -> TensorRequest:
    """Each side that is as long as the first tensor's changes with it."""
    old, new = call.shapes[0], Shape(n, call.shapes[0].c, *size)
    shapes = (Shape(*(new[i] if side == old[i] else side for i, side in enumerate(x))) for x in call.shapes)
    return call._replace(shapes=tuple(shapes))


def _path(network: ModuleNetwork, found: "Trace", call: TensorRequest) -> Path:
    ending = network.probe.run(*call.shapes, signature=call.signature).ending
    return Path(found.graph, found.guards, nest_of(found.structure, found.leaves), call.shapes, ending)


def _keyword(network: ModuleNetwork) -> str | None:
    with contextlib.suppress(ValueError, StopIteration):
        first = next(iter(inspect.signature(network.model.forward).parameters.values()))
        return first.name if first.kind is first.POSITIONAL_OR_KEYWORD else None
    return None
