"""The measures of salient object detection. Each is taken for each image, and then averaged.

pysodmetrics has the same definitions, but keeps every image's results, and pins old NumPy and OpenCV.
"""

import itertools

import numpy as np

from fastseg.evaluation.counting import Counts, Record, ratio

BETA_SQUARED = 0.3  # of the F-measure
STEPS = 256  # into which the AUC divides each of the F-measure's 256 levels
EPSILON = np.spacing(1.0)


def measure(truth: np.ndarray, probabilities: np.ndarray) -> Counts:
    """A truth above 1 is ignored."""
    inside, outside = probabilities[truth == 1], probabilities[truth == 0]
    if not (pixels := inside.size + outside.size):
        return {}
    positives, negatives = (
        np.bincount((values * (255 * STEPS)).astype(np.intp), minlength=256 * STEPS).astype(float)
        for values in (inside, outside)
    )
    error = (inside.size - inside.sum(dtype=float) + outside.sum(dtype=float)) / pixels
    counts = {"images": 1, "mae": error, "f": _f_curve(positives, negatives), "s": 1 - error}
    if not inside.size or not outside.size:
        return counts
    objects = (inside.size * _evenness(inside) + outside.size * _evenness(1 - outside)) / pixels
    beaten = negatives.cumsum() - negatives / 2  # a tie counts half
    return counts | {
        "s": max(0, (objects + _regions(truth, probabilities) / pixels) / 2),
        "auc": (positives * beaten).sum() / inside.size / outside.size,
        "mixed": 1,
    }


def metrics(counts: Counts) -> Record:
    images, curve = counts["images"], np.asarray(counts["f"])
    return {
        "mae": ratio(counts["mae"], images),
        "max_f": ratio(curve.max(), images),
        "mean_f": ratio(curve.mean(), images),
        "s_measure": ratio(counts["s"], images),
        "auc": ratio(counts["auc"], counts["mixed"]),
    }


def _f_curve(positives: np.ndarray, negatives: np.ndarray) -> np.ndarray:
    """At each threshold, from 255/255 down to 0."""
    hits, alarms = (levels.reshape(256, STEPS).sum(1)[::-1].cumsum() for levels in (positives, negatives))
    return (1 + BETA_SQUARED) * hits / (BETA_SQUARED * hits[-1] + hits + alarms).clip(EPSILON)


def _evenness(values: np.ndarray) -> float:
    """The S-measure's object term: high for values that are all near 1."""
    mean, deviation = values.mean(dtype=float), values.std(ddof=1, dtype=float) if values.size > 1 else 0
    return float(2 * mean / (mean**2 + 1 + deviation))


def _regions(truth: np.ndarray, probabilities: np.ndarray) -> float:
    """Its region term: the similarity of the four parts around the object's centre, times their pixels."""
    masses = ((truth == 1).sum(axis) for axis in (1, 0))
    cuts = [round(np.average(np.arange(len(mass)), weights=mass)) + 1 for mass in masses]
    total = 0.0
    for part in itertools.product(*((slice(cut), slice(cut, None)) for cut in cuts)):
        if (known := truth[part] <= 1).any():
            x, y = (values[part][known].astype(float) for values in (probabilities, truth))
            total += x.size * _similarity(x, y)
    return total


def _similarity(x: np.ndarray, y: np.ndarray) -> float:
    (mean_x, mean_y), freedom = (x.mean(), y.mean()), max(x.size - 1, 1)
    x, y = x - mean_x, y - mean_y
    shared = 4 * mean_x * mean_y * (x * y).sum() / freedom
    spread = (mean_x**2 + mean_y**2) * (x * x + y * y).sum() / freedom
    return float(shared / (spread + EPSILON) if shared else not spread)
