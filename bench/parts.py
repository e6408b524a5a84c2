"""What the benchmark measures. Each part is a function from a case to plain data."""

import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import suite
import torch
from PIL import Image
from suite import Case

import fastseg
from fastseg.bench import memory, peers, pictures
from fastseg.bench.comparison import Record, compare
from fastseg.bench.timing import interleaved, measuring
from fastseg.bench.untrained import enliven
from fastseg.bench.work import Work
from fastseg.ir import Shape
from fastseg.models import Saliency
from fastseg.models.loading import load_model

STREET = Path(__file__).parent.parent / "examples" / "street"
CLIP = STREET / "street.mp4"
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
DTYPE = torch.float16 if ON_GPU else torch.float32
REPLAYS = 10_000


def frame_to_mask(case: Case, args: Namespace) -> Record:
    work = work_for(case)
    result, _ = compare(work, partial(compiled, work, args), args.peers, args.seconds, args.max_autotune)
    return {"model": case.model, "tuned": args.tune, **result}


def logits(case: Case, args: Namespace) -> Record:
    """`fast(x)` and torch.compile's network alone, on a tensor in the peer's precision and layout."""
    work = work_for(case)
    x, expected = work.to_input(work.frames).to(DTYPE), work.expected()
    torch.compiler.reset()
    with measuring(DEVICE):
        calls = {"fastseg": partial(compiled(work, args), x)}
        for setup in peers.setups("torch.compile", DEVICE, args.max_autotune):
            if not setup.last_resort:
                calls[setup.settings] = setup.build(work.network(DTYPE), x)
        for name, call in calls.items():
            if not expected.check(work.to_mask(call()), DTYPE)[1]:
                raise fastseg.FastsegError(f"the output of {name!r} is wrong")
    times = medians(calls, args)
    return {"fastseg": times.pop("fastseg"), "torch.compile": min(times.values())}


def saliency(case: Case, args: Namespace) -> Record:
    """The head alone, on the 13 maps of a VGG-16."""
    model = enliven(Saliency()).to(DEVICE, DTYPE, memory_format=torch.channels_last)
    fast = fastseg.compile(model.head, strict=True, tune=args.tune)
    with measuring(DEVICE):
        maps = model.features(torch.randn(case.batch, 3, case.height, case.width).to(DEVICE, DTYPE))
        calls = {"fastseg": partial(fast, maps), "eager": partial(model.head, maps)}
        torch.testing.assert_close(*(call() for call in calls.values()))
        taken = {name: memory.during(call, DEVICE) for name, call in calls.items()}
    taken["fastseg"] += fast.engine(maps).memory_bytes
    return {"ms": medians(calls, args), "bytes": taken}


def overheads(case: Case, args: Namespace) -> Record:
    work = work_for(case)
    checked, unchecked = compiled(work, args), compiled(work, args, precision="fp16")
    calls = {
        "auto": partial(checked.segment, work.frames),
        "fp16": partial(unchecked.segment, work.frames),
        "replay": checked.engine(work.frames).replay,
    }
    return medians(calls, args)


def from_host(case: Case, args: Namespace) -> Record:
    work = work_for(case)
    fast, frame = compiled(work, args), work.frames[0]
    frames = {"numpy": frame.cpu().numpy(), "device": frame}
    return medians({name: partial(fast.segment, frame) for name, frame in frames.items()}, args)


def repeats(case: Case, args: Namespace) -> Record:
    work = work_for(case)
    fast = compiled(work, args)
    first = fast.segment(work.frames)
    same = sum(torch.equal(fast.segment(work.frames), first) for _ in range(REPLAYS))
    return {"replays": REPLAYS, "different": REPLAYS - same}


def interfaces(case: Case, args: Namespace) -> Record:
    work = work_for(case)
    fast, network, eager = compiled(work, args), work.network(DTYPE), _eager_on_host(work)
    x, frames = work.to_input(work.frames).to(DTYPE), work.frames.cpu().numpy()
    return {
        "fast(x)": medians({"fastseg": partial(fast, x), "eager": partial(network, x)}, args),
        "NumPy to NumPy": medians(
            {"fastseg": partial(fast.segment, frames), "eager": partial(eager, frames)}, args
        ),
    }


def stream(case: Case, args: Namespace) -> Record:
    """The example clip from its file to NumPy masks, against a loop of PyAV and eager."""
    work = work_for(case)
    fast, eager = compiled(work, args), _eager_on_host(work)

    def usual_loop() -> list[np.ndarray]:
        with av.open(CLIP) as video:
            return [eager(frame.to_ndarray(format="rgb24")[None]) for frame in video.decode(video=0)]

    calls = {"fastseg": lambda: [result.mask for result in fast.stream(CLIP)], "eager": usual_loop}
    return {"stream": medians(calls, args)}


def startup(case: Case, args: Namespace) -> Record:
    """Seconds, in new processes."""
    with tempfile.TemporaryDirectory() as cache:
        script = partial(_python, str(Path(__file__).with_name("startup.py")), TRITON_CACHE_DIR=cache)
        runs = {cache: json.loads(script()) for cache in (("cold", "warm") if ON_GPU else ("warm",))}
    start = time.perf_counter()
    _python("-m", "fastseg", "--help")
    return {"help": time.perf_counter() - start, "sizes": runs}


def rehearse(case: Case) -> None:
    """Leaves a case's kernels in the caches on disk. Nothing that is timed here is kept."""
    from torch._inductor import config

    config.compile_threads = 1
    work = work_for(case)
    fastseg.compile(work.model, work.frames, device=DEVICE)
    with torch.no_grad():
        peers.torch_compile(work.module(DTYPE), work.frames, graph=False)


class Part(NamedTuple):
    measure: Callable[[Case, Namespace], Record]
    cases: Sequence[Case]
    needs_gpu: str | None = None  # and why


PAN, FCN = Case("pan-resnet34", 512, 512), Case("fcn-resnet50", 512, 512)
EXAMPLE_SIZES = [(128, 176), (720, 400), (240, 320, 8), (1088, 1920)]
PARTS = {
    "suite": Part(frame_to_mask, suite.SUITE),
    "sizes": Part(frame_to_mask, suite.OTHER_SIZES),
    "large": Part(frame_to_mask, [PAN._replace(height=2160, width=3840), PAN._replace(batch=8)]),
    "families": Part(frame_to_mask, suite.FAMILIES),
    "cpu": Part(frame_to_mask, [] if ON_GPU else suite.CPU_SIZES),
    "classes": Part(frame_to_mask, [Case("coarse-150-classes", 1080, 1920)]),
    "saliency": Part(saliency, [Case("saliency-head", 256, 256)]),
    "logits": Part(logits, [PAN]),
    "overheads": Part(overheads, [PAN, FCN], "a CPU has neither a CUDA graph nor an overflow check"),
    "host": Part(from_host, [PAN._replace(height=1080, width=1920)], "on a CPU no frame is uploaded"),
    "repeats": Part(repeats, [PAN, FCN], "it looks for races in the GPU kernels"),
    "interfaces": Part(interfaces, [Case("example", *size) for size in EXAMPLE_SIZES]),
    "stream": Part(stream, [Case("example", 352, 640)]),
    "startup": Part(startup, [PAN]),
}


@functools.cache
def _picture() -> Image.Image:
    with av.open(CLIP) as video:
        return next(video.decode(video=0)).to_image()


def work_for(case: Case) -> Work:
    trained = case.model == "example"
    model = load_model(str(STREET / "pan"))[0].eval() if trained else suite.build(case.model)
    frames = pictures.frames(Shape(case.batch, 3, case.height, case.width), _picture())
    work = Work(model, fastseg.Preprocess(), frames.to(DEVICE))
    if not trained:
        suite.centre(model.to(DEVICE), work.to_input(work.frames[:1]))
        model.cpu()
    return work


def compiled(work: Work, args: Namespace, precision: str = "auto") -> fastseg.CompiledModel:
    return fastseg.compile(work.model, device=DEVICE, precision=precision, strict=True, tune=args.tune)


def _eager_on_host(work: Work) -> Callable[[np.ndarray], np.ndarray]:
    module = work.module(DTYPE)
    return lambda frames: module(torch.from_numpy(frames).to(DEVICE)).cpu().numpy()


def medians(calls: Mapping[str, Callable[[], object]], args: Namespace) -> dict[str, float]:
    """In milliseconds."""
    with measuring(DEVICE):
        for call in calls.values():
            call()
        timed = interleaved(list(calls.values()), DEVICE, args.seconds)
    return {name: 1e3 * statistics.median(times) for name, times in zip(calls, timed, strict=True)}


def _python(*arguments: str, **variables: str) -> bytes:
    return subprocess.check_output([sys.executable, *arguments], env=os.environ | variables)
