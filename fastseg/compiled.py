"""The model that `compile` and `load` return."""

import copy
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from fastseg import files, saved
from fastseg.builder import Builder
from fastseg.building import building
from fastseg.cache import Cache
from fastseg.engine import Engine
from fastseg.framing import FrameRequest, check_options
from fastseg.images import Frames, Intake, as_frames
from fastseg.network import ModuleNetwork, Network
from fastseg.painting import DEFAULT_PALETTE, Colour, palette_table
from fastseg.preprocess import Preprocess
from fastseg.probe import Outcome
from fastseg.quantise.calibrate import calibrate
from fastseg.quantise.record import Calibration
from fastseg.runner import Options, Runner
from fastseg.signature import TensorRequest, is_float_tensor, tensor_request
from fastseg.tiling import OVERLAP, Tiler, Tiling, tiling_of
from fastseg.video.feed import Reading
from fastseg.video.iterables import sources_of
from fastseg.video.pipeline import Pipeline
from fastseg.video.segmenter import Segmenter
from fastseg.video.stream import Stream
from fastseg.video.tiled import TiledSegmenter

MAX_ENGINES = 8
MAX_TILERS = 4


class CompiledModel:
    """From `compile` or `load`. Safe to call from several threads; results stay valid after later calls."""

    def __init__(
        self,
        model: nn.Module | saved.Model | Network,
        options: Options,
        preprocess: Preprocess,
        classes: Sequence[str] | None,
        palette: Sequence[Colour] = DEFAULT_PALETTE,
    ) -> None:
        with building():
            self._network = (
                model if isinstance(model, Network) else saved.network_of(model, options.target.device)
            )
        self._options = options
        full_scale = self._network.opening.full_scale
        self.target = options.target
        self.preprocess = preprocess.for_model_that_normalises(full_scale) if full_scale else preprocess
        self.classes = None if classes is None else tuple(classes)
        self.palette = palette
        self._builder = Builder(self._network, self.preprocess, options)
        self._runners: Cache[TensorRequest | FrameRequest, Runner | None] = Cache(MAX_ENGINES)
        self._tilers: Cache[tuple[FrameRequest, Tiling], Tiler] = Cache(MAX_TILERS)
        self._grid_of: CompiledModel | None = None  # another model, whose tiles this one's must match

    @property
    def device(self) -> torch.device:
        return self.target.device

    @property
    def source_model(self) -> nn.Module | None:
        """The private copy of the source model, which must not be changed. None for a saved model."""
        return self._network.model if isinstance(self._network, ModuleNetwork) else None

    @property
    def calibration(self) -> Calibration | None:
        """Under `precision="int8"`, the scales and the `agreement` with FP32 that was measured."""
        return self._options.calibration

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """What `model.eval()` returns, on the device and in the dtype of the first float tensor."""
        request, images, first = tensor_request(args, kwargs)
        runner = self._runners.get(request, self._builder.runner)

        def take(y: Tensor) -> Tensor:
            return _copy(y, first.device, first.dtype if y.is_floating_point() else None)

        if runner is None:
            return tree_map_only(Tensor, take, self._network.eager(*args, **kwargs))
        x, *more = (image.permute(0, 2, 3, 1) for image in images)
        outputs = zip(runner(x, take, *more), runner.static.outputs, strict=True)
        return runner.static.nest([y.view(form.shape).to(form.dtype or y.dtype) for y, form in outputs])

    def segment(
        self,
        image: Any,
        *,
        order: Literal["rgb", "bgr"] = "rgb",
        output: Literal["mask", "scores"] = "mask",
        threshold: float | None = None,
        tile: int | tuple[int, int] | None = None,
        overlap: int = OVERLAP,
    ) -> Any:
        """The class id of each pixel, at the image's own size.

        Args:
            image: H x W x C or N x H x W x C in uint8 or uint16, a PIL image, or a path. A tensor gives a
                tensor on its device; anything else on the host gives a NumPy array.
            order: "bgr" for frames from OpenCV.
            output: "scores" gives the model's main output, in FP32, instead.
            threshold: Gives a mask of 0 and 1 for each class, set where its probability is above this.
            tile: Runs the image as tiles of at most this side, or (height, width), and blends their scores.
            overlap: The least number of pixels that neighbouring tiles share.
        """
        tiling = tiling_of(tile, overlap)
        frames, request = self._frames(image, order, output, threshold, tiling)
        if tiling:
            result = self._tiler(request, tiling)(frames.pixels)[slice(None) if frames.batched else 0]
            return result.numpy() if frames.to_numpy else result
        runner, pixels = self._frame_runner(request), frames.pixels
        dtype = torch.float32 if output == "scores" else None

        def take(y: Tensor) -> Tensor:
            y = request.result(y, runner.static.ranks[0])
            return _copy(y if frames.batched else y[0], pixels.device, dtype)

        (result,) = runner(pixels, take)
        return result.numpy() if frames.to_numpy else result

    def stream(
        self,
        source: Any,
        *,
        drop: bool | None = None,
        timeout: float = 10.0,
        max_fps: float | None = None,
        reconnect: bool = True,
        order: Literal["rgb", "bgr"] = "rgb",
        threshold: float | None = None,
        tile: int | tuple[int, int] | None = None,
        overlap: int = OVERLAP,
        on_device: bool = False,
    ) -> Stream:
        """A `Result` for each frame, as soon as it is ready.

        Args:
            source: A video, an image, a folder of images, a URL, a camera's number, an iterable of frames,
                or a list of these.
            drop: Whether the newest frame wins. By default it does for cameras, and files lose no frame.
            timeout: Seconds for which a camera or a URL may take to open, or stay silent.
            max_fps: Drops the frames of a source that come faster than this.
            reconnect: Whether a camera that is lost is tried again, for ever.
            order: "bgr" for an iterable of frames from OpenCV.
            threshold, tile, overlap: As for `segment`.
            on_device: Gives each mask as a tensor on the model's device.
        """
        check_options(order, "mask", threshold)
        tiling = tiling_of(tile, overlap)
        reading = Reading(drop, max_fps, order, self.intake(tiling))
        segmenter = (
            TiledSegmenter(lambda kind: self._tiler(kind, tiling), self.device, threshold, on_device)
            if tiling
            else Segmenter(self._frame_runner, self.device, threshold, on_device)
        )
        sources = sources_of(source, timeout=timeout, reconnect=reconnect, gpu=self.device.index)
        return Stream(Pipeline(sources, reading, segmenter, self.palette))

    def prepare(self, *example: Any, **named: Any) -> None:
        """Builds now for tensors or images of this shape, so that their first call is fast."""
        self.engine(*example, **named)

    def engine(self, *example: Any, **named: Any) -> Engine | None:
        """What runs this shape, for tools that measure it. None if the call goes straight to PyTorch."""
        runner = self._runners.get(self._request(example, named), self._builder.runner)
        return runner.build() if runner else None

    def explain(self, *example: Any, **named: Any) -> str:
        """Each launch for a tensor or an image of this shape, what was fused into it, and each fallback."""
        with building():
            return self._builder.explain(self._request(example, named))

    def outcome(self, image: Any) -> Outcome:
        """The shape of the main output for this image, and its last activation. Nothing is built."""
        with building():
            return self._builder.outcome(self._frames(image, "rgb", "mask", None)[1])

    def in_pytorch(self) -> "CompiledModel | None":
        """The same, with the source model run eagerly in FP32. None if there is no source."""
        if self.source_model is None:
            return None
        options = replace(self._options, precision="fp32", backend="torch", tune=False, calibration=None)
        twin = CompiledModel(self._network, options, self.preprocess, self.classes)
        twin._grid_of = self
        return twin

    def in_int8(self, frames: Any, min_agreement: float) -> "CompiledModel":
        """What `compile` makes of a model under `precision="int8"`."""
        with building():
            intake = self.intake(None)._replace(large=True)
            found = calibrate(self._builder, frames, intake, min_agreement, self.target)
        options = replace(self._options, calibration=found)
        return CompiledModel(self._network, options, self.preprocess, self.classes, self.palette)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, which `load` opens on any device and without the model's source."""
        path = files.as_path(path)
        files.check_writable(path)
        palette = tuple(map(tuple, palette_table(self.palette).tolist()))
        with building():
            model = saved.portable(self._network, self.preprocess)
            content = saved.to_bytes(
                saved.Saved(model, self.preprocess, self.classes, palette, self.calibration)
            )
        files.write(path, content)

    def __reduce__(self) -> tuple[Any, ...]:
        """Without engines, which the other process builds again."""
        with building():
            network = saved.pickled(self._network, self.preprocess)
        return _unpickled, (network, self._options, self.preprocess, self.classes, self.palette)

    def __deepcopy__(self, memo: dict[int, Any]) -> "CompiledModel":
        """It has engines of its own, and shares the weights, which never change."""
        palette = copy.deepcopy(self.palette, memo)
        return CompiledModel(self._network, self._options, self.preprocess, self.classes, palette)

    def _frame_runner(self, request: FrameRequest) -> Runner:
        runner = self._runners.get(request, self._builder.runner)
        assert runner
        return runner

    def _tiler(self, request: FrameRequest, tiling: Tiling) -> Tiler:
        runner, resizes = self._frame_runner, self._builder.resizes
        traced = (self._grid_of or self)._frame_runner
        return self._tilers.get((request, tiling), lambda key: Tiler(*key, runner, resizes, traced))

    def intake(self, tiling: Tiling | None) -> Intake:
        """How the model's image files are decoded."""
        channels = self.preprocess.channels_for(self._network.opening)
        return Intake(channels, deep=not self.preprocess.is_for_bytes, large=tiling is not None)

    def _frames(
        self, image: Any, order: str, output: str, threshold: float | None, tiling: Tiling | None = None
    ) -> tuple[Frames, FrameRequest]:
        check_options(order, output, threshold)
        frames = as_frames(image, self.intake(tiling))
        order = "rgb" if frames.decoded else order
        return frames, FrameRequest(frames.pixels.shape, frames.pixels.dtype, order, output, threshold)

    def _request(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> TensorRequest | FrameRequest:
        if len(args) != 1 or kwargs or any(map(is_float_tensor, tree_leaves(args))):
            return tensor_request(args, kwargs)[0]
        return self._frames(args[0], "rgb", "mask", None)[1]


def _unpickled(network: bytes, options: Options, *settings: Any) -> CompiledModel:
    with building():
        return CompiledModel(saved.unpickled(network, options.target.device), options, *settings)


def _copy(y: Tensor, device: torch.device, dtype: torch.dtype | None) -> Tensor:
    return y.to(device, dtype, copy=True, memory_format=torch.contiguous_format)
