"""INT8 beside our own FP16, and beside torch.compile in FP16. Both are comparisons across precisions."""

import itertools
from argparse import Namespace
from functools import partial

import av
import parts
import suite
from parts import CLIP, DEVICE, Part
from suite import Case

import fastseg
from fastseg.bench.comparison import Record, compare

CALIBRATION_FRAMES = slice(5, 45, 10)  # not the first, which is the one that is timed


def across_precisions(case: Case, args: Namespace) -> Record:
    """The weights are random, so their masks are not held to an agreement."""
    work = parts.work_for(case)
    with av.open(CLIP) as video:
        chosen = list(itertools.islice(video.decode(video=0), CALIBRATION_FRAMES.stop))[CALIBRATION_FRAMES]
        frames = [frame.to_image().resize((case.width, case.height)) for frame in chosen]
    int8 = fastseg.compile(
        work.model,
        device=DEVICE,
        precision="int8",
        calibration=frames,
        min_agreement=0,
        strict=True,
        tune=args.tune,
    )
    peers = [name for name in args.peers if name == "torch.compile"]
    own, *others = compare(work, lambda: int8, peers, args.seconds, args.max_autotune)[0]["contenders"]
    if not own["agrees"]:
        raise fastseg.FastsegError(f"only {own['agreement']:.2%} of the INT8 mask is as in eager FP32")
    models = {"int8": int8, "auto": parts.compiled(work, args)}
    times = parts.medians({name: partial(fast.segment, work.frames) for name, fast in models.items()}, args)
    return {
        "ms": times,
        "agreement": own["agreement"],
        "over": {p["name"]: p["ratio"] for p in others if p["agrees"]},
    }


PARTS = {"int8": Part(across_precisions, suite.SUITE, "its targets compare INT8 with FP16")}
