"""The source that a path, a URL or a camera number names."""

import os
from pathlib import Path

from fastseg.errors import InputError
from fastseg.video.file import VideoFile
from fastseg.video.images import Images, is_image
from fastseg.video.source import Source


def source_of(
    name: str | os.PathLike[str] | int,
    *,
    timeout: float = 10.0,
    reconnect: bool = True,
    patient: bool = False,
    gpu: int | None = None,
) -> Source:
    """Opens nothing yet.

    Args:
        timeout: Seconds for which a camera or a URL may take to open, or stay silent.
        reconnect: Whether a live source that is lost is tried again, for ever.
        patient: Whether that holds too for one that is down from the start.
        gpu: The CUDA device whose decoder to use, for the streams that it can decode.
    """
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"the source must be the path of a video file, not {type(name).__name__}")
    name = os.fspath(name)
    if "://" in name:  # not quoted, because it may hold a password
        raise InputError("the source must be the path of a video file, not a URL")
    return Images(name) if os.path.isdir(name) or is_image(Path(name)) else VideoFile(name)
