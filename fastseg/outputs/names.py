"""Names that files can have."""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence

MAX_BYTES = 200  # of 255, which leaves room for a number and a suffix


def plain(text: str) -> str:
    """With nothing that a file system gives a meaning to."""
    return re.sub(r"[^\w. -]+", "-", text).strip("-. ") or "unnamed"


def frame_name(index: int) -> str:
    """Of a mask, within its video's folder."""
    return f"{index:06}.png"


def is_frame_name(name: str) -> bool:
    stem = name.removesuffix(".png")
    return stem.isdecimal() and name == frame_name(int(stem))


def folder_names(labels: Sequence[str]) -> list[str]:
    """Of the folders that hold a mask for each label."""
    return distinct([plain(label) for label in labels])


def distinct(names: Sequence[str]) -> list[str]:
    """Repeats get -2, -3 and so on. Case makes no difference, since it makes none on many disks."""
    names = [_shortened(name) for name in names]
    taken, seen, result = {name.casefold() for name in names}, set(), []
    numbers: defaultdict[str, itertools.count[int]] = defaultdict(lambda: itertools.count(2))
    for name in names:
        if name.casefold() in seen:
            numbered = (f"{name}-{number}" for number in numbers[name.casefold()])
            result.append(next(other for other in numbered if other.casefold() not in taken))
            taken.add(result[-1].casefold())
        else:
            result.append(name)
            seen.add(name.casefold())
    return result


def _shortened(name: str) -> str:
    while len(name.encode(errors="replace")) > MAX_BYTES:
        name = name[:-1]
    return name
