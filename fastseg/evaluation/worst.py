"""The frames with the lowest pixel accuracy, and a picture of them."""

import bisect
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fastseg import files
from fastseg.errors import InputError
from fastseg.evaluation.counting import Counts, Record, ratio
from fastseg.evaluation.pairing import Dataset
from fastseg.outputs.pictures import FORMATS, write_picture
from fastseg.outputs.text import printable
from fastseg.painting import Colour, overlay

FRAMES = 5
SIDE, GAP, LINE, MOST_IN_LEGEND = 400, 8, 24, 40
COLUMNS = ("image", "label (ignored: black)", "model", "errors")
PAPER, INK, WRONG = (255, 255, 255), (0, 0, 0), (255, 0, 0)


class Frame(NamedTuple):
    accuracy: float
    path: str
    small: tuple[np.ndarray, ...]  # the image, the label and the mask, if they will be drawn


def check_destination(path: Any, dataset: Dataset) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"worst must be the path of a picture to write, not {path!r}")
    files.check_suffix(path := Path(path), FORMATS)
    read = (name for pair in dataset.pairs for name in (pair.image, *pair.labels))
    if path.exists() and files.identity(path) in map(files.identity, read):
        raise files.unwritable(path, "it is one of the images or labels")
    files.check_writable(path)
    return path


class Worst:
    def __init__(self, ignore: int | None, drawn: bool) -> None:
        self._ignore, self._drawn = ignore, drawn
        self._frames: list[Frame] = []

    def offer(
        self, path: str, counts: Counts, pixels: np.ndarray, truth: np.ndarray, mask: np.ndarray
    ) -> None:
        accuracy = ratio(counts["hits"].sum(), counts["actual"].sum())
        if accuracy is None or (len(self._frames) == FRAMES and accuracy >= self._frames[-1].accuracy):
            return
        small = (_in_colour(_fitted(pixels)), _fitted(truth), _fitted(mask)) if self._drawn else ()
        bisect.insort(self._frames, Frame(accuracy, path, small), key=lambda frame: frame.accuracy)
        del self._frames[FRAMES:]

    def records(self) -> list[Record]:
        return [{"image": frame.path, "pixel_accuracy": frame.accuracy} for frame in self._frames]

    def draw(self, path: Path, names: Sequence[str], palette: Sequence[Colour]) -> None:
        rows = [self._panels(frame, palette) for frame in self._frames]
        ids = np.concatenate([part.reshape(-1) for frame in self._frames for part in frame.small[1:]])
        areas = np.bincount(ids[ids < len(names)])
        legend = sorted(i for i in np.argsort(-areas)[:MOST_IN_LEGEND] if areas[i])
        height = sum(LINE + len(row[0]) + GAP for row in rows) + LINE * (1 + math.ceil(len(legend) / 4)) + GAP
        picture = Image.new("RGB", (GAP + 4 * (SIDE + GAP), height), PAPER)
        font, lefts, top = _font(), range(GAP, picture.width, SIDE + GAP), LINE

        def write(text: str, left: int, top: int, width: int) -> None:
            """The end of a text that is too long, since that tells files apart."""
            text = printable(text)[-width:]
            while font.getlength(text) > width:
                text = "…" + text[2:]
            ImageDraw.Draw(picture).text((left, top + 3), text, INK, font)

        for left, title in zip(lefts, COLUMNS, strict=True):
            write(title, left, 0, SIDE)
        for frame, row in zip(self._frames, rows, strict=True):
            write(f"{frame.path}: {frame.accuracy:.1%} right", GAP, top, 4 * SIDE)
            for left, panel in zip(lefts, row, strict=True):
                picture.paste(Image.fromarray(panel), (left, top + LINE))
            top += LINE + len(row[0]) + GAP
        for place, index in enumerate(legend):
            left, line = lefts[place % 4], top + place // 4 * LINE
            colour = tuple(map(int, palette[index % len(palette)]))
            ImageDraw.Draw(picture).rectangle((left, line + 4, left + 16, line + 20), colour, INK)
            write(names[index], left + LINE, line, SIDE - LINE)
        write_picture(path, picture)

    def _panels(self, frame: Frame, palette: Sequence[Colour]) -> list[np.ndarray]:
        image, truth, mask = frame.small
        label, model = (overlay(image, ids.astype(np.int32), palette) for ids in (truth, mask))
        ignored, errors = truth == self._ignore, image // 2
        label[ignored], errors[(truth != mask) & ~ignored] = 0, WRONG
        return [image, label, model, errors]


def _fitted(array: np.ndarray) -> np.ndarray:
    """The nearest pixels, with SIDE of them along the longer side."""
    scale = SIDE / max(array.shape[:2])
    rows, columns = (np.linspace(0, n, max(round(n * scale), 1), False, dtype=int) for n in array.shape[:2])
    return array[np.ix_(rows, columns)]


def _in_colour(pixels: np.ndarray) -> np.ndarray:
    """The first three bands, or the first as grey. 16-bit data seldom fills its range, so it is stretched."""
    pixels = pixels[..., [0, 1, 2] if pixels.shape[2] >= 3 else [0, 0, 0]]
    if pixels.dtype != np.uint8:
        pixels = pixels * (255 / max(int(pixels.max()), 1))
    return np.ascontiguousarray(pixels, np.uint8)


def _font() -> Any:
    """Pillow's own has little but ASCII."""
    try:
        return ImageFont.truetype("DejaVuSans.ttf", 15)
    except OSError:
        return ImageFont.load_default(15)
