"""What an input leaves in an output folder: a file, or a folder of its frames' masks."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

from fastseg import files
from fastseg.outputs.names import is_frame_name


class Product(NamedTuple):
    name: str  # its path within the output folder
    files: int
    size: int

    @staticmethod
    def at(path: Path, name: str) -> "Product":
        """As it is now, which may be no file at all."""
        try:
            sizes = [os.stat(part).st_size for part in _parts(path)]
        except OSError:
            sizes = []
        return Product(name, len(sizes), sum(sizes))

    def is_in(self, folder: Path) -> bool:
        """Whole or not. A file moves in whole, so one of another size is somebody else's."""
        return os.path.isdir(folder / self.name) or self.is_whole_in(folder)

    def is_whole_in(self, folder: Path) -> bool:
        return Product.at(folder / self.name, self.name) == self


def check_room(path: Path, for_folder: bool) -> None:
    """A product replaces only something of its own kind."""
    if not for_folder:
        files.check_replaceable(path)
    elif os.path.lexists(path) and not os.path.isdir(path):
        raise files.unwritable(path, "it is not a folder")


def remove(path: Path) -> None:
    """Whatever else somebody has put among the frames stays."""
    for part in _parts(path):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            os.unlink(part)
    with contextlib.suppress(OSError):
        path.rmdir()


def move(draft: Path, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if draft.is_dir() and path.is_dir():
        for part in _parts(draft):
            os.replace(part, path / os.path.basename(part))
    else:
        draft.replace(path)


def _parts(path: Path) -> list[str]:
    if not path.is_dir():
        return [str(path)]
    return [os.path.join(path, name) for name in os.listdir(path) if is_frame_name(name)]
