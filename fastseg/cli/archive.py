"""`fastseg run` over folders: file by file, so that it can resume and can spread over a cluster."""

import contextlib
import logging
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, get_args

from tqdm import tqdm

from fastseg.archive import cluster
from fastseg.archive.actors import Actors, Shares
from fastseg.archive.crew import Crew, Threads, outcomes
from fastseg.archive.fingerprint import fingerprint
from fastseg.archive.ledger import Ledger
from fastseg.archive.lines import Lines
from fastseg.archive.listing import Item, listed
from fastseg.archive.task import Kind
from fastseg.cli.delivery import ROUNDING
from fastseg.cli.destinations import check_folders
from fastseg.cli.inputs import Input
from fastseg.cli.signals import noting_signals
from fastseg.cli.summary import Summary
from fastseg.cli.worker import Worker
from fastseg.compiler import CompiledModel
from fastseg.errors import InputError
from fastseg.network import ModuleNetwork
from fastseg.outputs.names import distinct
from fastseg.video.pipeline import FILES_AT_ONCE
from fastseg.video.source import DEFAULT_RATE

# Any other argument is taken to change the results. The model counts by its contents.
NO_BEARING = {"inputs", "output", "masks", "stats", "ray", "workers", "timeout", "reconnect", "drop"}
NO_BEARING |= {"model", "weights", "device", "strict", "tune"}
MOST_NAMED = 5  # failures in the last line
log = logging.getLogger(__name__)


def is_archive(inputs: Sequence[Input], args: Namespace) -> bool:
    """Cameras, pipes and the window go by the clock, and cannot be taken up again."""
    replayable = not (args.show or args.drop or any(item.source.live or item.is_pipe for item in inputs))
    if args.ray and not replayable:
        raise InputError("--ray takes files and folders, and neither --show nor --drop")
    if args.ray and args.device not in (None, "cpu", "cuda"):
        raise InputError("with --ray, --device is cpu or cuda, since Ray chooses each worker's GPU")
    if args.workers and not args.ray:
        raise InputError("--workers needs --ray")
    return replayable and bool(args.ray or any(item.is_folder for item in inputs))


def run(
    inputs: Sequence[Input],
    args: Namespace,
    load: Callable[[Namespace], CompiledModel],
    reading: dict[str, Any],
    stats_place: Path | int | None,
) -> None:
    with contextlib.ExitStack() as stack:
        check_folders(args)
        names = {kind: getattr(args, kind) for kind in get_args(Kind) if getattr(args, kind) is not None}
        ledger = Ledger(names, stack)
        items = _items(inputs, args, ledger)
        ledger.check(items)
        if args.ray:
            cluster.check(args.ray, args.timeout)
        fast = load(Namespace(**vars(args) | {"device": "cpu"}) if args.ray else args)
        ledger.open()

        worker = Worker(fast, args, reading, {kind: store.drafts for kind, store in ledger.stores.items()})
        seen = [item.source.name for item in inputs if os.path.exists(item.source.name)]
        crew, device, where = _crew(worker, [*seen, *worker.folders.values()], stack)
        to_do = ledger.to_do(items, _settings(fast, args, device))
        failures = {item: item.error for item in items if item.error}
        lines = None
        if stats_place is not None:
            lines = stack.enter_context(contextlib.closing(Lines(stats_place, ledger.stores["stats"], items)))
            for item in set(items) - set(to_do):
                lines.settle(item, item not in failures)

        summary, skipped = Summary(), len(items) - len(to_do) - len(failures)
        done = dropped = 0
        interrupted = stack.enter_context(noting_signals())
        with tqdm(total=len(to_do), unit="file", leave=False, disable=None) as progress:
            for item, outcome in outcomes(crew, to_do, lambda: not interrupted()):
                if outcome.error:
                    failures[item] = outcome.error
                else:
                    ledger.publish(item, outcome)
                    summary.include(outcome.summary)
                    done, dropped = done + 1, dropped + outcome.dropped
                if lines:
                    lines.settle(item, not outcome.error)
                progress.update()
        left = len(items) - done - skipped - len(failures)
        if lines and not left and (done or skipped):
            lines.finish()

        written = [name for name in names.values() if name != "-" and done and not left]
        print(summary.line(where, dropped, written))
        counts = f"{done} done, {skipped} skipped, {len(failures)} failed" + f", {left} left" * bool(left)
        print(f"{len(items)} files: {counts}", flush=True)
        failed = [item for item in items if item in failures]
        for item in failed:
            print(f"failed: {failures[item]}", file=sys.stderr)
    if left:
        raise KeyboardInterrupt
    if failed:
        named = ", ".join(item.path for item in failed[:MOST_NAMED]) + ", ..." * (len(failed) > MOST_NAMED)
        raise InputError(f"{len(failed)} of {len(items)} files failed: {named}")


def _items(inputs: Sequence[Input], args: Namespace, ledger: Ledger) -> list[Item]:
    """A folder's images count as its frames, for --frames and --duration."""
    most = min(args.frames or sys.maxsize, (args.duration or sys.maxsize) * DEFAULT_RATE * (1 - ROUNDING))
    items: list[Item] = []
    for given, label in zip(inputs, distinct([given.label for given in inputs]), strict=True):
        path = Path(given.source.name)
        if not given.is_folder:
            items.append(Item.of(path, label))
        elif found := list(listed(path, "" if len(inputs) == 1 else f"{label}/", ledger.is_output)):
            items += [item for item in found if item.place is None or item.place < most]
        else:
            cause = f"cannot read the folder {path}: it has no image files or videos"
            items.append(Item(str(path), label, error=cause))
    errors = [item.error for item in items if item.error]
    for error in errors[:-1] if len(errors) == len(items) else errors:
        log.warning("%s", error)
    if len(errors) == len(items):
        raise InputError(errors[-1])
    return items


def _crew(worker: Worker, paths: Sequence[str | Path], stack: contextlib.ExitStack) -> tuple[Crew, str, str]:
    """Also the kind of its device, and where it is for the summary."""
    args = worker.args
    if not args.ray:
        # An image that needs tiles may take gigabytes.
        threads = stack.enter_context(Threads(worker, 1 if args.tile else FILES_AT_ONCE))
        stack.callback(setattr, worker, "stopped", True)
        return threads, worker.fast.device.type, str(worker.fast.target)
    ray = stack.enter_context(cluster.connected(args.ray))
    shares = Shares.of([n["Resources"] for n in ray.nodes() if n["Alive"]], args.device, args.workers)
    actors = Actors(ray, shares, worker, [os.path.abspath(path) for path in paths])
    return actors, shares.device, f"{shares.device} ({shares.workers} Ray worker{'s' * (shares.workers > 1)})"


def _settings(fast: CompiledModel, args: Namespace, device: str) -> str:
    network = fast._network
    model = network.model if isinstance(network, ModuleNetwork) else Path(args.model)
    options = sorted((k, v) for k, v in vars(args).items() if k not in NO_BEARING and v is not None)
    return fingerprint(model, options, device, fast.preprocess, fast.classes, list(map(tuple, fast.palette)))
