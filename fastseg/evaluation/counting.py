"""Counts that add up over frames, and the metrics of classes and labels that follow from their sums."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

Counts: TypeAlias = dict[str, Any]  # numbers and arrays
Record: TypeAlias = dict[str, Any]  # for JSON: None stands for what is not defined


def runs(*maps: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """The maps' values in each stretch where none changes, and its length. Masks have few of them."""
    rows = [ids.reshape(-1) for ids in maps]
    starts = np.zeros(len(rows[0]), bool)
    starts[0] = True
    for row in rows:
        starts[1:] |= row[1:] != row[:-1]
    places = np.flatnonzero(starts)
    return [row[places] for row in rows], np.diff(places, append=len(starts))


def count(truth: np.ndarray, mask: np.ndarray, classes: int, ignore: int | None) -> Counts:
    """The pixels of each class in the label, in the mask and in both."""
    (actual, predicted), lengths = runs(truth, mask)
    if ignore is not None:
        lengths[actual == ignore] = 0
        actual = np.where(lengths, actual, 0)
    return {
        "actual": np.bincount(actual, lengths, classes),
        "predicted": np.bincount(predicted, lengths, classes),
        "hits": np.bincount(actual, lengths * (actual == predicted), classes),
    }


def count_labels(truth: np.ndarray, masks: np.ndarray) -> Counts:
    """For each label, over pixels or over one flag. A truth above 1 is ignored."""
    rows = []
    for actual, predicted in zip(truth, masks != 0, strict=True):
        known = actual <= 1
        rows.append(
            list(map(np.count_nonzero, [known, actual == 1, predicted & known, predicted & (actual == 1)]))
        )
    return dict(zip(("known", "actual", "predicted", "hits"), np.array(rows).T, strict=True))


def class_metrics(counts: Counts, names: Sequence[str], ignore: int | None) -> Record:
    """An ignored class has no IoU. Predicting it is still a miss for the pixel's own class."""
    actual, hits = counts["actual"], counts["hits"]
    either = actual + counts["predicted"] - hits
    classes = [
        {
            "id": i,
            "name": name,
            "iou": None if i == ignore else ratio(hits[i], either[i]),
            "accuracy": ratio(hits[i], actual[i]),
            "pixels": int(actual[i]),
        }
        for i, name in enumerate(names)
    ]
    return {
        "pixel_accuracy": ratio(hits.sum(), actual.sum()),
        "mean_accuracy": _mean([row["accuracy"] for row in classes]),
        "miou": _mean([row["iou"] for row in classes]),
        "fwiou": ratio(np.sum(actual * hits / either.clip(1)), actual.sum()),
        "classes": classes,
    }


def label_metrics(counts: Counts, names: Sequence[str]) -> Record:
    """The overall figures pool the decisions of all the labels."""

    def metrics(known: int, actual: int, predicted: int, hits: int) -> Record:
        return {
            "accuracy": ratio(known - (actual - hits) - (predicted - hits), known),
            "precision": ratio(hits, predicted),
            "recall": ratio(hits, actual),
        }

    labels = [
        {"id": i, "name": name}
        | metrics(**{key: values[i] for key, values in counts.items()})
        | {"positives": int(counts["actual"][i])}
        for i, name in enumerate(names)
    ]
    return metrics(**{key: values.sum() for key, values in counts.items()}) | {"labels": labels}


def ratio(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None


def _mean(values: Sequence[Any]) -> float | None:
    defined = [value for value in values if value is not None]
    return ratio(sum(defined), len(defined))
