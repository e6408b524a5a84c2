"""A network from a file. It accepts what the model did, and runs the graphs that were saved."""

import math
from functools import partial
from typing import Any

import torch
from torch import nn

from fastseg import reference
from fastseg.backends import TorchBackend
from fastseg.cache import Cache
from fastseg.errors import InputError, UnsupportedError
from fastseg.ir import Graph, Shape
from fastseg.network import ModuleNetwork, Network, Static
from fastseg.plan import check_size
from fastseg.plan.planner import MAX_ELEMENTS
from fastseg.probe import Outcome, Probe, main_output
from fastseg.saved import checks, geometry
from fastseg.saved.contents import Form, Model, Path
from fastseg.saved.nests import filled, nest_of
from fastseg.signature import ONE_IMAGE, Signature, Slot, TensorRequest
from fastseg.target import Target
from fastseg.weights import Weights

MAX_GRAPHS = 8


class SavedProbe(Probe):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self._model = model
        self._weights = Weights()
        self._graphs: Cache[tuple[Path, tuple[Shape, ...]], Static] = Cache(MAX_GRAPHS)

    def run(self, *shapes: Shape, signature: Signature = ONE_IMAGE) -> Outcome:
        form = self._form(signature)
        channels = [[shape.c for shape in path.example] for path in form.paths]
        if [shape.c for shape in shapes] not in channels:
            return Outcome(f"the number of channels must be {' and '.join(map(str, channels[0]))}")
        if form.sizes and (cause := form.sizes.rejection(shapes[0].hw)):
            return Outcome(cause)
        if not (path := _path(form, shapes)):
            return Outcome(None if form.sizes else f"its sizes must fit as they do in {_examples(form)}")
        try:
            static = self._static(path, shapes)
        except ValueError as error:
            return Outcome(str(error))
        main = main_output(static.nest(list(static.outputs)))
        return (
            Outcome(None, main.shape, path.ending) if main in static.outputs and not main.dtype else Outcome()
        )

    def check(self, request: TensorRequest) -> None:
        super().check(request)
        self.graph(request)

    def graph(self, request: TensorRequest) -> Static:
        """For a call that the model accepts."""
        form = self._form(request.signature)
        if not (path := _path(form, request.shapes)):
            raise InputError(
                f"the saved model has no graph for {request}, only for sizes like {_examples(form)}; "
                "if the model itself takes this size, call it so before saving it"
            )
        static = self._static(path, request.shapes)
        for node in static.graph.nodes:  # before a pass computes anything from constants
            # A region may hold a whole image along one side. The planner checks the sides that kernels see.
            for shape in (node.shape, geometry.workspace(node)):
                if math.prod(shape) > MAX_ELEMENTS:
                    check_size(node.name, shape)
        return static

    def _static(self, path: Path, shapes: tuple[Shape, ...]) -> Static:
        return self._graphs.get(
            (path, shapes), lambda key: Static(*checks.static(*key), partial(_nest, path), self._weights)
        )

    def _form(self, signature: Signature) -> Form:
        try:
            wanted = nest_of(*signature)
        except UnsupportedError:
            wanted = None
        if filled(wanted, lambda leaf: leaf) == ((), {self._model.keyword: Slot(4)}):
            wanted = nest_of(*ONE_IMAGE)
        if form := next((form for form in self._model.forms if form.arguments == wanted), None):
            return form
        known = " or ".join(map(_arguments, self._model.forms))
        raise InputError(f"the saved model takes only the arguments that it was saved with: {known}")


class SavedNetwork(Network):
    probe: SavedProbe

    def __init__(self, model: Model, device: torch.device) -> None:
        super().__init__(device)
        self.model = model
        self.probe = SavedProbe(model)
        self.opening = model.opening
        self._on_device: Cache[TensorRequest, Graph] = Cache(MAX_GRAPHS)

    def traced(self, request: TensorRequest) -> Static:
        return self.probe.graph(request)

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The graph through the reference is all that is left of the model itself."""
        request, images = TensorRequest.of(args, kwargs)
        if request.problem:
            raise InputError(f"the saved model cannot take this call: {request.problem}")
        static = self.traced(request)
        backend = TorchBackend(Target(self._device), torch.float32, static.weights)
        graph = self._on_device.get(request, lambda _: static.graph.map(backend.moved))
        outputs = zip(reference.run(graph, *images), static.outputs, strict=True)
        return static.nest([y.reshape(form.shape).to(form.dtype or y.dtype) for y, form in outputs])


def network_of(model: nn.Module | Model, device: torch.device) -> Network:
    return SavedNetwork(model, device) if isinstance(model, Model) else ModuleNetwork(model, device)


def _path(form: Form, shapes: tuple[Shape, ...]) -> Path | None:
    return next((path for path in form.paths if checks.covers(path, shapes)), None)


def _nest(path: Path, outputs: list[Any]) -> Any:
    rest = iter(outputs)
    return filled(path.results, lambda _: next(rest))


def _examples(form: Form) -> str:
    return " or ".join(str(TensorRequest(path.example)) for path in form.paths)


def _arguments(form: Form) -> str:
    args, kwargs = filled(form.arguments, lambda x: f"<{x.rank}D tensor>" if isinstance(x, Slot) else x.value)
    return f"({', '.join([*map(str, args), *(f'{name}={value}' for name, value in kwargs.items())])})"
