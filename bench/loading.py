"""Seconds from `load` of a saved PAN ResNet-34 to its first 512x512 mask, and for `fastseg run`, as JSON.

Each is measured in a new process, whose second run finds warm caches.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import fastseg

FRAME = np.zeros((512, 512, 3), np.uint8)


def first_mask(path: str) -> dict[str, float]:
    import torch  # noqa: F401 - a program has waited for this before it can call `load`

    start, cpu = time.perf_counter(), time.process_time()
    fast = fastseg.load(path)
    loaded = time.perf_counter()
    fast.segment(FRAME)
    return {
        "load": loaded - start,
        "first_mask": time.perf_counter() - start,
        "cpu": time.process_time() - cpu,
    }


def process(*arguments: str) -> tuple[str, dict[str, float]]:
    def cpu() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    start, before = time.perf_counter(), cpu()
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True)
    return done.stdout, {"wall": time.perf_counter() - start, "cpu": cpu() - before}


def main() -> dict[str, dict[str, float]]:
    import suite

    with tempfile.TemporaryDirectory() as folder:
        model, image = (str(Path(folder, name)) for name in ("pan.fastseg", "frame.png"))
        fastseg.compile(suite.build("pan-resnet34")).save(model)
        Image.fromarray(FRAME).save(image)
        cold, warm = (json.loads(process(__file__, model)[0]) for _ in range(2))
        return {
            "first": cold,
            "warm": warm,
            "run": process("-m", "fastseg", "run", image, "--model", model)[1],
        }


if __name__ == "__main__":
    print(json.dumps(first_mask(sys.argv[1]) if sys.argv[1:] else main()))
