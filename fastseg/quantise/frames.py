"""A few frames from a list of images, a folder or a video."""

import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import av
from PIL import Image
from torch import Tensor

from fastseg import files
from fastseg.errors import InputError
from fastseg.images import Intake, as_frames
from fastseg.video.address import File
from fastseg.video.images import Images, is_image
from fastseg.video.picture import Display

T = TypeVar("T")
MOST_FRAMES = 16
MOST_DECODED = 300  # for each of them, so that a long video takes no longer than a short one
LONGEST_SIDE = 1024


def frames_of(source: Any, intake: Intake) -> Iterator[Tensor]:
    """H x W x C pixels, spread evenly over the source. Frames of one colour are skipped."""
    images = _spread(source) if isinstance(source, list | tuple) else _images_in(source)
    frames = (frame for image in images for frame in _spread(as_frames(image, intake).pixels))
    return itertools.islice((frame for frame in frames if not (frame == frame[0, 0]).all()), MOST_FRAMES)


def part_of(frame: Tensor, index: int) -> Tensor:
    """At most LONGEST_SIDE pixels a side, at a place that moves over the picture from frame to frame."""
    for axis, stride in enumerate((0.755, 0.570)):  # these fill a square evenly
        if (spare := frame.shape[axis] - LONGEST_SIDE) > 0:
            frame = frame.narrow(axis, round(spare * ((0.5 + index * stride) % 1)), LONGEST_SIDE)
    return frame


def _spread(items: Sequence[T] | Tensor) -> list[Any]:
    count = min(len(items), MOST_FRAMES)
    return [items[(2 * i + 1) * len(items) // (2 * count)] for i in range(count)]


def _images_in(source: Any) -> Iterator[Any]:
    if not isinstance(source, str | os.PathLike):
        if not isinstance(source, Image.Image) and not hasattr(source, "shape"):
            raise InputError(
                f"calibration must be a list of images, a folder or a video, not {type(source).__name__}"
            )
        yield source
    elif os.path.isdir(path := files.as_path(source)) or is_image(path):
        (folder := Images(str(path))).open()
        yield from _spread(folder.paths)
    elif os.path.isfile(path):
        yield from _video(path)
    else:  # a URL is not quoted, because it may hold a password
        name = "a URL" if "://" in os.fsdecode(source) else path
        raise InputError(f"calibration must be a folder or a file that exists, and {name} is neither")


def _video(path: Path) -> Iterator[Image.Image]:
    address, display = File(str(path)), Display()
    try:
        with address.open(metadata_errors="replace") as container:
            video = container.streams.best("video")
            if not isinstance(video, av.VideoStream) or video.codec_context is None:
                raise address.unreadable("it has no video stream that can be decoded")
            frames = _sought(container, video) if container.duration else _thinned(container.decode(video))
            yield from (Image.fromarray(display.rgb(frame)) for frame in frames)
    except av.FFmpegError as error:
        raise address.explain(error) from error


def _sought(container: av.container.InputContainer, video: av.VideoStream) -> Iterator[av.VideoFrame]:
    """Each is later than the last, so a short video gives no frame twice."""
    assert container.duration and video.time_base
    start = video.start_time or 0
    length = video.duration or int(container.duration / av.time_base / video.time_base)
    near = 0 if not video.guessed_rate else MOST_DECODED / 2 / video.guessed_rate / video.time_base
    frames, last = container.decode(video), start - 1
    for wanted in (start + i * length // MOST_FRAMES for i in range(MOST_FRAMES)):
        if wanted - last > near:
            container.seek(wanted, stream=video)
            frames = container.decode(video)
        for i, frame in enumerate(frames):
            if frame.pts is None or frame.pts >= wanted or i >= MOST_DECODED:
                last = wanted if frame.pts is None else frame.pts
                yield frame
                break


def _thinned(frames: Iterator[av.VideoFrame]) -> list[av.VideoFrame]:
    """For a stream that does not state its length."""
    kept, every = [], 1
    for i, frame in enumerate(itertools.islice(frames, MOST_FRAMES * MOST_DECODED)):
        if i % every == 0:
            kept.append(frame)
        if len(kept) == 2 * MOST_FRAMES:
            kept, every = kept[::2], 2 * every
    return _spread(kept)
