"""How each file of an archive ended, and the lines with which its run closes."""

import sys
from collections.abc import Sequence

from fastseg.archive.listing import Item
from fastseg.archive.task import Outcome
from fastseg.cli.summary import Summary
from fastseg.errors import InputError

MOST_NAMED = 5  # failures in the last line


class Tally:
    def __init__(self, items: Sequence[Item], to_do: Sequence[Item]) -> None:
        self._items, self._summary = items, Summary()
        self._failures = {item: item.error for item in items if item.error}
        self.left, self.skipped = len(to_do), len(items) - len(to_do) - len(self._failures)
        self.done = self._dropped = 0

    def add(self, item: Item, outcome: Outcome) -> None:
        self.left -= 1
        if outcome.error:
            self._failures[item] = outcome.error
        else:
            self._summary.include(outcome.summary)
            self.done, self._dropped = self.done + 1, self._dropped + outcome.dropped

    def lines(self, device: str, outputs: list[str]) -> str:
        frames = self._summary.line(device, self._dropped, outputs if self.done and not self.left else [])
        counts = f"{self.done} done, {self.skipped} skipped, {len(self._failures)} failed"
        return f"{frames}\n{len(self._items)} files: {counts}" + (f", {self.left} left" if self.left else "")

    def conclude(self) -> None:
        """Lists the failures, and raises unless every file is done."""
        failed = [item for item in self._items if item in self._failures]
        for item in failed:
            print(f"failed: {self._failures[item]}", file=sys.stderr)
        if self.left:
            raise KeyboardInterrupt
        if failed:
            named = [item.path for item in failed[:MOST_NAMED]] + ["..."] * (len(failed) > MOST_NAMED)
            raise InputError(f"{len(failed)} of {len(self._items)} files failed: {', '.join(named)}")
