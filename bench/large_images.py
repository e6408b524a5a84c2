"""What tiles cost: a huge image through a very cheap model, and a moderate one through the example."""

import argparse
import os
import subprocess
import sys
import tempfile
import time

import costs
import numpy as np
import tifffile
from costs import HERE, seconds
from PIL import Image

import fastseg
from fastseg.bench.pictures import frames
from fastseg.ir import Shape


def scene(side: int) -> np.ndarray:
    patch, places = frames(Shape(1, 3, 1000, 1000))[0].numpy(), np.arange(side) % 1000
    return patch.take(places, 1).take(places, 0)


def api(args: argparse.Namespace) -> None:
    fast, image = fastseg.compile(costs.cheap()), scene(args.side)
    fast.segment(image[: 2 * args.tile, : 2 * args.tile], tile=args.tile)
    for side in (args.side // 2, args.side):
        wall, cpu = seconds(lambda side=side: fast.segment(image[:side, :side], tile=args.tile))
        print(f"segment, {side} x {side}: {wall:.1f} s, {cpu:.1f} s of CPU")


def write(args: argparse.Namespace) -> None:
    tifffile.imwrite("scene.tif", scene(args.side), tile=(512, 512))
    Image.fromarray(scene(args.side)).save("scene.jpg")


def example(args: argparse.Namespace) -> None:
    fast, image = fastseg.compile(costs.example()), scene(1408)
    tile = np.ascontiguousarray(image[:512, :512])
    calls = {
        "1408 x 1408, untiled": lambda: fast.segment(image),
        "the same, as nine tiles of 512": lambda: fast.segment(image, tile=512),
        "nine images of 512, without blending": lambda: [fast.segment(tile) for _ in range(9)],
    }
    for name, call in calls.items():
        wall, cpu = seconds(call, 4)
        print(f"{name}: {wall:.3f} s, {cpu:.3f} s of CPU")


def in_new_process(name: str, arguments: list[str], folder: str) -> None:
    """Its figures include imports and the build."""
    paths = os.pathsep.join([str(HERE), os.environ.get("PYTHONPATH", "")])
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, *arguments], cwd=folder, env=os.environ | {"PYTHONPATH": paths})
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{name} failed")
    wall, cpu, peak = time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**20
    print(f"[{name}] {wall:.1f} s, {cpu:.1f} s of CPU, peak resident {peak:.2f} GiB", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (api, example, write)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts, help="only this, in this process")
    parser.add_argument("--side", type=int, default=20_000)
    parser.add_argument("--tile", type=int, default=1024)
    args = parser.parse_args()
    if args.part:
        return parts[args.part](args)
    run = f"-m fastseg run --model costs:cheap --tile {args.tile} --masks mask.png"
    with tempfile.TemporaryDirectory() as folder:
        for name in parts:
            in_new_process(name, [str(HERE / "large_images.py"), name, *sys.argv[1:]], folder)
        for flags in ("scene.tif", "scene.jpg -o overlay.jpg"):
            in_new_process(f"run {flags}", f"{run} {flags}".split(), folder)


if __name__ == "__main__":
    main()
