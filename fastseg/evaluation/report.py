"""The result of an evaluation, and its tables."""

from collections.abc import Sequence
from typing import Any

from fastseg.evaluation.counting import Record
from fastseg.outputs.text import printable, table

TITLES = {
    "mae": "MAE",
    "max_f": "maximum F-measure",
    "mean_f": "mean F-measure",
    "s_measure": "S-measure",
    "auc": "AUC",
    "pixel_accuracy": "pixel accuracy",
    "mean_accuracy": "mean accuracy",
    "miou": "mIoU",
    "fwiou": "frequency-weighted IoU",
    "iou": "IoU",
    "accuracy": "accuracy",
    "precision": "precision",
    "recall": "recall",
}
FRACTIONS = ("mae", "max_f", "mean_f", "s_measure", "auc")  # as papers print them


class Report(dict[str, Any]):
    """What `fastseg eval --json` prints. As a string, it is what `fastseg eval` prints."""

    def __str__(self) -> str:
        sides = [self, self["eager"]] if self["eager"] else [self]
        overall = [["", *["fastseg", "eager"][: len(sides)]]]
        overall += [[TITLES[key], *(_cell(side, key) for side in sides)] for key in TITLES if key in self]
        parts = [
            [f"{self['task']}, {self['images']} image{'s' * (self['images'] != 1)}"],
            table(overall, [0]),
        ]
        if self["eager"]:
            # Rounded down, so that 100% means every one.
            share = int(self["agreement"] * 1e5) / 1e3
            parts[-1].append(f"{share:.3f}% of the predictions are the same as eager PyTorch's")
        if "labels" in self:
            parts.append(_itemised(sides, "labels", ["accuracy", "precision", "recall"], "positives"))
            note = "-: nothing to divide by, as the label is never predicted, or never true"
        else:
            parts.append(_itemised(sides, "classes", ["iou", "accuracy"], "pixels"))
            note = (
                "-: left out of the mean. A class has no accuracy if it is in no label, "
                "and no IoU if it is in no mask either, or is ignored."
            )
        if any(None in row.values() for side in sides for row in side.get("labels") or side["classes"]):
            parts[-1].append(note)
        if "worst" in self:
            rows = [[printable(row["image"]), _cell(row, "pixel_accuracy")] for row in self["worst"]]
            parts.append(table([["worst frames", TITLES["pixel_accuracy"]], *rows], [0]))
        return "\n\n".join(map("\n".join, parts))


def _itemised(sides: Sequence[Record], kind: str, keys: Sequence[str], size: str) -> list[str]:
    titles = (title for key in keys for title in [TITLES[key], "eager"][: len(sides)])
    rows = [["id", "name", size, *titles]]
    for versions in zip(*(side[kind] for side in sides), strict=True):
        own, cells = versions[0], (_cell(version, key) for key in keys for version in versions)
        rows.append([str(own["id"]), printable(own["name"]), f"{own[size]:,}", *cells])
    return table(rows, [1])


def _cell(record: Record, key: str) -> str:
    value = record[key]
    return "-" if value is None else f"{value:.4f}" if key in FRACTIONS else f"{value:.2%}"
