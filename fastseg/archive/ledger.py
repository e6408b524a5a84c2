"""Which inputs are done, across all the outputs of a run."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from fastseg import files
from fastseg.archive import products
from fastseg.archive.listing import Item
from fastseg.archive.store import Record, Store, state_beside, state_of
from fastseg.archive.task import Kind, Outcome, product_name

log = logging.getLogger(__name__)


class Ledger:
    """Changes nothing before `open`. Each output has its own records, since other runs may share only it."""

    def __init__(self, names: Mapping[Kind, str], stack: contextlib.ExitStack) -> None:
        self._names, self._stack = names, stack
        self._places = {
            kind: Path(os.path.realpath(name)) for kind, name in names.items() if _is_path(kind, name)
        }
        folders = {place: Store(place, state_of(place)) for k, place in self._places.items() if k != "stats"}
        self.stores: dict[Kind, Store] = {
            kind: folders[place] for kind, place in self._places.items() if kind != "stats"
        }
        if "stats" in names:  # each input's lines are a product, in a folder of our own
            if "stats" in self._places:
                state = state_beside(self._places["stats"])
            elif folders:
                state = state_of(next(iter(folders))) / "stats"
            else:
                state = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fastseg-")))
            self.stores["stats"] = Store(state / "lines", state)
        self._made = {path for store in folders.values() for path in store.paths()}
        self._inputs: set[tuple[int, int] | None] = set()
        self._settings = ""
        self._outdated: list[tuple[Store, str]] = []

    def is_output(self, path: Path) -> bool:
        """Of this run or an earlier one, which may lie among the inputs. Ask of a folder before its files."""
        if str(path) in self._made or any(path == store.folder for store in self.stores.values()):
            return True
        if os.path.isdir(path):
            self._made.update(Store(path, state_of(path)).paths())
        return False

    def check(self, items: Sequence[Item]) -> None:
        """That no output lands on another or on an input, and that each can be written."""
        read = {item.path for item in items} | {item.folder for item in items}
        read |= {os.path.dirname(os.path.realpath(item.path)) for item in items if os.path.islink(item.path)}
        self._inputs, self._made = set(map(files.identity, read)) - {None}, set()
        claimed: set[str] = set()
        parents: set[str] = set()
        for kind, place in self._places.items():
            for item in [None] if kind == "stats" else (item for item in items if not item.error):
                path = os.path.join(place, product_name(item, kind)) if item else str(place)
                self._refuse_input(path)
                if item:
                    products.check_room(Path(path), for_folder=kind == "masks" and not item.is_image)
                if path.casefold() in claimed:
                    raise files.unwritable(path, "two outputs would have this name")
                claimed.add(path.casefold())
                parents.add(os.path.dirname(path))
        for parent in map(Path, parents):
            if clash := next((p for p in (parent, *parent.parents) if str(p).casefold() in claimed), None):
                raise files.unwritable(clash, "two outputs would have this name")
            there = next(p for p in (parent, *parent.parents) if os.path.lexists(p))
            if not (there.is_dir() and os.access(there, os.W_OK)):
                raise files.unwritable(there, "it is read-only" if there.is_dir() else "it is not a folder")
        if "stats" in self._places:
            files.check_replaceable(Path(self._names["stats"]))

    def open(self) -> None:
        for store, kind in {store: kind for kind, store in self.stores.items()}.items():
            store.open(self._stack, self._names[kind])

    def to_do(self, items: Sequence[Item], settings: str) -> list[Item]:
        """Also clears away what is out of date."""
        self._settings = settings
        readable = [item for item in items if not item.error]
        sources, any_current = {os.path.abspath(item.path) for item in readable}, False
        for kind, store in self.stores.items():
            wanted, foreign = {_key(item, kind): item for item in readable}, 0
            for key, record in list(store.records.items()):
                if not key.startswith(f"{kind}:"):
                    continue
                if key not in wanted and record.source not in sources:
                    foreign += record.settings != settings
                elif record.settings != settings:
                    self._outdated.append((store, key))
                elif key in wanted and self._describes(record, wanted[key]):
                    any_current = True
                else:
                    store.discard(key, self._is_input)
            if foreign and kind != "stats":
                log.warning(
                    "%s also holds the outputs of %d other inputs, from another model or other options",
                    self._names[kind],
                    foreign,
                )
        if self._outdated:
            log.warning("the model or its options have changed, so earlier outputs are replaced")
        if any_current:
            self._discard_outdated()
        return [item for item in readable if not self._is_done(item)]

    def publish(self, item: Item, outcome: Outcome) -> None:
        self._discard_outdated()  # not before a first success, so that a wrong model costs nothing
        for kind, store in self.stores.items():
            made = outcome.drafts.get(kind, {})
            for product in made:
                self._refuse_input(store.folder / product.name)
            record = Record(os.path.abspath(item.path), item.stamp or (), self._settings, tuple(made))
            store.discard(_key(item, kind), self._is_input)
            store.publish(_key(item, kind), record, {product.name: path for product, path in made.items()})

    def _is_done(self, item: Item) -> bool:
        return bool(self.stores) and all(
            (record := store.records.get(_key(item, kind)))
            and self._describes(record, item)
            and store.is_whole(record)
            for kind, store in self.stores.items()
        )

    def _describes(self, record: Record, item: Item) -> bool:
        return record[:3] == (os.path.abspath(item.path), item.stamp, self._settings)

    def _discard_outdated(self) -> None:
        while self._outdated:
            store, key = self._outdated.pop()
            store.discard(key, self._is_input)

    def _is_input(self, path: str | Path) -> bool:
        """Or the folder of one."""
        return files.identity(path) in self._inputs

    def _refuse_input(self, path: str | Path) -> None:
        if self._is_input(path):
            raise files.unwritable(path, "it is the input")


def _is_path(kind: Kind, name: str) -> bool:
    return (kind, name) != ("stats", "-")


def _key(item: Item, kind: Kind) -> str:
    return f"{kind}:{product_name(item, kind)}"
