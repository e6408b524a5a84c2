"""The classes in a mask, by name."""

from collections.abc import Sequence

import numpy as np
import torch


class Classes:
    def __init__(self, names: Sequence[str] | None) -> None:
        self._names = tuple(names or ())

    def name(self, index: int, mask: np.ndarray) -> str:
        """The id itself, for a class without a name."""
        names = self._given(per_label(mask))
        return names[index] if index < len(names) else str(index)

    def names(self, count: int, per_label: bool) -> list[str]:
        """Of the first ids."""
        names = self._given(per_label)[:count]
        return [*names, *map(str, range(len(names), count))]

    def areas(self, mask: np.ndarray) -> dict[str, int]:
        """Of each class that has a name or is present. Classes of one name count as one."""
        areas = dict.fromkeys(self._given(per_label(mask)), 0)
        for index, area in present(mask).items():
            name = self.name(index, mask)
            areas[name] = areas.get(name, 0) + area
        return areas

    def _given(self, per_label: bool) -> tuple[str, ...]:
        """A model with one channel has one name, for the 1 in its mask."""
        return ("background", *self._names) if len(self._names) == 1 and not per_label else self._names


def per_label(mask: np.ndarray) -> bool:
    """Whether it holds a mask or a flag for each label, instead of class ids."""
    return mask.ndim in (1, 3)


def present(mask: np.ndarray) -> dict[int, int]:
    """The number of pixels of each id that has any."""
    if per_label(mask):
        counts = [np.count_nonzero(label) for label in mask]
    else:  # NumPy's bincount first widens every pixel to 64 bits
        counts = torch.from_numpy(mask.reshape(-1)).bincount().tolist()
    return {index: int(count) for index, count in enumerate(counts) if count}
