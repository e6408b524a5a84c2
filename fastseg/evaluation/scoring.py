"""`evaluate`: files are decoded ahead of the model and scored behind it, and only sums are kept."""

import contextlib
import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

import numpy as np
from torch import Tensor, nn
from tqdm import tqdm

from fastseg.compiled import CompiledModel
from fastseg.compiler import compile
from fastseg.errors import InputError
from fastseg.evaluation.counting import Counts
from fastseg.evaluation.labels import Shown
from fastseg.evaluation.pairing import Dataset, Pair
from fastseg.evaluation.report import Report
from fastseg.evaluation.tasks import Prediction, Segmentation, Settings, Task, task_for
from fastseg.evaluation.worst import Worst, check_destination
from fastseg.images import Intake, as_frames
from fastseg.outputs.background import PICTURE_THREADS
from fastseg.outputs.classes import Classes
from fastseg.tiling import OVERLAP, tiling_of

T = TypeVar("T")
U = TypeVar("U")


class Sample(NamedTuple):
    path: str
    pixels: Tensor
    truth: np.ndarray
    predictions: Sequence[Prediction] = ()  # the compiled model's, and then eager's


def evaluate(
    model: CompiledModel | nn.Module,
    images: str | os.PathLike[str],
    labels: str | os.PathLike[str],
    *,
    ignore: int | None = None,
    task: Literal["segmentation", "saliency", "multi-label"] | None = None,
    threshold: float | None = None,
    eager: bool = True,
    worst: str | os.PathLike[str] | None = None,
    tile: int | tuple[int, int] | None = None,
    overlap: int = OVERLAP,
) -> Report:
    """The model's metrics on labelled images, as a dict that prints as tables.

    Args:
        model: A compiled model, or a module to compile with the defaults.
        images, labels: Folders whose files pair by stem, or single files. Flags can also be a CSV table.
        ignore: The label value that counts for nothing.
        task: By default, the one that the model's output suggests.
        eager: Whether to score the source model in PyTorch too, if it is at hand.
        worst: Where to write a picture of the frames with the most errors.
        threshold, tile, overlap: As for `segment`.
    """
    settings = Settings(task, ignore, threshold, tiling_of(tile, overlap))
    dataset = Dataset(images, labels)
    picture = None if worst is None else check_destination(worst, dataset)
    fast = model if isinstance(model, CompiledModel) else compile(model)
    return score(fast, dataset, settings, eager, picture)


def score(
    fast: CompiledModel,
    dataset: Dataset,
    settings: Settings,
    eager: bool,
    picture: Path | None,
    progress: bool = False,
) -> Report:
    intake = fast.intake(settings.tiling)
    task = _task(fast, dataset, settings, intake)
    worst = Worst(task.ignore, drawn=picture is not None) if isinstance(task, Segmentation) else None
    if picture and not worst:
        raise InputError("the picture of the worst frames is for segmentation and saliency, not multi-label")
    models = [fast, twin] if eager and (twin := fast.in_pytorch()) else [fast]
    totals: list[Counts] = [defaultdict(int) for _ in models]
    same = size = 0
    depth = 1 if settings.tiling else PICTURE_THREADS  # an image that needs tiles can take gigabytes
    with contextlib.ExitStack() as stack:
        pool = ThreadPoolExecutor(PICTURE_THREADS, "fastseg-eval")
        stack.callback(pool.shutdown, cancel_futures=True)
        bar = tqdm(total=len(dataset.pairs), unit="image", leave=False, disable=None if progress else True)
        stack.enter_context(bar)
        samples = _ahead(pool, depth, partial(_read, task, intake), dataset.pairs)
        predicted = map(partial(_predict, task, models), samples)
        for sample, counts, agreeing in _ahead(pool, depth, partial(_count, task), predicted):
            for total, frame in zip(totals, counts, strict=True):
                for key, value in frame.items():
                    total[key] += value
            mask = sample.predictions[0].mask
            same, size = same + agreeing, size + mask.size
            if worst:
                worst.offer(sample.path, counts[0], sample.pixels.numpy(), sample.truth, mask)
            bar.update()
    if not totals[0]["actual" if worst else "known"].any():
        raise InputError(f"there is nothing to score: all the labels hold only the ignored {settings.ignore}")
    own, *theirs = map(task.metrics, totals)
    report = Report(task=task.name, images=len(dataset.pairs), **own)
    report.update(eager=theirs[0] if theirs else None, agreement=same / size if theirs else None)
    if worst:
        report["worst"] = worst.records()
    if worst and picture:
        worst.draw(picture, task.names, fast.palette)
    return report


def _task(fast: CompiledModel, dataset: Dataset, settings: Settings, intake: Intake) -> Task:
    path = dataset.pairs[0].image
    height, width = settings.tiling.tile if settings.tiling else (None, None)
    pixels = as_frames(path, intake).pixels[0, :height, :width]
    with _naming(path):
        output = fast.outcome(pixels)
    return task_for(dataset, output, Classes(fast.classes), settings)


def _read(task: Task, intake: Intake, pair: Pair) -> Sample:
    pixels = as_frames(pair.image, intake).pixels[0]
    return Sample(pair.image, pixels, task.truth(pair.labels, Shown(pair.image, tuple(pixels.shape[:2]))))


def _predict(task: Task, models: Sequence[CompiledModel], sample: Sample) -> Sample:
    with _naming(sample.path):
        return sample._replace(predictions=[task.predict(model, sample.pixels) for model in models])


def _count(task: Task, sample: Sample) -> tuple[Sample, list[Counts], int]:
    """Also gives how much of the mask is the same as eager's."""
    own, *theirs = sample.predictions
    same = sum(int(np.count_nonzero(own.mask == other.mask)) for other in theirs)
    return sample, [task.count(sample.truth, prediction) for prediction in sample.predictions], same


def _ahead(pool: Executor, depth: int, work: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """`map`, in order, with `depth` more items under way. `Executor.map` would start them all."""
    waiting: deque[Future[U]] = deque()
    for item in items:
        waiting.append(pool.submit(work, item))
        if len(waiting) > depth:
            yield waiting.popleft().result()
    while waiting:
        yield waiting.popleft().result()


@contextlib.contextmanager
def _naming(path: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"cannot segment {path}: {error}") from error
