"""A PIL image as a viewer shows it."""

import contextlib
import functools
import io
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms

from fastseg.errors import InputError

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
STRIP_PIXELS = 2**22


def as_shown(image: Image.Image, grey: bool) -> np.ndarray:
    """Upright and over white: in one channel if `grey`, and else in sRGB."""
    if image.mode == "F":
        raise InputError("its pixels are floating-point, so their range is unknown")
    tiff_tags = getattr(image, "tag_v2", {})
    image = upright(image)

    def strip(rows: slice) -> np.ndarray:
        whole = rows.stop - rows.start == image.height
        part = image if whole else image.crop((0, rows.start, image.width, rows.stop))
        if part.mode.startswith("I"):
            return _deep_grey(part, tiff_tags)[..., None].repeat(1 if grey else 3, 2)
        shown = _on_white(part) if part.has_transparency_data else _in_srgb(part)
        return np.atleast_3d(np.array(_in_mode(shown, "L" if grey else "RGB")))

    return by_strips((image.height, image.width), strip)


def strips(height: int, width: int) -> list[slice]:
    step = max(STRIP_PIXELS // max(width, 1), 1)
    return [slice(top, min(top + step, height)) for top in range(0, max(height, 1), step)]


def by_strips(size: tuple[int, ...], convert: Callable[[slice], np.ndarray]) -> np.ndarray:
    """Some rows at a time, because each step of a conversion makes a copy."""
    top, *others = strips(*size)
    first = convert(top)
    if not others:
        return first
    pixels = np.empty((size[0], *first.shape[1:]), first.dtype)
    pixels[top] = first
    for rows in others:
        pixels[rows] = convert(rows)
    return pixels


def orientation(image: Image.Image) -> int:
    with contextlib.suppress(Exception):  # a viewer shows the pixels as stored if it cannot read the tag
        return int(image.getexif().get(Tag.Orientation, 1))
    return 1


def upright(image: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` also writes the tags again, which fails on faults in any of them."""
    turn = UPRIGHT.get(orientation(image))
    return image if turn is None else image.transpose(turn)


def is_managed(info: dict[Any, Any], mode: str) -> bool:
    """Whether a profile or a gamma says that the stored values are not sRGB."""
    if profile := info.get("icc_profile"):
        return _to_srgb(profile, mode) is not None
    return "srgb" not in info and abs((info.get("gamma") or SRGB_GAMMA) - SRGB_GAMMA) >= 0.01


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
    if profile or not gamma or not is_managed(image.info, mode):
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
        raise InputError(f"its pixels go from {stored.min()} to {stored.max()}, beyond 0 to {white}")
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
