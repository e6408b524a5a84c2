"""Seconds to build PAN ResNet-34 and to get its first mask, after imports, for size after size, as JSON."""

import json
import time

import numpy as np
import suite

from fastseg import compile


def main() -> None:
    model, seconds = suite.build("pan-resnet34"), {}
    start = time.perf_counter()
    fast = compile(model)
    for height, width in [(512, 512), (360, 480), (130, 130), (720, 1280)]:
        frame = np.zeros((height, width, 3), np.uint8)
        fast.prepare(frame)
        built = time.perf_counter()
        fast.segment(frame)
        seconds[f"{height}x{width}"] = {"build": built - start, "first_mask": time.perf_counter() - start}
        start = time.perf_counter()
    print(json.dumps(seconds))


if __name__ == "__main__":
    main()
