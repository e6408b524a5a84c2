"""Each contender as a function from a uint8 frame to a uint8 mask, both on the device that computes."""

import copy
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

import fastseg

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
Contender = Callable[[], Tensor]


def normalise(frames: Tensor, gain: Tensor, offset: Tensor) -> Tensor:
    """N x H x W x 3 to a channels-last N x 3 x H x W."""
    return (frames * gain + offset).permute(0, 3, 1, 2)


def to_mask(scores: Tensor) -> Tensor:
    return (scores.argmax(1) if scores.ndim == 4 else scores > 0.5).to(torch.uint8)


class MainOutput(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = copy.deepcopy(model)

    def forward(self, x: Tensor) -> Tensor:
        y = self.model(x)
        return y["out"] if isinstance(y, dict) else y


class FrameToMask(nn.Module):
    """Channels-last, and in FP16 on a GPU."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.dtype = torch.float16 if DEVICE.type == "cuda" else torch.float32
        self.network = MainOutput(model).to(DEVICE, self.dtype, memory_format=torch.channels_last)
        mean, std = (
            torch.tensor(v, device=DEVICE) for v in (fastseg.Preprocess.mean, fastseg.Preprocess.std)
        )
        self.gain, self.offset = nn.Buffer(1 / (255 * std)), nn.Buffer(-mean / std)

    def forward(self, frames: Tensor) -> Tensor:
        return to_mask(self.network(normalise(frames, self.gain, self.offset).to(self.dtype)))


def own(model: nn.Module, frames: Tensor) -> Contender:
    fast = fastseg.compile(model, frames, device=DEVICE, strict=True)
    return lambda: fast.segment(frames)


def eager(model: nn.Module, frames: Tensor) -> Contender:
    whole = FrameToMask(model)
    return lambda: whole(frames)


def torch_compile(model: nn.Module, frames: Tensor) -> Contender:
    """Frozen weights, with pre- and post-processing inside. On a GPU, the bare replay of one CUDA graph."""
    torch.compiler.reset()
    compiled = torch.compile(FrameToMask(model), options={"freezing": True})
    for _ in range(3):
        compiled(frames)
    if DEVICE.type == "cpu":
        return lambda: compiled(frames)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        mask = compiled(frames)

    def replay(keep_alive: object = compiled) -> Tensor:
        graph.replay()
        return mask

    return replay


def onnx_runtime(model: nn.Module, frames: Tensor) -> Contender:
    """With pre- and post-processing in its graph."""
    import onnxruntime

    whole = FrameToMask(model).to(memory_format=torch.contiguous_format).eval()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        torch.onnx.export(whole, (frames,), path, input_names=["frames"], verbose=False)
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda: torch.from_numpy(session.run(None, {"frames": frames.numpy()})[0])


CONTENDERS = {"fastseg": own, "eager": eager, "torch.compile": torch_compile}
if DEVICE.type == "cpu":
    CONTENDERS["onnxruntime"] = onnx_runtime
