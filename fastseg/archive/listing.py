"""The files of an archive, and the names of their outputs."""

import os
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from fastseg.outputs.names import distinct
from fastseg.video.images import is_image, natural_order

VIDEO_SUFFIXES = frozenset(
    ".3g2 .3gp .264 .265 .asf .avi .dav .dv .f4v .flv .gif .h264 .h265 .hevc .m2t .m2ts .m2v .m4v .mjpeg "  # noqa: SIM905
    ".mjpg .mkv .mov .mp4 .mpeg .mpg .mts .mxf .nut .ogv .ts .vob .webm .wmv .y4m".split()
)


@dataclass(frozen=True, slots=True)
class Item:
    path: str
    name: str  # of its outputs within their folders, without a suffix
    is_image: bool = False
    place: int | None = None  # among the images of its folder
    stamp: tuple[int, int] | None = None  # its size and time
    error: str | None = None  # why it has no stamp

    @property
    def folder(self) -> str:
        return os.path.dirname(self.path) or "."

    @staticmethod
    def of(path: Path, name: str, place: int | None = None) -> "Item":
        try:
            status = path.stat()
        except OSError as error:
            return Item(str(path), name, is_image(path), error=f"cannot read {path}: {error.strerror}")
        if not stat.S_ISREG(status.st_mode):
            return Item(str(path), name, is_image(path), error=f"cannot read {path}: it is not a file")
        return Item(str(path), name, is_image(path), place, (status.st_size, status.st_mtime_ns))


def listed(
    folder: Path, prefix: str, is_output: Callable[[Path], bool], above: frozenset[str] = frozenset()
) -> Iterator[Item]:
    """Its images, its videos and then its sub-folders, each in natural order. Hidden ones are left out."""
    if (real := os.path.realpath(folder)) in above:  # a link that leads in a circle
        return
    try:
        shown = sorted((p for p in folder.iterdir() if not p.name.startswith(".")), key=natural_order)
    except OSError as error:
        yield Item(str(folder), prefix, error=f"cannot read {folder}: {error.strerror}")
        return
    folders: list[Path] = []
    images: list[Path] = []
    videos: list[Path] = []
    for path in shown:
        if is_output(Path(real, path.name)):
            continue
        if os.path.isdir(path):
            folders.append(path)
        elif is_image(path):
            images.append(path)
        elif path.suffix.lower() in VIDEO_SUFFIXES:
            videos.append(path)

    for place, (path, name) in enumerate(zip(images, distinct([p.stem for p in images]), strict=True)):
        yield Item.of(path, prefix + name, place)
    # A video's masks are a folder too.
    names = distinct([*(p.name for p in folders), *(p.stem for p in videos)])
    for path, name in zip(videos, names[len(folders) :], strict=True):
        yield Item.of(path, prefix + name)
    for path, name in zip(folders, names, strict=False):
        yield from listed(path, f"{prefix}{name}/", is_output, above | {real})
