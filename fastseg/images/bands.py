"""The files that Pillow would cut to 8 bits, or refuse for their bands or their size."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from PIL import Image, ImageFile

from fastseg.errors import InputError
from fastseg.images import shown

TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
GREY, RGB, YCBCR = 1, 2, 6  # of a TIFF's photometric interpretations
PREMULTIPLIED, STRAIGHT = 1, 2  # of its kinds of extra band, those that are alpha
JPEG = 7
LARGE_PIXELS = 2**25  # from which Pillow's four bytes for a pixel, and its copy of them, matter
LUMA = (0.299, 0.587, 0.114)
# For each EXIF orientation: whether rows and columns swap, and then the direction of each.
TURNS = {
    2: (0, 1, -1),
    3: (0, -1, -1),
    4: (0, -1, 1),
    5: (1, 1, 1),
    6: (1, 1, -1),
    7: (1, -1, -1),
    8: (1, -1, 1),
}


@dataclass(frozen=True)
class Bands:
    """A file's header, and what decodes the rest."""

    height: int
    width: int
    pixel_bytes: int
    colours: int  # how many of the first bands make the picture
    alpha: int | None  # the kind of the band after them, if it is alpha
    info: dict[Any, Any]  # as Pillow's: the profile and the gamma
    decode: Callable[[], tuple[np.ndarray, int]]  # H x W x C, and the orientation

    def as_stored(self) -> np.ndarray:
        pixels, orientation = self.decode()
        swapped, down, across = TURNS.get(orientation, (0, 1, 1))
        return (pixels.swapaxes(0, 1) if swapped else pixels)[::down, ::across]

    def as_shown(self, grey: bool, deep: bool) -> np.ndarray:
        """Bands that do not say which of them are a picture all stay, and the model will refuse them."""
        pixels = self.as_stored()
        if self.colours not in (1, 3):
            return pixels
        managed = shown.is_managed(self.info, "RGB" if self.colours == 3 else "L")
        narrow = pixels.dtype == np.uint16 and (managed or (self.colours == 3 and not deep))
        if not (self.alpha or managed or narrow) and self.colours == (1 if grey else 3):
            return pixels[..., : self.colours]
        return shown.by_strips(
            pixels.shape[:2], lambda rows: self._strip(pixels[rows], grey, managed, narrow)
        )

    def _strip(self, pixels: np.ndarray, grey: bool, managed: bool, narrow: bool) -> np.ndarray:
        pixels = (pixels >> 8).astype(np.uint8) if narrow else pixels
        white, colours = np.iinfo(pixels.dtype).max, pixels[..., : self.colours]
        if managed:
            image = Image.fromarray(colours if self.colours == 3 else colours[..., 0])
            image.info = self.info
            colours = shown.as_shown(image, self.colours == 1)
        if self.alpha:
            opacity = pixels[..., self.colours, None] / np.float32(white)
            colours = colours * (opacity if self.alpha == STRAIGHT else 1) + white * (1 - opacity)
        if grey and self.colours == 3:
            colours = colours @ np.array([LUMA], np.float32).T
        if colours.dtype != pixels.dtype:
            colours = np.rint(colours).clip(0, white).astype(pixels.dtype)
        return np.broadcast_to(colours, (*colours.shape[:2], 1 if grey else 3))


def of_tiff(file: IO[bytes], start: bytes, every: bool) -> Bands | None:
    """None for another format, and for a TIFF that is left to Pillow, unless `every` band is wanted."""
    if not start.startswith(TIFF_STARTS):
        return None
    import tifffile  # here, since few programs need it

    file.seek(0)
    page = tifffile.TiffFile(file).pages.first
    count, rgb = page.samplesperpixel, page.photometric == RGB
    rgb = rgb or (page.photometric, page.compression) == (YCBCR, JPEG)
    ordinary = count == 1 or (rgb and count == 3 and page.bitspersample == 8)
    if not (rgb or page.photometric == GREY) or (
        ordinary and not every and page.imagelength * page.imagewidth < LARGE_PIXELS
    ):
        return None
    if page.dtype is None or page.dtype.kind not in "ui" or page.bitspersample not in (8, 16):
        if count == 1:
            return None
        kind = "floating-point" if page.dtype and page.dtype.kind == "f" else f"of {page.bitspersample} bits"
        raise InputError(f"its bands are {kind}, but must be whole numbers of 8 or 16 bits")

    def decode() -> tuple[np.ndarray, int]:
        # tifffile would fill what is missing with zeros.
        if max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))) > file.seek(0, 2):
            raise EOFError("its pixels go past its end")
        planes = page.asarray(squeeze=False)[:, 0]  # planes x H x W x bands, with 1 at one end
        pixels = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, 2)
        if pixels.dtype.kind == "i" and pixels.min() < 0:
            raise InputError(f"its pixels go down to {pixels.min()}, and must not be negative")
        return pixels.view(f"u{pixels.itemsize}"), page.tags.valueof("Orientation", 1)

    # GDAL calls 16-bit bands grey, even if they are red, green and blue.
    has_alpha = bool(page.extrasamples) and page.extrasamples[-1] in (PREMULTIPLIED, STRAIGHT)
    colours = 3 if rgb else count - has_alpha
    alpha = page.extrasamples[-1] if has_alpha and count == colours + 1 else None
    info = {"icc_profile": page.tags.valueof("InterColorProfile")}
    return Bands(page.imagelength, page.imagewidth, count * page.dtype.itemsize, colours, alpha, info, decode)


def of_png(file: IO[bytes], image: ImageFile.ImageFile) -> Bands | None:
    """None unless it is a PNG with several bands of 16 bits."""
    stored = str(image.tile[0][3]) if image.format == "PNG" else ""
    if stored not in ("RGB;16B", "RGBA;16B", "LA;16B"):
        return None
    import imagecodecs

    def decode() -> tuple[np.ndarray, int]:
        file.seek(0)
        pixels, header = imagecodecs.png_decode(file.read()), Image.Image()
        header.info = image.info  # asked for its tags, the file itself would be decoded again
        return pixels, shown.orientation(header)

    # The decoder turns a transparent colour into a band of alpha.
    colours = 1 if stored.startswith("L") else 3
    alpha = STRAIGHT if "A" in stored or "transparency" in image.info else None
    info = {name: image.info[name] for name in ("icc_profile", "gamma", "srgb") if name in image.info}
    return Bands(image.height, image.width, 2 * (colours + bool(alpha)), colours, alpha, info, decode)
