"""The calls into TensorRT, all of which are the same in versions 10 and 11.

It logs its errors and returns None or False, so each result is checked here.
"""

import functools
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fastseg.backends.tensorrt.export import Part
from fastseg.errors import root_cause

VERSIONS = (10, 3), (12, 0)  # the first that works, and the first that may not


class Failure(Exception):
    """Its text follows the word "TensorRT"."""


class Unreadable(Failure):
    """The export or the parser failed, which one layer is usually to blame for."""


def version() -> str:
    return _library().trt.__version__


def parse(part: Part) -> tuple[Any, Any, Any]:
    """A builder, its network, and the parser, which owns the weights."""
    library = _library()
    try:
        builder = library.trt.Builder(library.logger)
    except TypeError as error:  # the constructor's null pointer
        raise Failure(f"could not start CUDA{_logged()}") from error
    flags = 1 << int(library.trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    network = _must(builder.create_network(flags), "make a network")
    parser = library.trt.OnnxParser(network, library.logger)
    try:
        with part.onnx() as path:
            parsed = parser.parse_from_file(path)
    except torch.onnx.OnnxExporterError as error:
        raise Unreadable(f"cannot get it as ONNX ({root_cause(error)})") from error
    if not parsed:
        logged = _logged()
        cause = f" ({_short(parser.get_error(0).desc())})" if parser.num_errors else logged
        raise Unreadable(f"cannot parse it{cause}")
    return builder, network, parser


def build(part: Part) -> bytes:
    builder, network, _parser = parse(part)
    config = builder.create_builder_config()
    config.clear_flag(_library().trt.BuilderFlag.TF32)
    return bytes(_must(builder.build_serialized_network(network, config), "build it"))


class Context:
    """A loaded engine, bound to its buffers. Its caller gives it a workspace, and lets one thread run it."""

    def __init__(self, serialised: bytes, buffers: Mapping[str, Tensor]) -> None:
        library = _library()
        self._runtime = library.trt.Runtime(library.logger)
        self._engine = _must(self._runtime.deserialize_cuda_engine(serialised), "load its engine")
        strategy = library.trt.ExecutionContextAllocationStrategy.USER_MANAGED
        self._context = _must(self._engine.create_execution_context(strategy), "make a context")
        self.workspace_bytes: int = self._engine.device_memory_size_v2
        # An input that no output depends on is not in the engine.
        for name in map(self._engine.get_tensor_name, range(self._engine.num_io_tensors)):
            _must(self._context.set_tensor_address(name, buffers[name].data_ptr()), "take a buffer")

    def use(self, workspace: Tensor) -> None:
        self._context.set_device_memory(workspace.data_ptr(), workspace.numel())

    def enqueue(self, stream: torch.cuda.Stream) -> None:
        _must(self._context.execute_async_v3(stream.cuda_stream), "run it")


@functools.cache
def _library() -> Any:
    """TensorRT keeps its first logger for the whole process."""
    try:
        import tensorrt as trt
    except (ImportError, OSError) as error:
        raise Failure(f"could not be imported ({root_cause(error)})") from error
    if not VERSIONS[0] <= tuple(map(int, trt.__version__.split(".")[:2])) < VERSIONS[1]:
        raise Failure(f"{trt.__version__} is not supported; install 10.3 or later, or 11")
    errors: list[str] = []

    class Logger(trt.ILogger):
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                errors.append(message)

    return SimpleNamespace(trt=trt, logger=Logger(), errors=errors)


def _logged() -> str:
    """The first error since the last look."""
    errors = _library().errors
    first = f" ({_short(errors[0])})" if errors else ""
    errors.clear()
    return first


def _short(message: str) -> str:
    return " ".join(message.split())[:200]


def _must(result: Any, action: str) -> Any:
    if result is None or result is False:
        raise Failure(f"could not {action}{_logged()}")
    return result
