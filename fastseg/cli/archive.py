"""`fastseg run` over folders: file by file, so that it can resume and can spread over a cluster."""

import contextlib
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
from fastseg.cli.inputs import Input, report_unreadable
from fastseg.cli.signals import noting_signals
from fastseg.cli.tally import Tally
from fastseg.cli.worker import Worker
from fastseg.compiled import CompiledModel
from fastseg.errors import InputError
from fastseg.outputs.names import distinct
from fastseg.outputs.stats import Place
from fastseg.video.pipeline import FILES_AT_ONCE
from fastseg.video.source import DEFAULT_RATE

# Any other argument is taken to change the results. The model counts by its contents.
NO_BEARING = {"inputs", "output", "masks", "stats", "ray", "workers", "timeout", "reconnect", "drop"}
NO_BEARING |= {"model", "weights", "device", "strict", "tune"}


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
    stats_place: Place | None,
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
        crew, device, where = _crew(worker, stack)
        to_do = ledger.to_do(items, _settings(fast, args, device))
        tally, lines = Tally(items, to_do), None
        if stats_place is not None:
            lines = Lines(stats_place, ledger.stores["stats"], items, to_do)
            stack.callback(lines.close)

        interrupted = stack.enter_context(noting_signals())
        with tqdm(total=len(to_do), unit="file", leave=False, disable=None) as progress:
            for item, outcome in outcomes(crew, to_do, lambda: not interrupted()):
                if not outcome.error:
                    ledger.publish(item, outcome)
                if lines:
                    lines.settle(item, done=not outcome.error)
                tally.add(item, outcome)
                progress.update()
        if lines and not tally.left and (tally.done or tally.skipped):
            lines.finish()
        closing = tally.lines(where, [name for name in names.values() if name != "-"])
    print(closing, flush=True)
    tally.conclude()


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
    report_unreadable([InputError(item.error) for item in items if item.error], len(items))
    return items


def _crew(worker: Worker, stack: contextlib.ExitStack) -> tuple[Crew, str, str]:
    """Also the kind of its device, and where it is for the summary."""
    args = worker.args
    if not args.ray:
        # An image that needs tiles may take gigabytes.
        threads = stack.enter_context(Threads(worker, 1 if args.tile else FILES_AT_ONCE))
        stack.callback(setattr, worker, "stopped", True)
        return threads, worker.fast.device.type, str(worker.fast.target)
    ray = stack.enter_context(cluster.connected(args.ray))
    shares = Shares.of([n["Resources"] for n in ray.nodes() if n["Alive"]], args.device, args.workers)
    actors = Actors(ray, shares, worker, [str(folder) for folder in worker.folders.values()])
    return actors, shares.device, f"{shares.device} ({shares.workers} Ray worker{'s' * (shares.workers > 1)})"


def _settings(fast: CompiledModel, args: Namespace, device: str) -> str:
    model = Path(args.model) if fast.source_model is None else fast.source_model
    options = sorted((k, v) for k, v in vars(args).items() if k not in NO_BEARING and v is not None)
    scales, palette = fast.calibration and fast.calibration.scales, list(map(tuple, fast.palette))
    return fingerprint(model, options, device, scales, fast.preprocess, fast.classes, palette)
