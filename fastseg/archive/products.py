"""What an input leaves in an output folder: a file, or a folder of its frames' masks."""

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple

FRAME = re.compile(r"\d{6,}\.png")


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
    return [os.path.join(path, name) for name in os.listdir(path) if FRAME.fullmatch(name)]
