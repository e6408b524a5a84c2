"""Masks and overlays as image files."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from fastseg import files
from fastseg.images.shown import strips
from fastseg.painting import Colour, overlay
from fastseg.video.result import Result

FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP", ".bmp": "BMP"}
FORMATS |= {".tif": "TIFF", ".tiff": "TIFF"}


def overlay_suffix(image: str | None) -> str:
    """For an image's path, or None for a video."""
    if image is None:
        return ".mp4"
    return Path(image).suffix if Path(image).suffix.lower() in FORMATS else ".png"


def write_picture(path: Path, picture: Image.Image) -> None:
    content, kind = io.BytesIO(), FORMATS[path.suffix.lower()]
    options = {"PNG": {"compress_level": 1}, "JPEG": {"quality": 95}, "WEBP": {"quality": 95}}.get(kind, {})
    with files.reporting(path, ValueError):
        picture.save(content, kind, **options)
    files.make_folder_for(path)
    files.write(path, content.getvalue())


def write_overlay(path: Path, result: Result) -> None:
    """Some rows at a time, so that a large image is not held a third time."""
    height, width = result.frame.shape[:2]
    picture = Image.new("RGB", (width, height))
    for rows in strips(height, width):
        painted = overlay(result.frame[rows], result.mask[..., rows, :], result.palette)
        picture.paste(Image.fromarray(painted), (0, rows.start))
    write_picture(path, picture)


def write_mask(path: Path, ids: np.ndarray, palette: Sequence[Colour]) -> None:
    """An indexed PNG. That holds 256 classes, so a wider mask is 16-bit grey."""
    if ids.dtype == np.uint8:
        picture = Image.fromarray(ids)
        # With a shorter palette, Pillow writes fewer bits and loses the higher ids.
        picture.putpalette(np.resize(np.asarray(palette, np.uint8), (256, 3)).tobytes())
    elif ids.max() < 2**16:
        picture = Image.fromarray(ids.astype(np.uint16))
    else:
        raise files.unwritable(path, f"a PNG cannot hold the class id {ids.max()}")
    write_picture(path, picture)
