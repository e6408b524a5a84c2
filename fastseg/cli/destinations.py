"""Where each output of `fastseg run` goes. None lands on another, or on an input."""

import os
from argparse import Namespace
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Protocol, TypeAlias

from fastseg import files
from fastseg.cli.inputs import Input
from fastseg.errors import OutputError
from fastseg.outputs.names import distinct, frame_name
from fastseg.outputs.pictures import FORMATS, overlay_suffix
from fastseg.video.writer import CONTAINERS

Key: TypeAlias = tuple[Input, str | None]  # with the path of an image, or None for a video
SEVERAL = "several inputs, or a folder of them, need a folder for their outputs"


class Places(Protocol):
    stems: dict[Key, str]
    overlays: dict[Key, Path]

    def mask(self, key: Key, frame: int, label: str = "") -> Path: ...


class Destinations:
    """Checks them all, and creates nothing."""

    def __init__(self, inputs: Sequence[Input], args: Namespace) -> None:
        _refuse_urls(args)
        self.stems = _stems(inputs)
        self._one_file = len(inputs) == 1 and not inputs[0].is_folder
        read = (path for item in inputs for path in item.images or [Path(item.source.name)])
        self._inputs = set(map(files.identity, read)) - {None}
        self._claimed: set[str] = set()
        self.overlays = {} if args.output is None else self._place_overlays(args.output)
        self._mask_folder, self._masks = (Path(), {}) if args.masks is None else self._place_masks(args.masks)
        if args.stats not in (None, "-"):
            files.check_writable(self._claim(Path(args.stats)))

    def mask(self, key: Key, frame: int, label: str = "") -> Path:
        """With a mask for each label, each label has a folder like the whole of an ordinary model's."""
        path = self._mask_folder / label / self._masks[key]
        return self._unless_input(path if key[1] else path / frame_name(frame))

    def _place_overlays(self, name: str) -> dict[Key, Path]:
        if _names_a_file(name, self._one_file):
            key = self._only_key(name, FORMATS, CONTAINERS)
            files.check_writable(self._claim(Path(name)))
            return {key: Path(name)}
        paths = {key: Path(name, stem + overlay_suffix(key[1])) for key, stem in self.stems.items()}
        for path in paths.values():
            _check_with_folders(self._claim(path))
        return paths

    def _place_masks(self, name: str) -> tuple[Path, dict[Key, str]]:
        if _names_a_file(name, self._one_file) and Path(name).suffix.lower() in FORMATS | CONTAINERS:
            folder, names = Path(name).parent, {self._only_key(name, [".png"], []): Path(name).name}
        else:
            folder = Path(name)
            names = {key: f"{stem}.png" if key[1] else stem for key, stem in self.stems.items()}
        for (_, image), relative in names.items():
            path = self._claim(folder / relative)
            _check_with_folders(path if image else self._claim(path / frame_name(0)))
        return folder, names

    def _only_key(self, name: str, for_image: Collection[str], for_video: Collection[str]) -> Key:
        if not self._one_file:
            raise files.unwritable(name, SEVERAL)
        (key,) = self.stems
        files.check_suffix(name, for_image if key[1] else for_video, "/ for a folder")
        return key

    def _claim(self, path: Path) -> Path:
        if (place := os.path.realpath(path).casefold()) in self._claimed:
            raise files.unwritable(path, "two outputs would have this name")
        self._claimed.add(place)
        return self._unless_input(path)

    def _unless_input(self, path: Path) -> Path:
        if files.identity(path) in self._inputs:
            raise files.unwritable(path, "it is the input")
        return path


def check_folders(args: Namespace) -> None:
    """For a run whose overlays and masks can only go to folders."""
    _refuse_urls(args)
    for name in (args.output, args.masks):
        if name is not None and _names_a_file(name, one_input=False):
            raise files.unwritable(name, SEVERAL)


def _refuse_urls(args: Namespace) -> None:
    if any("://" in (name or "") for name in (args.output, args.masks, args.stats)):
        raise OutputError("an output must be a file or a folder, not a URL")


def _names_a_file(name: str, one_input: bool) -> bool:
    suffix = Path(name).suffix.lower()
    if name.endswith(("/", os.sep)) or os.path.isdir(name) or not suffix:
        return False
    return one_input or suffix in FORMATS | CONTAINERS


def _stems(inputs: Sequence[Input]) -> dict[Key, str]:
    """Each output's path within its folder, without a suffix. A broken input renames no other."""
    stems: dict[Key, str] = {}
    for item, label in zip(inputs, distinct([item.label for item in inputs]), strict=True):
        if item.error:
            continue
        if item.is_folder:
            for path, stem in zip(item.images, distinct([path.stem for path in item.images]), strict=True):
                stems[item, str(path)] = stem if len(inputs) == 1 else f"{label}/{stem}"
        else:
            stems[item, str(item.images[0]) if item.images else None] = label
    return stems


def _check_with_folders(path: Path) -> None:
    """For a file whose folders are made when it is written."""
    files.check_writable(next((p for p in (path, *path.parents) if os.path.lexists(p.parent)), path))
