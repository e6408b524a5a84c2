"""The source that a path, a URL or a camera number names."""

import os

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
    raise NotImplementedError
