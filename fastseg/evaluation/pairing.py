"""Which label belongs to which image."""

import logging
import os
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fastseg.errors import InputError, plain_cause
from fastseg.evaluation.flags import TABLE_SUFFIXES, Table
from fastseg.video.images import IMAGE_SUFFIXES

log = logging.getLogger(__name__)


class Pair(NamedTuple):
    """Strings, which take a fraction of the memory of paths."""

    image: str
    labels: tuple[str, ...]  # a file, a file for each of the dataset's folders, or a row's name in its table


class Dataset:
    """Pairs all the files, and decodes none. A file's key is its path within its folder, less the suffix."""

    def __init__(self, images: Any, labels: Any) -> None:
        images, self.labels = _existing("images", images), _existing("labels", labels)
        self.table = Table(self.labels) if _has_suffix(self.labels, TABLE_SUFFIXES) else None
        self.folders: list[str] = []  # if each label has its own
        # In a shared folder, the PNGs are the labels.
        suffixes = IMAGE_SUFFIXES - {".png"} if images.samefile(self.labels) else IMAGE_SUFFIXES
        pictures = _listed(images, suffixes, self.labels)
        if not pictures:
            raise InputError(f"the folder {images} has no image files")
        truths = self._truths(images)
        self.holds_flags = self.table is not None or _has_suffix(Path(next(iter(truths.values()))), [".txt"])
        if images.is_file() and self.labels.is_file() and not self.table:
            truths = dict(zip(pictures, truths.values(), strict=True))
        wanted = self._wanted(pictures, truths)
        if missing := [(key, label) for key in pictures for label in wanted[key] if label not in truths]:
            key, label = missing[0]
            kind = "row for " if self.table else ""
            suffix = "" if self.table else ".txt" if self.holds_flags else ".png"
            raise InputError(
                f"the image {pictures[key]} has no label: {self.labels} has no {kind}{label}{suffix}"
                + _more(len({key for key, _ in missing}) - 1)
            )
        self.pairs = [Pair(pictures[key], tuple(truths[label] for label in wanted[key])) for key in pictures]
        used = {label for keys in wanted.values() for label in keys}
        if images.is_dir() and (spare := [name for key, name in truths.items() if key not in used]):
            message = f"the label {spare[0]} has no image in {images}{_more(len(spare) - 1)}"
            if not self.table:
                raise InputError(message)
            log.warning("%s: %s", self.labels, message)  # one table often serves several folders

    def place_of(self, folder: str) -> int:
        """Where a pair has the file of this folder."""
        if (name := unicodedata.normalize("NFC", folder)) not in self.folders:
            raise InputError(f"{self.labels} has no folder {folder!r}, for the model's label of that name")
        return self.folders.index(name)

    def _truths(self, images: Path) -> dict[str, str]:
        if self.table:
            return _keyed((_without_image_suffix(name), name) for name in self.table.rows)
        for suffix in (".png", ".txt"):
            if found := _listed(self.labels, [suffix], images):
                return found
        raise InputError(f"the folder {self.labels} has no labels, which are .png or .txt files")

    def _wanted(self, pictures: Collection[str], truths: Collection[str]) -> dict[str, tuple[str, ...]]:
        """The keys of each image's labels. Where sub-folders differ, a stem must be unique on both sides."""
        if not self.holds_flags and not any(key in truths for key in pictures):
            parts = (key.partition("/") for key in truths)
            folders = [(folder, rest) for folder, _, rest in parts if rest in pictures]
            if len({rest for _, rest in folders}) < len(folders):
                self.folders = sorted({folder for folder, _ in folders})
                return {key: tuple(f"{folder}/{key}" for folder in self.folders) for key in pictures}
        lone_pictures, lone_truths = _by_unique_stem(pictures), _by_unique_stem(truths)
        moved = {key: lone_truths.get(stem, key) for stem, key in lone_pictures.items()}
        return {key: (moved.get(key, key),) for key in pictures}


def _existing(name: str, given: Any) -> Path:
    if not isinstance(given, str | os.PathLike) or not str(given):
        raise InputError(f"{name} must be the path of a folder or a file, not {given!r:.80}")
    if "://" in str(given):  # not quoted, because it may hold a password
        raise InputError(f"{name} must be a folder or a file, not a URL")
    try:
        os.stat(given)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {given}: {plain_cause(error)}") from error
    return Path(given)


def _listed(path: Path, suffixes: Collection[str], other: Path) -> dict[str, str]:
    """By key. `other` is the folder of the other side, which may lie within this one."""
    if not path.is_dir():
        return _keyed([(path.stem, str(path))])
    try:
        return _keyed(_walk(path, "", suffixes, {path.resolve(), other.resolve()}))
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from error


def _walk(
    folder: Path, prefix: str, suffixes: Collection[str], barred: set[Path]
) -> Iterator[tuple[str, str]]:
    for name in sorted(name for name in os.listdir(folder) if not name.startswith(".")):
        path = folder / name
        if _has_suffix(path, suffixes):
            yield prefix + path.stem, str(path)
        elif path.is_dir() and (real := path.resolve()) not in barred:  # a link may lead back up
            yield from _walk(path, f"{prefix}{name}/", suffixes, barred | {real})


def _has_suffix(path: Path, suffixes: Collection[str]) -> bool:
    return path.suffix.lower() in suffixes and not path.is_dir()


def _keyed(entries: Iterable[tuple[str, str]]) -> dict[str, str]:
    found: dict[str, str] = {}
    for key, name in entries:
        # macOS spells the accents in file names with separate marks.
        if (first := found.setdefault(unicodedata.normalize("NFC", key), name)) != name:
            raise InputError(f"{first} and {name} have the same stem, so they cannot be paired; remove one")
    return found


def _without_image_suffix(name: str) -> str:
    stem, suffix = os.path.splitext(name := name.replace("\\", "/").removeprefix("./"))
    return stem if suffix.lower() in IMAGE_SUFFIXES else name


def _by_unique_stem(keys: Iterable[str]) -> Mapping[str, str]:
    stems = {key: key.rpartition("/")[2] for key in keys}
    uses = Counter(stems.values())
    return {stem: key for key, stem in stems.items() if uses[stem] == 1}


def _more(count: int) -> str:
    return f" (and {count} more like it)" if count else ""
