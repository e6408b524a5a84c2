"""`fastseg run`."""

import contextlib
import statistics
import sys
import time
from argparse import Namespace
from array import array

from PIL import Image
from tqdm import tqdm

from fastseg.cli.model import compiled_model
from fastseg.errors import InputError
from fastseg.video.picture import Display
from fastseg.video.sources import source_of
from fastseg.video.writer import VideoWriter


def main(args: Namespace) -> None:
    with contextlib.ExitStack() as stack:
        # The files are checked first, because a model can take seconds to load.
        with contextlib.closing(source_of(args.video)) as source:
            source.open()
            writer = None if args.output is None else stack.enter_context(VideoWriter(args.output, source))
            first = Display().rgb(next(source.pictures()).content)
        fast = compiled_model(args)
        print(f"preprocessing: {fast.preprocess}", file=sys.stderr)
        mask = fast.segment(Image.fromarray(first))  # this also builds, outside the timing
        if writer and mask.ndim < 2:
            raise InputError(
                "the model gives labels for the whole frame, so there is no mask to draw; leave out -o"
            )
        latencies, start = array("f"), time.perf_counter()
        results = stack.enter_context(fast.stream(args.video))
        progress = tqdm(results, total=source.expected_frames, unit="frame", leave=False, disable=None)
        for result in stack.enter_context(progress):
            latencies.append(result.latency)
            if writer:
                writer.write(result.overlay(), result.timestamp)
    print(
        f"{len(latencies)} frames, {len(latencies) / (time.perf_counter() - start):.1f} frames/s, "
        f"median latency {1e3 * statistics.median(latencies):.2f} ms, on {fast.target}"
        + (f"; wrote {args.output}" if writer else "")
    )
