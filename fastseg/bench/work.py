"""The work of `segment` as one PyTorch module, for the peers, and the mask that everyone must give."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastseg.framing import FrameRequest, Framing
from fastseg.ir import Node, ops
from fastseg.network import ModuleNetwork
from fastseg.preprocess import Preprocess
from fastseg.probe import main_output, snapshot

# Scores closer than this share of the largest one are a tie, which rounding may break either way.
TIE = {torch.float32: 1e-4, torch.float16: 5e-3}
# The share of a mask that may differ apart from ties.
STRAYS = {torch.float32: 1e-3, torch.float16: 1e-2}


class ToInput(nn.Module):
    """N x H x W x C pixels to the network's input, in channels-last FP32."""

    def __init__(self, node: Node) -> None:
        super().__init__()
        assert isinstance(node.op, ops.Normalise)
        self.size, self.swap, self.antialias = node.op.size, node.op.swap_red_and_blue, node.op.antialias
        self.margins = (0, node.shape.w - self.size[1], 0, node.shape.h - self.size[0])
        self.gain, self.offset = (nn.Buffer(torch.tensor(v)) for v in (node.op.gain, node.op.offset))

    def forward(self, frames: Tensor) -> Tensor:
        if self.swap:
            frames = torch.cat([frames[..., 2:3], frames[..., 1:2], frames[..., :1], frames[..., 3:]], 3)
        x = (frames * self.gain + self.offset).permute(0, 3, 1, 2)
        if x.shape[2:] != self.size:
            x = F.interpolate(x, self.size, mode="bilinear", antialias=self.antialias)
        return F.pad(x, self.margins) if any(self.margins) else x


class ToMask(nn.Module):
    """The model's outputs to an N x 1 x H x W mask, or to one for each class."""

    def __init__(self, node: Node) -> None:
        super().__init__()
        assert isinstance(node.op, ops.Mask)
        self.unpadded, self.threshold, self.dtype = node.op.size, node.op.threshold, node.op.dtype
        self.source, self.size = tuple(node.inputs[0].shape), node.shape.hw

    def scores(self, outputs: object) -> Tensor:
        y = main_output(outputs)
        y = y if y.ndim == 4 else y.reshape(self.source)
        y = y[:, :, : self.unpadded[0], : self.unpadded[1]]
        return y if self.unpadded == self.size else F.interpolate(y, self.size, mode="bilinear")

    def forward(self, outputs: object) -> Tensor:
        y = self.scores(outputs)
        mask = y.argmax(1, keepdim=True) if self.threshold is None else y > self.threshold
        return mask.to(self.dtype)


class Cast(nn.Module):
    """A copy of a model, in one precision and memory format."""

    def __init__(
        self, model: nn.Module, device: torch.device, dtype: torch.dtype, layout: torch.memory_format
    ) -> None:
        super().__init__()
        self.model, self.dtype, self.layout = snapshot(model, device), dtype, layout
        for module in self.model.modules():  # `to` would miss tensors that are plain attributes
            for value in (*module.parameters(False), *module.buffers(False), *vars(module).values()):
                if isinstance(value, Tensor) and value.is_floating_point():
                    value.data = self._cast(value)

    def forward(self, x: Tensor) -> object:
        return self.model(self._cast(x))

    def _cast(self, x: Tensor) -> Tensor:
        return x.to(self.dtype, memory_format=self.layout if x.ndim == 4 else torch.preserve_format)


@dataclass(frozen=True)
class Expected:
    """Eager FP32's mask."""

    mask: Tensor
    margin: Tensor  # how far each value is from a tie, as a share of the largest score
    classes: int  # that occur in it

    def check(self, mask: Tensor, dtype: torch.dtype) -> tuple[float, bool]:
        """The share of `mask` that is the same, and whether rounding in `dtype` explains the rest."""
        differs = mask.reshape(self.mask.shape) != self.mask
        strays = differs & ~(self.margin <= TIE[dtype])  # NaN is no tie
        return 1 - int(differs.sum()) / mask.numel(), int(strays.sum()) <= STRAYS[dtype] * mask.numel()


class Work:
    """Resized, padded, cropped and thresholded as `segment` does, because the same code decides how."""

    def __init__(self, model: nn.Module, preprocess: Preprocess, frames: Tensor) -> None:
        self.model, self.preprocess, self.frames, self.device = model, preprocess, frames, frames.device
        network = ModuleNetwork(model, self.device)
        framing = Framing(network.probe, preprocess, network.opening)
        request = FrameRequest(frames.shape, frames.dtype, "rgb", "mask", None)
        normalise, self.shape = framing.fit(request)
        _, first, _, last = framing.wrap(network.untraced(self.shape, ""), normalise, request).graph.nodes
        self.to_input, self.to_mask = ToInput(first).to(self.device), ToMask(last)
        self.layout = torch.channels_last

    def network(self, dtype: torch.dtype) -> nn.Module:
        return Cast(self.model, self.device, dtype, self.layout)

    def module(self, dtype: torch.dtype) -> nn.Module:
        """From frames to masks."""
        return nn.Sequential(self.to_input, self.network(dtype), self.to_mask)

    @torch.no_grad()
    def expected(self, benchmark: bool = False) -> Expected:
        """Also gives up channels-last if the model cannot take it, as one that calls `view` may not."""
        x = self.to_input(self.frames)
        with torch.backends.cudnn.flags(enabled=True, benchmark=benchmark, allow_tf32=False):
            try:
                outputs = self.network(torch.float32)(x.clone())
            except RuntimeError:
                self.layout = torch.contiguous_format
                outputs = self.network(torch.float32)(x)
        scores, mask = self.to_mask.scores(outputs), self.to_mask(outputs)
        if self.to_mask.threshold is None:
            margin, classes = scores.topk(2, 1).values.diff(dim=1), len(mask.unique())
        else:
            margin = scores - self.to_mask.threshold
            classes = len(mask.unique()) if mask.shape[1] == 1 else int(mask.amax((0, 2, 3)).sum())
        return Expected(mask, margin.abs() / scores.abs().max(), classes)
