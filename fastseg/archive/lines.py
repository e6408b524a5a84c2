"""The statistics of a whole archive, joined from those of each file."""

import contextlib
import json
import os
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastseg import files
from fastseg.archive.listing import Item
from fastseg.archive.store import Store
from fastseg.archive.task import product_name
from fastseg.outputs import stats
from fastseg.video.source import DEFAULT_RATE


class Lines:
    """In the order of the inputs, whichever run or worker made them. A file appears at `finish`."""

    def __init__(
        self, place: stats.Place, store: Store, items: Sequence[Item], to_do: Sequence[Item]
    ) -> None:
        self._place, self._store = place, store
        self._name = stats.name_of(place)
        self._waiting = deque(items)
        self._settled = {item: not item.error for item in set(items).difference(to_do)}
        self._draft = store.drafts / "all.jsonl"
        with files.reporting(self._name):
            self._file = stats.opened(self._draft if isinstance(place, Path) else place)
        self._catch_up()

    def settle(self, item: Item, done: bool) -> None:
        self._settled[item] = done
        self._catch_up()

    def finish(self) -> None:
        with files.reporting(self._name):
            self._file.close()
            if isinstance(self._place, Path):
                self._draft.replace(os.path.realpath(self._place))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()

    def _catch_up(self) -> None:
        with files.reporting(self._name):
            while self._waiting and self._waiting[0] in self._settled:
                if self._settled.pop(first := self._waiting.popleft()):
                    self._copy(first)
            self._file.flush()

    def _copy(self, item: Item) -> None:
        whereabouts = _whereabouts(item)
        with open(self._store.folder / product_name(item, "stats")) as lines:
            self._file.writelines(json.dumps(json.loads(line) | whereabouts) + "\n" for line in lines)


def _whereabouts(item: Item) -> dict[str, Any]:
    """What can change while the file does not. The images of a folder count as its frames."""
    fields: dict[str, Any] = {"source": item.path, **({"path": item.path} if item.is_image else {})}
    if item.place is not None:
        time = round(float(item.place / DEFAULT_RATE), 6)
        fields |= {"source": item.folder, "index": item.place, "timestamp": time}
    return fields
