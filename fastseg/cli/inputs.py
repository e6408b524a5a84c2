"""The inputs of `fastseg run`, checked before the model loads."""

import contextlib
import logging
import os
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fastseg.errors import InputError
from fastseg.images import Intake, as_frames, check_header
from fastseg.outputs.names import plain
from fastseg.video.images import Images
from fastseg.video.source import Source
from fastseg.video.sources import source_of

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Input:
    given: str = field(repr=False)  # it may hold a password
    source: Source  # closed, unless it is `kept`; only a source of images can be read again
    error: InputError | None = None
    kept: bool = False

    @property
    def images(self) -> list[Path]:
        return self.source.paths if isinstance(self.source, Images) else []

    @property
    def is_folder(self) -> bool:
        return os.path.isdir(self.source.name)

    @property
    def is_pipe(self) -> bool:
        return os.path.exists(self.source.name) and Path(self.source.name).is_fifo()

    @property
    def label(self) -> str:
        """What its outputs are named for."""
        name = self.source.name
        if "://" in name:  # a query can hold a secret under any name
            return plain(name.partition("://")[2].partition("?")[0])
        if self.source.live and name.isdecimal():
            return f"camera{name}"
        path = Path(os.path.abspath(name))
        return (path.name if self.is_folder else path.stem).lstrip(".") or "unnamed"

    def fresh_source(self, args: Namespace, gpu: int | None) -> Source:
        return self.source if self.images or self.kept else _source(self.given, args, gpu)


def inputs_of(args: Namespace, gpu: int | None) -> list[Input]:
    """Opens none."""
    return [
        Input(given, _source(given, args, gpu if len(args.inputs) == 1 else None)) for given in args.inputs
    ]


def checked_inputs(args: Namespace, gpu: int | None) -> list[Input]:
    """Files are closed again, since there may be thousands. A lone camera may serve only one connection."""
    inputs, alone = inputs_of(args, gpu), len(args.inputs) == 1
    for item in inputs:
        # One camera that is down must not hold up the others, and a pipe can be read only once.
        if (item.source.live and not alone) or item.is_pipe:
            continue
        try:
            item.kept = item.source.live
            with contextlib.nullcontext() if item.kept else contextlib.closing(item.source):
                item.source.open()
            if not item.kept:
                item.source.audio = None  # it holds on to its closed file's decoders
            if alone and item.images and not item.is_folder and args.tile:  # too slow to decode twice
                check_header(item.images[0], Intake(large=True))
            elif alone and item.images and not item.is_folder:
                as_frames(item.images[0])
        except InputError as error:
            item.error = error
    return inputs


def report_unreadable(errors: Sequence[InputError], count: int) -> None:
    """Among `count` inputs. A bad one is an error at once only if there is no good one."""
    all_bad = len(errors) == count
    for error in errors[:-1] if all_bad else errors:
        log.warning("%s", error)
    if all_bad:
        raise errors[-1]


def _source(given: str, args: Namespace, gpu: int | None) -> Source:
    several = len(args.inputs) > 1
    return source_of(given, timeout=args.timeout, reconnect=args.reconnect, patient=several, gpu=gpu)
