"""Everything that `segment` takes, as one kind of tensor."""

import contextlib
import functools
import io
import itertools
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image, ImageCms, ImageFile, UnidentifiedImageError
from torch import Tensor

from fastseg.arrays import as_tensor
from fastseg.errors import InputError, one_line

Tag, Turn = ExifTags.Base, Image.Transpose
UPRIGHT = {
    2: Turn.FLIP_LEFT_RIGHT,
    3: Turn.ROTATE_180,
    4: Turn.FLIP_TOP_BOTTOM,
    5: Turn.TRANSPOSE,
    6: Turn.ROTATE_270,
    7: Turn.TRANSVERSE,
    8: Turn.ROTATE_90,
}
SRGB_GAMMA = 1 / 2.2
WHITE_16 = 65535


class Frames(NamedTuple):
    pixels: Tensor  # N x H x W x C, uint8 or uint16
    batched: bool
    to_numpy: bool  # whether results go back as NumPy arrays
    decoded: bool = False  # by us, so the channels are known to be in RGB order


def as_frames(image: Any, grey: bool = False) -> Frames:
    """Files and PIL images arrive as a viewer shows them: in one channel if `grey`, and else in sRGB."""
    decoded = isinstance(image, str | os.PathLike | Image.Image)
    if decoded:
        image = _as_shown(_load(image), grey)
    pixels = as_tensor(image)
    if pixels.ndim not in (3, 4):
        raise InputError(f"an image must be H x W x C or N x H x W x C, not {_sides(pixels)}")
    if pixels.dtype not in (torch.uint8, torch.uint16):
        raise InputError(
            f"an image must be uint8 or uint16, not {str(pixels.dtype).removeprefix('torch.')}; "
            "for a normalised tensor, call the compiled model itself"
        )
    if not pixels.numel():
        raise InputError(f"the image is empty: {_sides(pixels)}")
    batched = pixels.ndim == 4
    return Frames(
        pixels if batched else pixels[None], batched, pixels.is_cpu and pixels is not image, decoded
    )


def _sides(pixels: Tensor) -> str:
    return " x ".join(map(str, pixels.shape)) or "a single number"


def _load(source: str | os.PathLike[str] | Image.Image) -> Image.Image:
    """Of several frames, a file gives its first and a PIL image its current one."""
    try:
        if isinstance(source, Image.Image):
            source.load()
            return source
        # Given a name, Pillow maps a plain TIFF into memory, and garbles one that lies on its side.
        with open(source, "rb") as file:
            image = Image.open(file)
            _widen_transparent_grey(image)
            image.load()
            return image
    except Exception as error:  # each of Pillow's readers has its own ways to fail
        name = str(getattr(source, "filename", "") if isinstance(source, Image.Image) else source)
        raise InputError(f"cannot read the image {name}".strip() + f": {_cause(error, name)}") from error


def _widen_transparent_grey(image: ImageFile.ImageFile) -> None:
    """Pillow widens a PNG's 2-bit and 4-bit greys to 8 bits, but not the one that is transparent."""
    white = {"L;2": 3, "L;4": 15}.get(str(image.tile[0][3])) if image.format == "PNG" else None
    if white and image.info.get("transparency", 255) <= white:
        image.info["transparency"] *= 255 // white


def _cause(error: Exception, name: str) -> str:
    match error:
        case OSError(strerror=str(cause)):
            return cause
        case Image.DecompressionBombError():
            limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)
            return f"it has more than {limit:,} pixels, which is twice PIL.Image.MAX_IMAGE_PIXELS"
        case UnidentifiedImageError() if Path(name).suffix.lower() in (".heic", ".heif"):
            return "Pillow reads HEIC only after pillow_heif.register_heif_opener()"
        case UnidentifiedImageError():
            return "it is damaged, cut short, or in no format that Pillow reads"
        case MemoryError():
            return "it does not fit in memory"
    return f"it is damaged or cut short ({one_line(error)})"


def _as_shown(image: Image.Image, grey: bool) -> np.ndarray:
    if image.mode == "F":
        raise InputError("the image's pixels are floating-point, so their range is unknown")
    tiff_tags = getattr(image, "tag_v2", {})
    image = _upright(image)
    if image.mode.startswith("I"):
        return _deep_grey(image, tiff_tags)[..., None].repeat(1 if grey else 3, 2)
    shown = _on_white(image) if image.has_transparency_data else _in_srgb(image)
    return np.atleast_3d(np.array(_in_mode(shown, "L" if grey else "RGB")))


def _upright(image: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` also writes the tags again, which fails on faults in any of them."""
    turn = None
    with contextlib.suppress(Exception):  # a viewer shows the pixels as stored if it cannot read the tag
        turn = UPRIGHT.get(image.getexif().get(Tag.Orientation, 1))
    return image if turn is None else image.transpose(turn)


def _on_white(image: Image.Image) -> Image.Image:
    """The colours under transparent pixels are whatever an editor left there."""
    key = image.info.get("transparency")
    if isinstance(key, tuple) and max(key) > 255:  # Pillow cuts 16-bit colours to 8 bits, but not this one
        image = image.copy()
        image.info["transparency"] = tuple(level >> 8 for level in key)
    image = image.convert("LA" if Image.getmodebase(image.mode) == "L" else "RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(_in_srgb(image), mask=image.getchannel("A"))
    return page


def _in_srgb(image: Image.Image) -> Image.Image:
    """Grey or RGB, by the image's ICC profile, or else by its PNG gamma."""
    profile, gamma = image.info.get("icc_profile"), image.info.get("gamma")
    mode = "CMYK" if image.mode == "CMYK" else "L" if Image.getmodebase(image.mode) == "L" else "RGB"
    if profile and image.mode != "LAB" and (transform := _to_srgb(profile, mode)):
        return transform.apply(_in_mode(image, mode))
    plain = _in_mode(image, "L" if mode == "L" else "RGB")
    if profile or "srgb" in image.info or not gamma or abs(gamma - SRGB_GAMMA) < 0.01:
        return plain
    light = np.linspace(0, 1, 256) ** (1 / gamma)
    curve = np.where(light > 0.0031308, 1.055 * light ** (1 / 2.4) - 0.055, 12.92 * light)
    return plain.point(np.rint(255 * curve).astype(int).tolist() * len(plain.getbands()))


@functools.lru_cache(16)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for sRGB's many profiles. Viewers also ignore one that is damaged, or is for another mode."""
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    colours = list(itertools.product(range(0, 256, 17), repeat=Image.getmodebands(mode)))
    chart = Image.frombytes(mode, (len(colours), 1), np.array(colours, np.uint8).tobytes())
    change = np.asarray(transform.apply(chart), int) - np.asarray(chart.convert("RGB"))
    return transform if abs(change).max() > 1 else None


def _deep_grey(image: Image.Image, tiff_tags: Any) -> np.ndarray:
    """In 16 bits. Pillow's own conversions clip them to 8, and it leaves a TIFF's as they are stored."""
    stored = np.asarray(image)
    white = 4095 if tiff_tags.get(Tag.BitsPerSample) == (12,) else WHITE_16
    if stored.size and not 0 <= stored.min() <= stored.max() <= white:
        raise InputError(f"the image's pixels go from {stored.min()} to {stored.max()}, beyond 0 to {white}")
    ramp = Image.frombytes("L", (256, 1), bytes(range(256)))
    ramp.info = image.info
    curve = np.asarray(_in_srgb(ramp).convert("L"), float)[0] * WHITE_16 / 255
    levels = np.interp(np.arange(white + 1), np.linspace(0, white, 256), curve).round().astype(np.uint16)
    if tiff_tags.get(Tag.PhotometricInterpretation) == 0:  # zero is white
        levels = levels[::-1]
    if (transparent := image.info.get("transparency")) is not None:
        levels[transparent] = WHITE_16
    return levels[stored]


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)
