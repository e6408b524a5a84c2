"""Seconds to PAN ResNet-34's first mask, after imports, and then to the first mask of other sizes.

For cold caches on a GPU: TRITON_CACHE_DIR=$(mktemp -d) python bench/startup.py
"""

import time

import numpy as np
import suite

from fastseg import compile


def main() -> None:
    model = suite.build("pan-resnet34")
    start = time.perf_counter()
    fast = compile(model)
    for size in [(512, 512), (360, 480), (130, 130), (720, 1280)]:
        frame = np.zeros((*size, 3), np.uint8)
        fast.prepare(frame)
        built = time.perf_counter()
        fast.segment(frame)
        done = time.perf_counter()
        print(f"{size} on {fast.target}: built in {built - start:.3f} s, first mask at {done - start:.3f} s")
        start = time.perf_counter()


if __name__ == "__main__":
    main()
