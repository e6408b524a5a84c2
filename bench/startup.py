"""Seconds to PAN ResNet-34's first mask, after imports, and then to that of other sizes, as JSON."""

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
        fast.segment(np.zeros((height, width, 3), np.uint8))
        seconds[f"{height}x{width}"] = time.perf_counter() - start
        start = time.perf_counter()
    print(json.dumps(seconds))


if __name__ == "__main__":
    main()
