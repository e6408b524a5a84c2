"""What each task asks of the labels and of the model, and how it scores them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from fastseg.compiled import CompiledModel
from fastseg.errors import InputError, check_choice
from fastseg.evaluation import counting, saliency
from fastseg.evaluation.counting import Counts, Record
from fastseg.evaluation.flags import listed_flags
from fastseg.evaluation.labels import IGNORED, Binary, Shown, class_ids
from fastseg.evaluation.pairing import Dataset
from fastseg.framing import check_threshold
from fastseg.outputs.classes import Classes
from fastseg.outputs.names import folder_names
from fastseg.probe import Outcome
from fastseg.tiling import Tiling


@dataclass(frozen=True)
class Settings:
    task: str | None = None
    ignore: int | None = None
    threshold: float | None = None
    tiling: Tiling | None = None

    def __post_init__(self) -> None:
        if self.task is not None:
            check_choice("task", self.task, tuple(TASKS))
        check_threshold(self.threshold)
        if isinstance(self.ignore, bool) or not isinstance(self.ignore, Integral | None):
            raise InputError(f"ignore must be a whole number, not {self.ignore!r}")


class Prediction(NamedTuple):
    mask: np.ndarray
    probabilities: np.ndarray | None = None


class Task(ABC):
    """One thread calls `predict`, and any may call `truth` and `count`."""

    name: str
    names: list[str]  # of the classes or labels

    def __init__(self, dataset: Dataset, output: Outcome, classes: Classes, settings: Settings) -> None:
        self._dataset, self._settings = dataset, settings
        self._channels, self._ending = channels_of(output), output.ending

    @abstractmethod
    def truth(self, labels: tuple[str, ...], image: Shown) -> np.ndarray: ...

    @abstractmethod
    def predict(self, model: CompiledModel, pixels: Tensor) -> Prediction: ...

    @abstractmethod
    def count(self, truth: np.ndarray, prediction: Prediction) -> Counts: ...

    @abstractmethod
    def metrics(self, counts: Counts) -> Record: ...

    def _segment(self, model: CompiledModel, pixels: Tensor, **options: Any) -> Tensor:
        tiling = self._settings.tiling
        return model.segment(pixels, **options, **(tiling._asdict() if tiling else {}))


class Segmentation(Task):
    name = "segmentation"

    def __init__(self, dataset: Dataset, output: Outcome, classes: Classes, settings: Settings) -> None:
        super().__init__(dataset, output, classes, settings)
        self._binary = Binary(settings.ignore) if self._channels == 1 else None
        self.names = classes.names(max(self._channels, 2), per_label=False)
        self.ignore = IGNORED if self._binary else settings.ignore  # as `truth` has it

    def truth(self, labels: tuple[str, ...], image: Shown) -> np.ndarray:
        if self._binary:
            return self._binary(labels[0], image)
        return class_ids(labels[0], image, self._channels, self.ignore)

    def predict(self, model: CompiledModel, pixels: Tensor) -> Prediction:
        if self._channels > 1 and self._ending == "sigmoid":  # `segment` would give a mask for each
            return Prediction(self._scores(model, pixels).max(0).indices.numpy())
        return Prediction(self._segment(model, pixels, threshold=self._settings.threshold).numpy())

    def count(self, truth: np.ndarray, prediction: Prediction) -> Counts:
        return counting.count(truth, prediction.mask, len(self.names), self.ignore)

    def metrics(self, counts: Counts) -> Record:
        return counting.class_metrics(counts, self.names, self._settings.ignore)

    def _scores(self, model: CompiledModel, pixels: Tensor) -> Tensor:
        """At the image's size, as `segment` resizes them for its mask."""
        scores = self._segment(model, pixels, output="scores")
        if scores.shape[1:] == pixels.shape[:2]:
            return scores
        return F.interpolate(scores[None], pixels.shape[:2], mode="bilinear")[0]


class Saliency(Segmentation):
    """Also scores the mask that the probabilities give."""

    name = "saliency"

    def __init__(self, dataset: Dataset, output: Outcome, classes: Classes, settings: Settings) -> None:
        super().__init__(dataset, output, classes, settings)
        self._binary, self.ignore = Binary(settings.ignore, soft=True), IGNORED

    def predict(self, model: CompiledModel, pixels: Tensor) -> Prediction:
        scores = self._scores(model, pixels)
        if self._ending == "log_softmax":
            scores = scores.exp()
        elif self._ending is None:
            scores = scores.sigmoid() if self._channels == 1 else scores.softmax(0)
        probabilities = scores[-1].numpy().clip(0, 1)
        if np.isnan(probabilities.max()):
            raise InputError("the model's output holds NaN")
        return Prediction((probabilities > (self._settings.threshold or 0.5)).view(np.uint8), probabilities)

    def count(self, truth: np.ndarray, prediction: Prediction) -> Counts:
        assert prediction.probabilities is not None
        return super().count(truth, prediction) | saliency.measure(truth, prediction.probabilities)

    def metrics(self, counts: Counts) -> Record:
        return saliency.metrics(counts) | super().metrics(counts)


class MultiLabel(Task):
    name = "multi-label"

    def __init__(self, dataset: Dataset, output: Outcome, classes: Classes, settings: Settings) -> None:
        super().__init__(dataset, output, classes, settings)
        self._binary = Binary(settings.ignore)
        self.names = classes.names(self._channels, per_label=True)
        self._places = list(range(self._channels))  # of the model's labels, among the dataset's
        if table := dataset.table:
            named = self.names != list(map(str, self._places))
            self._places = table.places(self.names, named)
            self.names = self.names if named else [table.columns[place] for place in self._places]
        elif dataset.folders:
            self._places = [dataset.place_of(folder) for folder in folder_names(self.names)]

    def truth(self, labels: tuple[str, ...], image: Shown) -> np.ndarray:
        if table := self._dataset.table:
            return table.flags(labels[0], self._settings.ignore)[self._places]
        if self._dataset.holds_flags:
            return listed_flags(labels[0], self.names)
        return np.stack([self._binary(labels[place], image) for place in self._places])

    def predict(self, model: CompiledModel, pixels: Tensor) -> Prediction:
        masks = self._segment(model, pixels, threshold=self._settings.threshold or 0.5).numpy()
        return Prediction(masks[None] if self._channels == 1 else masks)

    def count(self, truth: np.ndarray, prediction: Prediction) -> Counts:
        return counting.count_labels(truth, prediction.mask)

    def metrics(self, counts: Counts) -> Record:
        return counting.label_metrics(counts, self.names)


TASKS: dict[str, type[Task]] = {task.name: task for task in (Segmentation, Saliency, MultiLabel)}


def channels_of(output: Outcome) -> int:
    return 1 if len(output.shape) == 3 else output.shape[1]


def task_for(dataset: Dataset, output: Outcome, classes: Classes, settings: Settings) -> Task:
    """The one that was asked for, else the one that the model's output suggests. The labels must suit it."""
    channels, whole_image = channels_of(output), len(output.shape) == 2
    if whole_image != dataset.holds_flags:
        raise InputError(
            f"the model labels whole images, so {dataset.labels} must be a CSV table or hold .txt files"
            if whole_image
            else f"the model labels pixels, so {dataset.labels} must hold PNG files, not flags"
        )
    cuts = output.ending == "sigmoid" or settings.threshold is not None
    if whole_image or dataset.folders or (cuts and channels > 1):
        name = settings.task or "multi-label"
    else:
        name = settings.task or ("saliency" if output.ending == "sigmoid" else "segmentation")
    if name != "multi-label" and whole_image:
        raise InputError(f"the model labels whole images, so its task is multi-label, not {name}")
    if name != "multi-label" and dataset.folders:
        raise InputError(
            f"{name} takes one label for each image, but {dataset.labels} has a folder of them "
            f"in each of {', '.join(dataset.folders)}"
        )
    if name == "multi-label" and channels > 1 and not whole_image and not dataset.folders:
        raise InputError(
            f"the model gives a mask for each label, so {dataset.labels} needs a folder for each, as "
            "`fastseg run --masks` writes; to score each pixel's best class, give --task segmentation"
        )
    if name == "saliency" and channels > 2:
        raise InputError(f"saliency needs a model with one channel or two, but this one has {channels}")
    if name == "segmentation" and channels > 1 and settings.threshold is not None:
        raise InputError("segmentation takes each pixel's best class, so it has no use for a threshold")
    return TASKS[name](dataset, output, classes, settings)
