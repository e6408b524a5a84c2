"""Labels of whole images: a table for all of them, or a text file for each."""

import contextlib
import csv
import itertools
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO

import numpy as np

from fastseg.errors import InputError, plain_cause
from fastseg.evaluation.labels import IGNORED

TABLE_SUFFIXES = (".csv", ".tsv")
WORDS = {"true": 1, "yes": 1, "false": 0, "no": 0}


class Table:
    """A header, then a row for each image: its name, and 0 or 1 for each label."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._codes: dict[str, int] = {}  # of the few ways in which cells are spelt
        self.rows: dict[str, tuple[int, bytes]] = {}  # each one's line, and its cells' codes
        with _text(path) as file:
            lines = _lines(file)
            header = next((cells for _, cells in lines if len(cells) > 1), [])  # past a title
            self.columns = header[1:]
            if not self.columns or not all(self.columns):
                raise InputError(f"{path} must start with a header that names each column: image,LABEL,LABEL")
            for line, (name, *cells) in lines:
                self._add(line, name, cells)
        if not self.rows:
            raise InputError(f"{path} has no rows below its header")

    def places(self, names: Sequence[str], named: bool) -> list[int]:
        """The column of each of the model's labels: by name or id, or in order for a model without names."""
        columns = [_folded(column) for column in self.columns]
        if len(columns) != len(names):
            raise InputError(
                f"{self._path} has {len(columns)} columns of flags, but the model has {len(names)} labels"
            )
        for keys in ([_folded(name) for name in names], [str(i) for i in range(len(names))]):
            if keys == columns:
                return list(range(len(names)))
            if sorted(set(keys)) == sorted(columns):
                return [columns.index(key) for key in keys]
        if not named:
            return list(range(len(names)))
        if absent := [name for name in names if _folded(name) not in columns]:
            raise InputError(f"{self._path} has no column for the model's label {absent[0]!r}")
        raise InputError(
            f"a label's name repeats, so the columns of {self._path} must be in the model's order"
        )

    def flags(self, name: str, ignore: int | None) -> np.ndarray:
        """In the order of the columns."""
        line, codes = self.rows[name]
        spellings = list(self._codes)
        values = {code: _flag(spellings[code], ignore) for code in set(codes)}
        for column, code in zip(self.columns, codes, strict=True):
            if values[code] is None:
                raise InputError(
                    f"line {line} of {self._path} has {spellings[code]!r} for {column!r}, not 0 or 1; "
                    "to leave a flag out, write a number there and give that as --ignore"
                )
        return np.array([values[code] for code in codes], np.uint8)

    def _add(self, line: int, name: str, cells: list[str]) -> None:
        place = f"line {line} of {self._path}"
        if len(cells) != len(self.columns):
            raise InputError(
                f"{place} has {len(cells)} flags, but the header names {len(self.columns)} labels"
            )
        if name in self.rows:
            raise InputError(
                f"{place} repeats the image {name!r} of line {self.rows[name][0]}; "
                "the first column must name each image once"
            )
        codes = [self._codes.setdefault(cell, len(self._codes)) for cell in cells]
        if len(self._codes) > 256:
            raise InputError(f"{self._path} holds too many different values for flags, which are 0 or 1")
        self.rows[name] = line, bytes(codes)


def listed_flags(path: str, names: Sequence[str]) -> np.ndarray:
    """From a file with a line for each label that applies: its name or its id."""
    keys, flags = np.array([_folded(name) for name in names]), np.zeros(len(names), np.uint8)
    with _text(path) as file:
        for number, line in enumerate(map(str.strip, file), 1):
            if line and (found := keys == _folded(line)).any():
                flags |= found
            elif line.isdecimal() and len(line) < 10 and int(line) < len(names):
                flags[int(line)] = 1
            elif line:
                raise InputError(
                    f"line {number} of {path} has {line[:60]!r}, but a line must hold one of the model's "
                    f"label names, or one id from 0 to {len(names) - 1}"
                )
    return flags


@contextlib.contextmanager
def _text(path: Path | str) -> Iterator[TextIO]:
    try:
        with open(path, encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeError as error:
        raise InputError(f"cannot read {path}: it is not UTF-8 text; save it as that") from error
    except (OSError, csv.Error) as error:
        raise InputError(f"cannot read {path}: {plain_cause(error)}") from error


def _lines(file: TextIO) -> Iterator[tuple[int, list[str]]]:
    """Without empty rows, or empty cells at a row's end. The separator is the commonest in the first rows."""
    start = list(itertools.islice(file, 10))
    delimiter = max(",;\t", key="".join(start).count)
    reader = csv.reader(itertools.chain(start, file), delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield reader.line_num, cells


def _flag(cell: str, ignore: int | None) -> int | None:
    try:
        number = float(WORDS.get(cell.lower(), cell))
    except ValueError:
        return None
    return IGNORED if number == ignore else int(number) if number in (0, 1) else None


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip().casefold())
