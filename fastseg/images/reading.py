"""Opens an image file, checks its header, and chooses who decodes it."""

import contextlib
import io
import mimetypes
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import Image, ImageFile, UnidentifiedImageError

from fastseg.errors import InputError, one_line
from fastseg.framing import USE_TILES, check_untiled
from fastseg.images import bands, shown

MAX_PIXELS = 2**31
MAX_BYTES = 2**34
# Pillow applies its own limit to these only in `Image.open`, which a reader's class does without.
UNLIMITED_FORMATS = ("PNG", "JPEG", "BMP", "PPM")


class Intake(NamedTuple):
    """What a model needs of a file. One or three channels are a picture, and any other number are bands."""

    channels: int = 3
    deep: bool = True  # whether colour keeps 16 bits
    large: bool = False  # whether it may be past the limit for an untiled image


def read(source: str | os.PathLike[str] | Image.Image, intake: Intake) -> np.ndarray:
    """H x W x C, upright. Of several frames, a file gives its first and a PIL image its current one."""
    with _opened(source, intake) as image:
        if isinstance(image, bands.Bands):
            if intake.channels in (1, 3):
                return image.as_shown(intake.channels == 1, intake.deep)
            return image.as_stored()
        image.load()
        if intake.channels not in (1, 3) and len(image.getbands()) == intake.channels:
            return np.array(shown.upright(image))
        return shown.as_shown(image, intake.channels == 1)


def check_header(path: Path, intake: Intake) -> None:
    with _opened(path, intake):
        pass


@contextlib.contextmanager
def _opened(
    source: str | os.PathLike[str] | Image.Image, intake: Intake
) -> Iterator[Image.Image | bands.Bands]:
    """Not yet decoded. Whatever fails while it is open is reported as the file's fault."""
    try:
        with contextlib.ExitStack() as stack:
            image: Image.Image | bands.Bands
            if isinstance(source, Image.Image):
                image = source
            else:
                # Given a name, Pillow maps a plain TIFF into memory, and garbles one that lies on its side.
                file = stack.enter_context(open(source, "rb"))
                image = _header(file if file.seekable() else io.BytesIO(file.read()), intake)
            _check_size(image, intake)
            yield image
    except Exception as error:  # each reader has its own ways to fail
        name = str(getattr(source, "filename", "") if isinstance(source, Image.Image) else source)
        message = f"cannot read the image {name}".strip() + f": {_cause(error, name, intake)}"
        raise InputError(message) from error


def _header(file: IO[bytes], intake: Intake) -> Image.Image | bands.Bands:
    start = file.read(16)
    if tiff := bands.of_tiff(file, start, every=intake.channels not in (1, 3)):
        return tiff
    file.seek(0)
    Image.preinit()
    readers = (Image.OPEN[name] for name in UNLIMITED_FORMATS if intake.large)
    reader = next((reader for reader, accepts in readers if accepts and accepts(start)), None)
    image = reader(file, "") if reader else Image.open(file)
    _widen_transparent_grey(image)
    return bands.of_png(file, image) or image


def _check_size(image: Image.Image | bands.Bands, intake: Intake) -> None:
    if not intake.large:
        check_untiled(image.height, image.width)
    pixels = image.height * image.width
    if pixels > MAX_PIXELS or (isinstance(image, bands.Bands) and pixels * image.pixel_bytes > MAX_BYTES):
        raise InputError(
            f"it is {image.height:,} x {image.width:,}, and a file can have at most {MAX_PIXELS:,} pixels "
            f"in {MAX_BYTES >> 30} GiB; pass a larger image as an array, such as a numpy.memmap"
        )


def _widen_transparent_grey(image: ImageFile.ImageFile) -> None:
    """Pillow widens a PNG's 2-bit and 4-bit greys to 8 bits, but not the one that is transparent."""
    white = {"L;2": 3, "L;4": 15}.get(str(image.tile[0][3])) if image.format == "PNG" else None
    if white and image.info.get("transparency", 255) <= white:
        image.info["transparency"] *= 255 // white


def _cause(error: Exception, name: str, intake: Intake) -> str:
    match error:
        case InputError():
            return str(error)
        case OSError(strerror=str(cause)):
            return cause
        case Image.DecompressionBombError():
            limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)
            remedy = "save it as PNG, JPEG, or grey or RGB TIFF" if intake.large else USE_TILES
            return f"it has more than {limit:,} pixels, which is twice PIL.Image.MAX_IMAGE_PIXELS; {remedy}"
        case UnidentifiedImageError() if Path(name).suffix.lower() in (".heic", ".heif"):
            return "Pillow reads HEIC only after pillow_heif.register_heif_opener()"
        case UnidentifiedImageError() if (mimetypes.guess_type(name)[0] or "").startswith("video/"):
            return "it is a video, which `stream` and `fastseg run` take"
        case UnidentifiedImageError():
            return "it is damaged, cut short, or in no format that Pillow reads"
        case MemoryError():
            return "it does not fit in memory"
    return f"it is damaged or cut short ({one_line(error)})"
