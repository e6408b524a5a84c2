"""The peers that read ONNX: ONNX Runtime and OpenVINO."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fastseg.errors import UnsupportedError
from fastseg.onnx_export import export_nothing, onnx_file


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


def openvino_on_cpu(module: nn.Module, x: Tensor) -> Callable[[], Tensor]:
    import openvino

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",  # it would take BF16 where the processor has that
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_CPU_PINNING": False,  # or it would pin the thread that the other contenders share
    }
    with onnx_file(module, {"x": x}, ["y"]) as path:
        export_nothing()
        request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda: torch.from_numpy(request.infer([x.numpy()], share_inputs=True)[0])


def _session(module: nn.Module, x: Tensor, provider: str, settings: dict[str, Any]) -> Any:
    import onnxruntime

    if provider not in onnxruntime.get_available_providers():
        raise UnsupportedError("this build has no CUDA provider (pip install onnxruntime-gpu)")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    # Its threads would otherwise spin into the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with onnx_file(module, {"x": x}, ["y"]) as path:
        export_nothing()  # or the weights would count as the peer's memory
        session = onnxruntime.InferenceSession(path, options, [(provider, settings)], enable_fallback=0)
    if provider not in session.get_providers():  # it takes the CPU if CUDA's libraries do not load
        raise UnsupportedError(f"its {provider} did not start")
    return session


def _output(module: nn.Module, x: Tensor) -> Tensor:
    return torch.zeros_like(module(x), memory_format=torch.contiguous_format)
