"""Label PNGs as the numbers that they store, whatever a viewer would make of them."""

import contextlib
from typing import NamedTuple

import numpy as np
from PIL import Image, PngImagePlugin

from fastseg.errors import InputError, one_line
from fastseg.evaluation.counting import runs
from fastseg.images.shown import orientation

IGNORED = 2  # in a label of 0 and 1
# By Pillow's name for how the pixels are stored.
WHITE = {"1": 1, "L;2": 3, "L;4": 15, "I;16B": 65535}
SIDEWAYS = (5, 6, 7, 8)  # of the EXIF orientations


class Shown(NamedTuple):
    """The image that a label must fit."""

    path: str
    size: tuple[int, ...]  # upright


class Stored(NamedTuple):
    ids: np.ndarray
    white: int
    greys: bool  # whether the numbers are also levels of grey, as a palette's seldom are


def class_ids(path: str, image: Shown, classes: int, ignore: int | None) -> np.ndarray:
    ids = _stored(path, image, may_be_grey=False).ids
    if strays := [value for value in _values(ids, ignore) if value >= classes]:
        raise InputError(
            f"the label {path} holds {_listed(strays)}, but the model's classes are 0 to {classes - 1}"
            + _hint(strays, ignore)
        )
    return ids


class Binary:
    """Reads labels of one object or none, as 0, 1 and IGNORED. Any thread may call it."""

    def __init__(self, ignore: int | None, soft: bool = False) -> None:
        """A `soft` label may have greys, which are cut at the middle."""
        self._ignore, self._soft = ignore, soft
        self._seen: dict[int, str] = {}  # a file for each value that stood for the object

    def __call__(self, path: str, image: Shown) -> np.ndarray:
        ids, white, greys = _stored(path, image, may_be_grey=True)
        values = [value for value in _values(ids, self._ignore) if value]
        middle = white * 128 // 255
        if values in ([], [1], [255], [white]):
            self._check_consistent(path, values if white > 1 else [])
            middle = 0
        elif not (self._soft and greys) or values == [1, white] or values[-1] <= middle:
            hint = _hint([value for value in values if value > 1], self._ignore)
            if greys and not self._soft and len(values) > 2 and values[-1] > middle:
                hint += "; --task saliency takes greys"
            raise InputError(
                f"the label {path} holds {_listed(values)}, but for one channel the object must be 1 or "
                f"white, and the rest 0{hint}"
            )
        label = (ids > middle).view(np.uint8)
        if self._ignore is not None:
            label[ids == self._ignore] = IGNORED
        return label

    def _check_consistent(self, path: str, values: list[int]) -> None:
        """Beside files that mark the object with 1, a 255 is more likely to mean "unlabelled"."""
        self._seen.update(dict.fromkeys(values, path))
        if 1 in self._seen and 255 in self._seen:
            raise InputError(
                f"the label {self._seen[1]} marks the object with 1, but {self._seen[255]} holds 255; "
                "if that marks pixels to leave out, give --ignore 255, or else mark the object alike in all"
            )


def _stored(path: str, image: Shown, may_be_grey: bool) -> Stored:
    """The image has passed the limits on size, so they hold here too."""
    try:
        with open(path, "rb") as file:
            label = PngImagePlugin.PngImageFile(file)
            _check_size(path, (label.height, label.width), image)
            storage = str(label.tile[0][3])
            ids = np.asarray(label.convert("L") if label.mode == "1" else label)
    except InputError:
        raise
    except Exception as error:  # Pillow has many ways to fail
        cause = getattr(error, "strerror", None) or f"it is damaged, cut short or no PNG ({one_line(error)})"
        raise InputError(f"cannot read the label {path}: {cause}") from error
    if ids.ndim == 3:
        # Pillow cuts 16-bit colours to their upper halves.
        if not (may_be_grey and "16" not in storage and _is_opaque_grey(ids)):
            raise InputError(
                f"the label {path} holds colours ({label.mode}), not ids; save it as a palette or grey PNG"
            )
        ids = ids[..., 0]
    white, palette = WHITE.get(storage, 255), (label.getpalette() or []) if label.mode == "P" else []
    ids = ids // (255 // white) if white < 255 else ids  # Pillow widens these to 8 bits
    return Stored(ids, white, all(level == i // 3 for i, level in enumerate(palette)))


def _is_opaque_grey(pixels: np.ndarray) -> bool:
    colours = 1 if pixels.shape[2] == 2 else 3
    return bool((pixels[..., :colours] == pixels[..., :1]).all() and (pixels[..., colours:] == 255).all())


def _check_size(path: str, size: tuple[int, int], image: Shown) -> None:
    if size == image.size:
        return
    cause = ""
    with contextlib.suppress(Exception), Image.open(image.path) as photo:
        if size[::-1] == image.size and orientation(photo) in SIDEWAYS:
            cause = " once its EXIF tag has turned it upright; turn the label too, or remove the tag"
    raise InputError(
        "the label {} is {} x {}, but its image {} is {} x {}{}".format(
            path, *size, image.path, *image.size, cause
        )
    )


def _values(ids: np.ndarray, ignore: int | None) -> list[int]:
    (values,), _ = runs(ids)
    return [value for value in np.bincount(values).nonzero()[0].tolist() if value != ignore]


def _listed(values: list[int]) -> str:
    shown = ", ".join(map(str, values if len(values) < 6 else [*values[:3], "...", values[-1]]))
    return f"the id{'s' * (len(values) > 1)} {shown}"


def _hint(strays: list[int], ignore: int | None) -> str:
    if ignore is None and (len(strays) == 1 or 255 in strays):
        likeliest = 255 if 255 in strays else strays[0]
        return f"; if {likeliest} marks pixels to leave out, give --ignore {likeliest}"
    return ""
