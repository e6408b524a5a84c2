"""Hands each result of a run to the outputs that were asked for."""

import contextlib
import logging
import math
import threading
import time
from argparse import Namespace
from collections.abc import Sequence

from fastseg.cli.destinations import Key, Places
from fastseg.cli.job import Job
from fastseg.cli.summary import Summary
from fastseg.errors import InputError
from fastseg.outputs.background import PICTURE_THREADS, Background
from fastseg.outputs.classes import Classes, per_label
from fastseg.outputs.names import folder_names
from fastseg.outputs.pictures import write_mask, write_overlay
from fastseg.outputs.stats import StatsWriter
from fastseg.outputs.window import Window
from fastseg.video.result import Result
from fastseg.video.stream import Stream

ROUNDING = 1e-9
SILENT_SECONDS = 2
log = logging.getLogger(__name__)


class Delivery:
    """One thread calls `take`, and another the rest."""

    def __init__(
        self,
        jobs: Sequence[Job],
        stream: Stream,
        args: Namespace,
        destinations: Places,
        classes: Classes,
        stats: StatsWriter | None,
        window: Window | None,
    ) -> None:
        self.summary = Summary()
        self._jobs, self._stream, self._args = jobs, stream, args
        self._destinations, self._classes, self._stats, self._window = destinations, classes, stats, window
        self._begun: dict[int, Job] = {}  # and not yet over, by place
        self._cameras = [job for job in jobs if job.source.live]
        self._duration = args.duration or math.inf
        self._deadline = time.monotonic() + self._duration
        self._pictures, self._lines = Background(PICTURE_THREADS), Background()
        self._labels: list[str] = []
        self._lock = threading.Lock()
        self._closed = False

    def take(self, result: Result) -> bool:
        """False for one that is past its input's limit."""
        job = self._jobs[result.source_index]
        with self._lock:
            if self._closed or job.limited:
                return False
            if not job.frames:
                self._finish_what_is_over()  # so that no more files are open than are being read
                self._begun[result.source_index], job.start = job, result.timestamp
                job.due_at = time.monotonic() + self._duration
            in_time = result.timestamp - job.start < self._duration * (1 - ROUNDING)
            if in_time:
                job.frames += 1
                self._write(job, result)
            if not in_time or job.frames == self._args.frames:
                job.limited = True
                job.source.stop()
            return in_time

    def tend(self) -> None:
        """What must happen even while no result comes."""
        with self._lock:
            self._finish_what_is_over()
            if time.monotonic() > self._deadline:
                for job in self._cameras:
                    # One that is down or silent has no timestamps to go by.
                    if job.source.error or time.monotonic() > job.due_at + SILENT_SECONDS:
                        job.source.stop()

    def finish(self, interrupted: bool) -> None:
        """Once the stream is closed. After an interruption, a file that is not whole gets no video."""
        with self._lock:
            self._finish_what_is_over()
            self._pictures.wait()
            self._lines.wait()
            for job in self._begun.values():
                if job.source.live or not interrupted:
                    job.finish()
                elif (job.input, None) in self._destinations.overlays and self._is_live():
                    log.warning("%s was not read to its end, so it has no video", job.source.name)
            if self._stats and not interrupted and not all(job.broken for job in self._jobs):
                self._stats.finish()

    def close(self) -> None:
        with self._lock, contextlib.ExitStack() as stack:
            self._closed = True
            for part in (self._stats, self._lines, self._pictures, *self._jobs):
                if part:
                    stack.callback(part.close)

    def _is_live(self) -> bool:
        return any(job.source.live for job in self._cameras)

    def _finish_what_is_over(self) -> None:
        for place, job in list(self._begun.items()):
            if job.is_over(self._stream, place):
                self._begun.pop(place).finish()
                if self._window:
                    self._window.retire(place)

    def _write(self, job: Job, result: Result) -> None:
        args, key = self._args, (job.input, result.path)
        if result.mask.ndim < 2 and (args.output is not None or args.masks is not None):
            flag = "--masks" if args.output is None else "-o"
            raise InputError(
                f"the model gives labels for the whole frame, so there is no mask to draw; leave out {flag}"
            )
        self.summary.add(result.latency)
        if self._window:
            self._window.offer(result, self._destinations.stems[key])
        if self._stats:
            self._lines.submit(self._stats.write, result, self._destinations.stems[key])
        if args.masks is not None:
            self._write_masks(key, result)
        if result.path and args.output is not None:
            self._pictures.submit(write_overlay, self._destinations.overlays[key], result)
        job.write(result)

    def _write_masks(self, key: Key, result: Result) -> None:
        mask, palette = result.mask, result.palette
        if not per_label(mask):
            self._pictures.submit(write_mask, self._destinations.mask(key, result.index), mask, palette)
            return
        self._labels = self._labels or folder_names(self._classes.names(len(mask), per_label=True))
        for index, label in enumerate(self._labels):
            colours = [(0, 0, 0), palette[index % len(palette)]]
            self._pictures.submit(
                write_mask, self._destinations.mask(key, result.index, label), mask[index], colours
            )
