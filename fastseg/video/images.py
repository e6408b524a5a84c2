"""An image file, or a folder of them, as a source."""

import re
from collections.abc import Iterator
from pathlib import Path

from fastseg.errors import InputError
from fastseg.video.source import Picture, Source

# Not .gif, which is usually an animation, and so a video.
IMAGE_SUFFIXES = frozenset(
    ".jpg .jpeg .jfif .png .bmp .tif .tiff .webp .avif .jp2 .pgm .ppm .pnm".split()  # noqa: SIM905
)


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


class Images(Source):
    """Yields paths, `1 / rate` seconds apart. Whoever takes them reads the files."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.paths: list[Path] = []  # known once it is open

    def open(self) -> None:
        if self.paths:
            return
        path = Path(self.name)
        try:
            if path.is_dir():
                shown = (entry for entry in path.iterdir() if not entry.name.startswith("."))
                self.paths = sorted((f for f in shown if is_image(f) and f.is_file()), key=natural_order)
            else:
                path.open("rb").close()
                self.paths = [path]
        except OSError as error:
            raise InputError(f"cannot read {self.name}: {error.strerror}") from error
        if not self.paths:
            raise InputError(f"cannot read the folder {self.name}: it has no image files")
        self.expected_frames = len(self.paths)

    def pictures(self) -> Iterator[Picture]:
        self.open()
        self.state = "running"
        for index, path in enumerate(self.paths):
            if self.stopping.is_set():
                return
            yield Picture(path, float(index / self.rate), str(path))


def natural_order(path: Path) -> tuple[list[str | int], str]:
    """frame2 comes before frame10."""
    parts = re.split(r"(\d+)", path.stem.casefold())
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], path.name
