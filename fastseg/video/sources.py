"""The source that a path, a URL or a camera number names."""

import math
import numbers
import os
import re
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from fastseg.errors import InputError
from fastseg.video.address import Address, File, Webcam
from fastseg.video.images import Images, is_image
from fastseg.video.source import Source
from fastseg.video.url import SECRET, Url
from fastseg.video.video import Video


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
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real) or not 0 < timeout < math.inf:
        raise InputError(f"timeout must be a positive number of seconds, not {timeout!r}")
    address = _address_of(name)
    if isinstance(address, File) and (os.path.isdir(address.name) or is_image(Path(address.name))):
        return Images(address.name)
    # NVDEC does not report damage, a webcam's frames are seldom compressed, and a pipe cannot be read again.
    suits_gpu = not address.lossy if isinstance(address, Url) else os.path.isfile(address.name)
    return Video(address, float(timeout), reconnect, patient, gpu if suits_gpu else None)


def _address_of(name: object) -> Address:
    if isinstance(name, numbers.Integral) and not isinstance(name, bool):
        if name < 0:
            raise InputError(f"a camera's number must be 0 or more, not {name}")
        return Webcam(str(name), int(name))
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"a source must be a path, a URL or a camera's number, not {type(name).__name__}")
    text = os.fsdecode(name)
    if not text or "\0" in text:
        raise InputError("a source's name must not be empty, or hold a null character")
    if text.startswith("file://"):
        return File(url2pathname(urlsplit(text).path))
    if re.match(r"\s*[A-Za-z][\w+.-]+://", text):
        return Url(text)
    if re.fullmatch(r"/dev/(video\d+|v4l/.+)", os.path.realpath(text)):
        return Webcam(text, text)
    if not os.path.exists(text):
        if isinstance(name, str) and text.isdecimal():
            return Webcam(text, int(text))
        if re.search(r"..:.*@", text) or SECRET.search(text):  # not quoted, because it may hold a password
            raise InputError("a source is not a file, nor a URL that starts like rtsp:// or http://")
    return File(text)
