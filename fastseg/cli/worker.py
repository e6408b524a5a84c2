"""One file of an archive, from its first frame to the drafts of its outputs. Here or on a cluster."""

import contextlib
import logging
import secrets
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastseg.archive import products
from fastseg.archive.listing import Item
from fastseg.archive.products import Product
from fastseg.archive.task import Kind, Outcome, product_name
from fastseg.cli.delivery import Delivery
from fastseg.cli.destinations import Key
from fastseg.cli.inputs import Input
from fastseg.cli.job import Job
from fastseg.compiled import CompiledModel
from fastseg.errors import FastsegError, InputError, one_line
from fastseg.outputs.classes import Classes
from fastseg.outputs.names import frame_name
from fastseg.outputs.stats import StatsWriter
from fastseg.video.sources import source_of
from fastseg.video.stream import Stream

log = logging.getLogger(__name__)


@dataclass
class Worker:
    """Several threads may call it. What is wrong with the file is an outcome, and all else is raised."""

    fast: CompiledModel
    args: Namespace
    reading: dict[str, Any]  # the arguments of `stream`
    folders: Mapping[Kind, Path]  # of drafts
    stopped: bool = False

    def __call__(self, item: Item) -> Outcome:
        source = source_of(item.path, gpu=self.fast.device.index)
        given, classes = Input(item.path, source), Classes(self.fast.classes)
        drafts = _Drafts(item, (given, item.path if item.is_image else None), self.folders)
        job = Job(given, source, drafts.overlays.get((given, None)))
        stats = StatsWriter(drafts.path("stats"), classes, live=False) if "stats" in self.folders else None
        try:
            stream = self.fast.stream(source, **self.reading)
        except InputError as error:
            return drafts.abandon(_failure(item, error))
        delivery = Delivery([job], stream, self.args, drafts, classes, stats, None)
        with contextlib.closing(delivery), stream:
            if not (failure := self._deliver(item, stream, delivery)):
                delivery.finish(interrupted=False)
            dropped = stream.status_of(0).dropped  # before closing drops what was read ahead
        if failure:
            return drafts.abandon(failure)
        return Outcome(None, drafts.measured(), delivery.summary, dropped)

    def _deliver(self, item: Item, stream: Stream, delivery: Delivery) -> Outcome | None:
        while not self.stopped:
            try:
                result = next(stream, None)
            except Exception as error:
                if isinstance(error, FastsegError) and not isinstance(error, InputError):
                    raise
                # A stream warns of an image that it skips.
                return _failure(item, error, warn=not (item.is_image and stream.status_of(0).dropped))
            if result is None or not delivery.take(result) or delivery.summary.frames == self.args.frames:
                return None
        return Outcome("the run was stopped")


def _failure(item: Item, error: Exception, warn: bool = True) -> Outcome:
    cause = one_line(error)
    message = cause if Path(item.path).name in cause else f"cannot segment {item.path}: {cause}"
    if warn:
        log.warning("%s", message)
    return Outcome(message)


class _Drafts:
    """Gives `Delivery` a draft's path for each output, and remembers which product it stands for."""

    def __init__(self, item: Item, key: Key, folders: Mapping[Kind, Path]) -> None:
        self._item, self._folders = item, folders
        self._paths: dict[Kind, dict[str, Path]] = {kind: {} for kind in folders}
        self.stems = {key: item.name}
        self.overlays = {key: self.path("output")} if "output" in folders else {}

    def mask(self, key: Key, frame: int, label: str = "") -> Path:
        path = self.path("masks", label)
        return path if self._item.is_image else path / frame_name(frame)

    def path(self, kind: Kind, label: str = "") -> Path:
        name = Path(label, product_name(self._item, kind))
        paths = self._paths[kind]
        return paths.setdefault(name.as_posix(), self._folders[kind] / f"{secrets.token_hex(8)}-{name.name}")

    def measured(self) -> dict[Kind, dict[Product, Path]]:
        return {
            kind: {Product.at(path, name): path for name, path in paths.items()}
            for kind, paths in self._paths.items()
        }

    def abandon(self, failure: Outcome) -> Outcome:
        for paths in self._paths.values():
            for path in paths.values():
                products.remove(path)
        return failure
