"""Tables, and users' text within them."""

import unicodedata
from collections.abc import Container, Sequence


def table(rows: Sequence[Sequence[str]], left: Container[int]) -> list[str]:
    """The columns in `left` are aligned that way, and the others to the right."""
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]

    def padded(column: int, cell: str) -> str:
        space = " " * (widths[column] - _width(cell))
        return cell + space if column in left else space + cell

    return ["  ".join(padded(*entry) for entry in enumerate(row)).rstrip() for row in rows]


def printable(text: str) -> str:
    """Line breaks, a terminal's codes and undecodable bytes are spelt as in Python."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)
