"""One line of JSON for each frame."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any, TextIO, TypeAlias

from fastseg import files
from fastseg.outputs.classes import Classes
from fastseg.video.result import Result

Place: TypeAlias = Path | int  # a file, or the descriptor of standard output


def name_of(place: Place) -> Path | str:
    """To follow "cannot write"."""
    return place if isinstance(place, Path) else "to standard output"


def opened(place: Place, buffering: int = -1) -> TextIO:
    return open(place if isinstance(place, Path) else os.dup(place), "w", buffering)


class StatsWriter:
    """A file appears at `finish`, unless it is `live`. Each line goes out at once."""

    def __init__(self, place: Place, classes: Classes, live: bool) -> None:
        self._place, self._classes = place, classes
        self._name = name_of(place)
        self._draft = files.Draft(place) if isinstance(place, Path) and not live else None
        self._file: TextIO | None = None  # an older file stays until there is a line to write

    def write(self, result: Result, name: str) -> None:
        """`name` is that of the input's other outputs."""
        with files.reporting(self._name):
            if self._file is None:
                self._file = opened(self._draft.path if self._draft else self._place, buffering=1)
            self._file.write(json.dumps(self._record(result, name)) + "\n")

    def finish(self) -> None:
        if self._file:
            with files.reporting(self._name):
                self._file.close()
            if self._draft:
                self._draft.publish()

    def close(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):
                self._file.close()
        if self._draft:
            self._draft.close()

    def _record(self, result: Result, name: str) -> dict[str, Any]:
        record = {
            "source": result.source,
            "name": name,
            **({"path": result.path} if result.path else {}),
            "index": result.index,
            "timestamp": round(result.timestamp, 6),
            "wall_time": round(result.wall_time, 6),
            "dropped": result.dropped,
        }
        areas = self._classes.areas(result.mask)
        if result.mask.ndim < 2:
            return record | {"labels": [label for label, found in areas.items() if found]}
        height, width = result.mask.shape[-2:]
        return record | {"height": height, "width": width, "areas": areas}
