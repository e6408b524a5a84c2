"""One region's engine as a launch."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fastseg.backends.base import Buffer
from fastseg.backends.pytorch import flag_overflow
from fastseg.backends.tensorrt import library, store
from fastseg.backends.tensorrt.export import Part
from fastseg.target import Card

ALIGNMENT = 256


class Execution:
    def __init__(
        self,
        part: Part,
        card: Card | None,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        overflow: Tensor | None,
    ) -> None:
        self._part, self._results, self._overflow = part, outputs, overflow
        self._inputs, self._outputs = (
            [(x.data, _bindable(x.data)) for x in side] for side in (inputs, outputs)
        )
        names = (name for side in part.names for name in side)
        self._bound = {
            name: bound for name, (_, bound) in zip(names, self._inputs + self._outputs, strict=True)
        }
        self._device = outputs[0].data.device
        self.path = store.path_of(part, card)
        loaded = self._loaded()
        self.from_disk = loaded is not None
        self.context = loaded or self._built()

    def __call__(self) -> None:
        for data, bound in self._inputs:
            if bound is not data:
                bound.copy_(data)
        stream = torch.cuda.current_stream(self._device)
        if stream.cuda_stream:
            self.context.enqueue(stream)
        else:  # on the default stream, TensorRT would wait for the whole device
            self._side.wait_stream(stream)
            self.context.enqueue(self._side)
            stream.wait_stream(self._side)
        for data, bound in self._outputs:
            if bound is not data:
                data.copy_(bound)
        flag_overflow(self._results, self._overflow)

    def use(self, workspace: Tensor) -> None:
        self._workspace = workspace  # TensorRT holds only its address
        self.context.use(workspace)

    def rebuild(self) -> None:
        self.from_disk, self.context = False, self._built()
        if self.context.workspace_bytes > len(self._workspace):
            self._workspace = self._workspace.new_empty(self.context.workspace_bytes)
        self.context.use(self._workspace)

    @functools.cached_property
    def _side(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()

    def _loaded(self) -> library.Context | None:
        try:
            return library.Context(engine, self._bound) if (engine := store.load(self.path)) else None
        except library.Failure:
            return None

    def _built(self) -> library.Context:
        engine = library.build(self._part)
        context = library.Context(engine, self._bound)
        store.save(self.path, engine)
        return context


def _bindable(data: Tensor) -> Tensor:
    """A slice of a concatenation goes through a buffer of its own."""
    if data.is_contiguous() and data.storage_offset() * data.itemsize % ALIGNMENT == 0:
        return data
    return torch.empty_like(data, memory_format=torch.contiguous_format)
