"""`fastseg run`."""

import contextlib
import sys
import threading
import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

from tqdm import tqdm

from fastseg.cli import archive
from fastseg.cli.delivery import Delivery
from fastseg.cli.destinations import Destinations
from fastseg.cli.inputs import Input, checked_inputs, inputs_of, report_unreadable
from fastseg.cli.job import Job
from fastseg.cli.model import compiled_model, tiling
from fastseg.cli.signals import noting_signals
from fastseg.cli.stdout import divert_at_exit, printing_to_stderr
from fastseg.compiled import CompiledModel
from fastseg.errors import InputError
from fastseg.outputs.classes import Classes
from fastseg.outputs.stats import Place, StatsWriter
from fastseg.outputs.window import Window
from fastseg.target import Target, default_device
from fastseg.video.stream import Stream

TICK_SECONDS = 1 / 30


def main(args: Namespace) -> None:
    with contextlib.ExitStack() as stack:
        stats_place: Place | None = None if args.stats is None else Path(args.stats)
        if args.stats == "-":
            stats_place = stack.enter_context(printing_to_stderr())
            stack.callback(divert_at_exit)

        # All is checked first, because a model can take seconds to load.
        tiles = asked._asdict() if (asked := tiling(args)) else {}
        reading = {"drop": args.drop, "max_fps": args.max_fps, "threshold": args.threshold, **tiles}
        if archive.is_archive(inputs := inputs_of(args, None), args):
            return archive.run(inputs, args, _model, reading, stats_place)
        window = stack.enter_context(contextlib.closing(Window())) if args.show else None
        gpu = Target.of(args.device or default_device()).device.index
        inputs = checked_inputs(args, gpu)
        stack.callback(inputs[0].source.close)
        errors, readable = [i.error for i in inputs if i.error], [i for i in inputs if not i.error]
        report_unreadable(errors, len(inputs))
        destinations = Destinations(inputs, args)
        fast = _model(args)

        classes = Classes(fast.classes)
        jobs = [Job(i, i.fresh_source(args, gpu), destinations.overlays.get((i, None))) for i in readable]
        sources = [job.source for job in jobs]
        interrupted = stack.enter_context(noting_signals())
        stream = stack.enter_context(fast.stream(sources, **reading))
        live = any(item.source.live for item in readable)
        stats = None if stats_place is None else StatsWriter(stats_place, classes, live)
        delivery = Delivery(jobs, stream, args, destinations, classes, stats, window)
        stack.callback(delivery.close)

        def goes_on() -> bool:
            return not interrupted() and (window is None or window.refresh(classes))

        delivered = _in_background(lambda: _deliver(stream, delivery, _expected_frames(readable, args)))
        while wait([delivered], TICK_SECONDS).not_done and goes_on():
            delivery.tend()
        stopped = not delivered.done()
        stream.close()
        failure = delivered.result() or _unraised_failure(jobs)
        delivery.finish(interrupted() and stopped)
        if interrupted() and stopped and not any(source.live for source in sources):
            raise KeyboardInterrupt
        if not all(job.broken for job in jobs) and (delivery.summary.frames or not failure):
            dropped = sum(status.dropped for status in stream.status)
            print(delivery.summary.line(fast.target, dropped, _written(jobs, args)), flush=True)
        if window and window.visible and not stopped and all(item.images for item in readable):
            while goes_on():  # a still picture would be gone before it is seen
                time.sleep(TICK_SECONDS)
        if failure := failure or next(iter(errors), None):
            raise failure


def _model(args: Namespace) -> CompiledModel:
    fast = compiled_model(args)
    print(f"preprocessing: {fast.preprocess}", file=sys.stderr)
    return fast


def _deliver(stream: Stream, delivery: Delivery, expected: int | None) -> InputError | None:
    """Returns the error of an input that failed."""
    with tqdm(total=expected, unit="frame", leave=False, disable=None) as progress:
        while True:
            try:
                result = next(stream)
            except StopIteration:
                return None
            except InputError as error:
                return error
            progress.update(delivery.take(result))


def _in_background(work: Callable[[], Any]) -> Future[Any]:
    """The main thread stays free for signals and the window. A second Ctrl-C need not wait for a daemon."""
    outcome: Future[Any] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="fastseg run", daemon=True).start()
    return outcome


def _unraised_failure(jobs: Sequence[Job]) -> InputError | None:
    """A stream that is closed raises nothing, and one of several cameras may never have connected."""
    failed = (job.source for job in jobs if job.source.state == "failed" or not job.frames)
    return next((InputError(source.error) for source in failed if source.error), None)


def _expected_frames(inputs: Sequence[Input], args: Namespace) -> int | None:
    counts = [item.source.expected_frames or 0 for item in inputs]
    if args.duration or args.max_fps or args.drop or not all(counts):
        return None
    return sum(min(count, args.frames or count) for count in counts)


def _written(jobs: Sequence[Job], args: Namespace) -> list[str]:
    if not any(job.frames for job in jobs):
        return []
    overlay = any(job.wrote_video or (job.input.images and job.frames) for job in jobs)
    return [name for name in (overlay and args.output, args.masks, args.stats) if name and name != "-"]
