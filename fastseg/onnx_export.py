"""A module as an ONNX file, for TensorRT and ONNX Runtime."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from fastseg.building import quietly

OPSET = 18  # the oldest that torch writes itself; ONNX Runtime's CUDA kernels lag behind newer ones


@contextlib.contextmanager
def onnx_file(module: nn.Module, inputs: Mapping[str, Tensor], outputs: Sequence[str]) -> Iterator[str]:
    """A file, because weights past 2 GiB must lie beside the graph."""
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "model.onnx"))
        _export(module, inputs, outputs, path)
        yield path


def export_nothing() -> None:
    """The exporter keeps its last graph, with the weights, until this replaces it."""
    _export(nn.ReLU(), {"x": torch.zeros(1)}, ["y"], None)


def _export(
    module: nn.Module, inputs: Mapping[str, Tensor], outputs: Sequence[str], path: str | None
) -> None:
    with quietly():
        torch.onnx.export(
            module,
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            output_names=outputs,
            opset_version=OPSET,
            verbose=False,
        )
