"""An output folder, with the record of what is complete in it.

Products are made in a folder of drafts, recorded, and only then moved in. A record counts only while its
products are as it says, so a kill between any two steps leaves an input either done or to be done.
"""

import contextlib
import json
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from fastseg import files
from fastseg.archive import products
from fastseg.archive.products import Product

STATE = ".fastseg"
JOURNAL = "done.jsonl"


class Record(NamedTuple):
    source: str  # the input's absolute path
    stamp: tuple[int, ...]
    settings: str
    products: tuple[Product, ...]


class Store:
    """Only one process at a time can have it open."""

    def __init__(self, folder: Path, state: Path) -> None:
        self.folder, self._state = folder, state
        # The workers of a run that was killed may still write, so no two runs share a folder of drafts.
        self.drafts = state / "drafts" / secrets.token_hex(8)
        self.records = _read(state / JOURNAL)

    def open(self, stack: contextlib.ExitStack, name: str) -> None:
        with files.reporting(name):
            self._state.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(FileLock(self._state / "lock", timeout=0))
            except Timeout:
                raise files.unwritable(name, "another run is writing there") from None
            shutil.rmtree(self.drafts.parent, ignore_errors=True)
            self.drafts.mkdir(parents=True)
            stack.callback(shutil.rmtree, self.drafts.parent, ignore_errors=True)
            # Written anew, without a line that a kill tore or that a later one replaced.
            self.records = _read(self._state / JOURNAL)
            with open(self.drafts / JOURNAL, "w") as journal:
                journal.writelines(_line(*entry) for entry in self.records.items())
            (self.drafts / JOURNAL).replace(self._state / JOURNAL)

    def paths(self) -> list[str]:
        made = (product for record in self.records.values() for product in record.products)
        return [os.path.join(self.folder, product.name) for product in made if product.is_in(self.folder)]

    def is_whole(self, record: Record) -> bool:
        return all(made.is_whole_in(self.folder) for made in record.products)

    def publish(self, key: str, record: Record, drafts: Mapping[str, Path]) -> None:
        """`drafts` has each of the record's products, by name. An earlier record must be discarded first."""
        for name, draft in drafts.items():
            products.check_room(self.folder / name, draft.is_dir())
        self._remove(drafts)  # or an older file of the same size could pass for the new one
        self._note(key, record)
        self.records[key] = record
        for name, draft in drafts.items():
            with files.reporting(self.folder / name):
                products.move(draft, self.folder / name)

    def discard(self, key: str, spared: Callable[[Path], bool]) -> None:
        if record := self.records.pop(key, None):
            ours = (made.name for made in record.products if made.is_in(self.folder))
            self._remove(name for name in ours if not spared(self.folder / name))
            self._note(key, None)

    def _remove(self, names: Iterable[str]) -> None:
        for name in names:
            with files.reporting(self.folder / name):
                products.remove(self.folder / name)

    def _note(self, key: str, record: Record | None) -> None:
        with files.reporting(self._state / JOURNAL), open(self._state / JOURNAL, "a") as journal:
            journal.write(_line(key, record))


def state_beside(path: Path) -> Path:
    return path.parent / f".{path.name}{STATE}"


def state_of(folder: Path) -> Path:
    """Beside it, so that it holds outputs alone. Inside, if drafts could not be moved in from there."""
    cut_off = folder.exists() and (os.path.ismount(folder) or not os.access(folder.parent, os.W_OK))
    return folder / STATE if cut_off or os.path.isdir(folder / STATE) else state_beside(folder)


def _line(key: str, record: Record | None) -> str:
    return json.dumps([key, record]) + "\n"


def _read(journal: Path) -> dict[str, Record]:
    records: dict[str, Record] = {}
    with (
        files.reporting(journal),
        contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError),
        open(journal, "rb") as lines,
    ):
        for line in lines:
            with contextlib.suppress(ValueError, TypeError):
                key, entry = json.loads(line)
                records.pop(key, None)
                source, stamp, settings, made = entry
                record = Record(source, tuple(stamp), settings, tuple(Product(*each) for each in made))
                if all(_lies_within(product.name) for product in record.products):
                    records[key] = record
    return records


def _lies_within(name: str) -> bool:
    """A record says what to delete, so a damaged one must not reach out of its folder."""
    return not os.path.isabs(name) and not {"", ".", ".."} & set(str.split(name, "/"))
