"""The peers that read ONNX: ONNX Runtime and TensorRT."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastseg.bench.graphs import graphed
from fastseg.building import quietly
from fastseg.errors import UnsupportedError

OPSET = 18  # the oldest that torch writes itself; ONNX Runtime's CUDA kernels lag behind newer ones


@contextlib.contextmanager
def onnx_file(module: nn.Module, x: Tensor) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "model.onnx"))
        _export(module, x, path)
        export_nothing()  # the exporter keeps its last graph, whose weights would count as the peer's memory
        yield path


def export_nothing() -> None:
    _export(nn.ReLU(), torch.zeros(1), None)


def onnx_runtime_on_cpu(module: nn.Module, x: Tensor) -> Callable[[], Tensor]:
    session, feed = _session(module, x, "CPUExecutionProvider", {}), {"x": x.numpy()}
    return lambda: torch.from_numpy(session.run(None, feed)[0])


def onnx_runtime_on_gpu(module: nn.Module, x: Tensor, nhwc: bool, graph: bool) -> Callable[[], Tensor]:
    settings = {
        "device_id": x.device.index,
        "enable_cuda_graph": int(graph),
        "prefer_nhwc": int(nhwc),
        "use_tf32": 0,
        "cudnn_conv_algo_search": "EXHAUSTIVE",
        "arena_extend_strategy": "kSameAsRequested",
    }
    session, y = _session(module, x, "CUDAExecutionProvider", settings), _output(module, x)
    binding = session.io_binding()
    for bind, name, tensor in [(binding.bind_input, "x", x), (binding.bind_output, "y", y)]:
        element = torch.empty(0, dtype=tensor.dtype).numpy().dtype.type
        bind(name, x.device.type, x.device.index or 0, element, tuple(tensor.shape), tensor.data_ptr())
    torch.cuda.synchronize()  # the session has a stream of its own, for which each run waits

    def run() -> Tensor:
        session.run_with_iobinding(binding)
        return y

    return run


def tensorrt(module: nn.Module, x: Tensor) -> Callable[[], Tensor]:
    import tensorrt as trt

    runtime, plan = trt.Runtime(_logger(trt)), tensorrt_plan(trt, module, x)
    engine = _must(runtime.deserialize_cuda_engine(plan), "load its engine")
    context, y = _must(engine.create_execution_context(), "make a context"), _output(module, x)
    for name, tensor in [("x", x), ("y", y)]:
        _must(context.set_tensor_address(name, tensor.data_ptr()), "take a buffer")

    def run(owners: object = (x, engine, runtime)) -> Tensor:
        _must(context.execute_async_v3(torch.cuda.current_stream().cuda_stream), "run")
        return y

    return graphed(run)


def tensorrt_plan(trt: Any, module: nn.Module, x: Tensor) -> Any:
    """Strongly typed, so the precision is the module's."""
    builder = trt.Builder(_logger(trt))
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser, config = trt.OnnxParser(network, _logger(trt)), builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)
    with onnx_file(module, x) as path:
        if not parser.parse_from_file(path):
            raise UnsupportedError(f"TensorRT cannot parse the model: {parser.get_error(0).desc()}")
        return _must(builder.build_serialized_network(network, config), "build the model")


@functools.cache
def _logger(trt: Any) -> Any:
    """TensorRT keeps the first one for the whole process."""
    return trt.Logger(trt.Logger.ERROR)


def _export(module: nn.Module, x: Tensor, path: str | None) -> None:
    with quietly():
        torch.onnx.export(
            module, (x,), path, input_names=["x"], output_names=["y"], opset_version=OPSET, verbose=False
        )


def _session(module: nn.Module, x: Tensor, provider: str, settings: dict[str, Any]) -> Any:
    import onnxruntime

    if provider not in onnxruntime.get_available_providers():
        raise UnsupportedError("this build has no CUDA provider (pip install onnxruntime-gpu)")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    # Its threads would otherwise spin into the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with onnx_file(module, x) as path:
        session = onnxruntime.InferenceSession(path, options, [(provider, settings)], enable_fallback=0)
    if provider not in session.get_providers():  # it takes the CPU if CUDA's libraries do not load
        raise UnsupportedError(f"its {provider} did not start")
    return session


def _output(module: nn.Module, x: Tensor) -> Tensor:
    return torch.zeros_like(module(x), memory_format=torch.contiguous_format)


def _must(result: Any, action: str) -> Any:
    """TensorRT logs its errors, and returns None or False."""
    if result is None or result is False:
        raise UnsupportedError(f"TensorRT could not {action}; its log above says why")
    return result
