"""The parts that measure `stream`. A case's size is that of its video."""

import contextlib
import ctypes
import functools
import gc
import importlib.util
import itertools
import statistics
import tempfile
import threading
import time
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import av
import footage
import numpy as np
import parts
import torch
from parts import DEVICE, DTYPE, ON_GPU, Part
from suite import Case
from torch import Tensor, nn

import fastseg
from fastseg.bench import memory, peers
from fastseg.bench.comparison import Record, compare
from fastseg.bench.timing import LEAST_ROUNDS, measuring
from fastseg.ir import ops
from fastseg.video.source import Picture, Source

NETWORK_SIZE = (512, 512)
FILE_FRAMES = 1200 if ON_GPU else 60
CAMERAS = 32
WARM_UP_SECONDS, LIVE_SECONDS = 5, 60
PATIENCE_SECONDS = 300  # for every camera's first mask, which waits for kernels to compile
TURN_FRAMES = 10
SOAK_FRAMES, SOAK_STREAMS = 100_000, 100


def file(case: Case, args: Namespace) -> Record:
    """From opening the file to its last NumPy mask, beside the usual loop on the fastest peer."""
    if not importlib.util.find_spec("cv2"):
        return {"skipped": "it needs opencv-python-headless, of the `bench` extra"}
    work = parts.work_for(Case(case.model, *NETWORK_SIZE))
    race, _ = compare(work, partial(parts.compiled, work, args), args.peers, args.seconds, args.max_autotune)
    if not (right := [peer for peer in race["contenders"][1:] if peer["agrees"]]):
        return {"skipped": "it needs a peer that gives the right mask"}
    best = min(right, key=lambda peer: peer["median_ms"])
    setups = {setup.settings: setup for setup in peers.setups(best["name"], DEVICE, args.max_autotune)}
    fast, path = _compiled(case, args), _repeated(case, FILE_FRAMES)
    with measuring(DEVICE):
        peer = setups[best["settings"]].build(work.module(DTYPE), work.frames)
        loops = {
            "fastseg": lambda: (result.mask for result in fast.stream(path)),
            "usual": partial(_usual_loop, path, peer, work.frames),
        }
        own, usual = (next(loop()) for loop in loops.values())
        times = parts.medians(
            {name: partial(_drain, loop, FILE_FRAMES) for name, loop in loops.items()}, args
        )
    rates = {name: 1e3 * FILE_FRAMES / milliseconds for name, milliseconds in times.items()}
    return {"peer": best["name"], "agreement": float((own == usual).mean()), **rates}


def camera(case: Case, args: Namespace) -> Record:
    return _watch(_compiled(case, args), case, 1)


def cameras(case: Case, args: Namespace) -> Record:
    return _watch(_compiled(case, args), case, CAMERAS)


class _Decoded(Source):
    """Gives frames as a file does. Those of an iterable would be copied first."""

    def __init__(self, frames: list[av.VideoFrame]) -> None:
        super().__init__("decoded frames")
        self._frames = frames

    def pictures(self) -> Iterator[Picture]:
        return (Picture(frame, index / 30) for index, frame in enumerate(self._frames))


def around(case: Case, args: Namespace) -> Record:
    """Milliseconds a frame on the CPU: a stream of decoded frames, and in turn with it the network alone."""
    fast = _compiled(case, args, torch.device("cpu"))
    with av.open(_clip(case)) as video:
        frames = list(itertools.islice(video.decode(video=0), TURN_FRAMES))
    picture = frames[0].to_ndarray(format="rgb24")
    fast.segment(picture)  # leaves the picture as the engine's input
    engine = fast.engine(picture)

    def stream() -> float:
        return _seconds(partial(_drain, partial(fast.stream, _Decoded(frames)), len(frames)))

    def network() -> float:
        """Every launch runs, so that the network's values are real."""
        times = zip(engine.plan.tasks, map(_seconds, engine.launches), strict=True)
        return sum(t for task, t in times if not isinstance(task.node.op, ops.Normalise | ops.Mask))

    with torch.no_grad():
        _, *turns = [(stream(), sum(network() for _ in frames)) for _ in range(1 + 4 * LEAST_ROUNDS)]
    return {
        "network": 1e3 * statistics.median(alone for _, alone in turns) / len(frames),
        "added": statistics.median(whole / alone - 1 for whole, alone in turns),
    }


def soak(case: Case, args: Namespace) -> Record:
    """One long file, and then streams of a file or of a camera that are left after a few frames."""
    model = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.Conv2d(8, 4, 1))
    fast = fastseg.compile(model, device=DEVICE, strict=True)

    def visit(source: Path | str) -> None:
        with fast.stream(source) as results:
            deque(itertools.islice(results, 3), 0)

    # The file is longer than what is read of it, because its threads end with it.
    with fast.stream(_repeated(case, SOAK_FRAMES * 5 // 4 + 100)) as results:
        frames = _growth(results, SOAK_FRAMES)
    with footage.cameras(_clip(case), 1) as urls:
        streams = _growth(map(visit, itertools.cycle([_clip(case), *urls])), SOAK_STREAMS)
    return {f"{SOAK_FRAMES:,} frames": frames, f"{SOAK_STREAMS} opened and closed streams": streams}


FULL_HD = Case("pan-resnet18", 1080, 1920)
PARTS = {
    "file": Part(file, [FULL_HD]),
    "camera": Part(camera, [FULL_HD]),
    "cameras": Part(cameras, [FULL_HD], "a CPU cannot even decode them"),
    "around": Part(around, [FULL_HD]),
    "soak": Part(soak, [Case("tiny", 144, 256)]),
}


def _usual_loop(path: Path, peer: Callable[[], Tensor], peer_input: Tensor) -> Iterator[np.ndarray]:
    """At its cheapest: the peer also normalises and takes the argmax, and only class ids are enlarged."""
    import cv2

    capture = cv2.VideoCapture(str(path))
    while (frame := capture.read()[1]) is not None:
        small = cv2.cvtColor(cv2.resize(frame, NETWORK_SIZE[::-1]), cv2.COLOR_BGR2RGB)
        peer_input.copy_(torch.from_numpy(small))
        yield cv2.resize(peer()[0, 0].cpu().numpy(), frame.shape[1::-1], interpolation=cv2.INTER_NEAREST)


def _watch(fast: fastseg.CompiledModel, case: Case, count: int) -> Record:
    """Counts from a while after every camera's first mask. A reader that falls behind shows in the rate."""
    with footage.cameras(_clip(case), count) as urls, fast.stream(urls, drop=True) as results:
        watchdog = threading.Timer(PATIENCE_SECONDS + WARM_UP_SECONDS + LIVE_SECONDS, results.close)
        watchdog.daemon = True
        watchdog.start()
        for _ in results:
            if all(source.frames for source in results.status):
                break
        deque(_during(results, WARM_UP_SECONDS), 0)
        before, start = results.status, time.perf_counter()
        latencies = [result.latency for result in _during(results, LIVE_SECONDS)]
        after, seconds = results.status, time.perf_counter() - start
        watchdog.cancel()
    if seconds < LIVE_SECONDS:
        cause = next((source.error for source in after if source.error), "no error")
        raise fastseg.FastsegError(f"the cameras stopped, or did not all start ({cause})")
    sources = list(zip(before, after, strict=True))
    median, p99 = (1e3 * np.percentile(latencies, [50, 99])).tolist()
    return {
        "cameras": count,
        "results": len(latencies),
        "median_ms": median,
        "p99_ms": p99,
        "dropped": sum(last.dropped - first.dropped for first, last in sources),
        "slowest_fps": min(last.frames - first.frames for first, last in sources) / seconds,
    }


def _during(results: Iterable[fastseg.Result], seconds: float) -> Iterator[fastseg.Result]:
    end = time.perf_counter() + seconds
    for result in results:
        yield result
        if time.perf_counter() >= end:
            return


def _growth(steps: Iterator[object], count: int) -> Record:
    """Over `count` steps, after a tenth as many have filled the caches."""
    samples = []
    for length in (count // 10, count):
        _drain(partial(itertools.islice, steps, length), length)
        samples.append(_resident_kib_and_threads())
    (kib, threads), (later_kib, later_threads) = samples
    return {"resident_mib": (later_kib - kib) / 1024, "threads": later_threads - threads}


def _resident_kib_and_threads() -> tuple[int, int]:
    gc.collect()
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)  # pages that are free, and kept for reuse, are no leak
    return memory.process_status("VmRSS"), memory.process_status("Threads")


def _drain(start: Callable[[], Iterable[object]], expected: int) -> None:
    if (count := sum(1 for _ in start())) != expected:
        raise fastseg.FastsegError(f"{expected} frames gave {count} masks")


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _compiled(case: Case, args: Namespace, device: torch.device = DEVICE) -> fastseg.CompiledModel:
    model, preprocess = (
        parts.work_for(Case(case.model, *NETWORK_SIZE)).model,
        fastseg.Preprocess(NETWORK_SIZE),
    )
    return fastseg.compile(model, device=device, preprocess=preprocess, strict=True, tune=args.tune)


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory()


@functools.cache
def _clip(case: Case) -> Path:
    path = Path(_scratch().name, f"{case}.mp4")
    footage.encode(parts.CLIP, path, case.height, case.width)
    return path


def _repeated(case: Case, frames: int) -> Path:
    path = Path(_scratch().name, f"{case}-{frames}.mp4")
    footage.repeat(_clip(case), path, frames)
    return path
