"""`evaluate` on some images and on ten times as many, each in a new process, beside bare `segment`."""

import argparse
import itertools
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import av
import numpy as np
from costs import STREET, cheap, example, seconds
from PIL import Image

import fastseg

MODELS = {"example": example, "cheap": cheap}


def write(folder: Path, count: int, classes: int) -> None:
    """The example clip's labelled frames, and then links to them."""
    labels = np.load(STREET / "street-labels.npz")["labels"] % classes
    images, truths = folder / "images", folder / "labels"
    for part in (images, truths):
        part.mkdir()
    with av.open(STREET / "street.mp4") as video:
        frames = itertools.islice(video.decode(video=0), 0, None, 10)
        for index, frame in zip(range(count), frames, strict=False):
            frame.to_image().save(images / f"{index}.jpg", quality=90)
            Image.fromarray(labels[index]).save(truths / f"{index}.png")
    for index in range(len(labels), count):
        for part, suffix in [(images, "jpg"), (truths, "png")]:
            os.link(part / f"{index % len(labels)}.{suffix}", part / f"{index}.{suffix}")


def measure(name: str, folder: Path) -> None:
    """Once the model is built."""
    fast, paths = fastseg.compile(MODELS[name]()), list((folder / "images").iterdir())
    fast.segment(image := np.array(Image.open(paths[0])))
    wall, cpu = seconds(lambda: fastseg.evaluate(fast, folder / "images", folder / "labels", eager=False))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{name}, {len(paths)} images: {wall:.2f} s, {cpu:.2f} s of CPU, peak resident {peak:.0f} MiB")
    each = {
        "evaluate": np.array([wall, cpu]) / len(paths),
        "segment on a path": seconds(lambda: [fast.segment(path) for path in paths[:20]]) / len(paths[:20]),
        "segment on an array": seconds(lambda: [fast.segment(image) for _ in range(20)]) / 20,
    }
    for work, (wall, cpu) in each.items():
        print(f"  {work}: {1e3 * wall:.1f} ms an image, {1e3 * cpu:.1f} ms of CPU")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="example", help="cheap shows eval's own cost")
    parser.add_argument("--images", type=int, default=30)
    parser.add_argument("--folder", type=Path, help="only measure these files, in this process")
    args = parser.parse_args()
    if args.folder:
        return measure(args.model, args.folder)
    for count in (args.images, 10 * args.images):
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder), count, classes=11 if args.model == "example" else 8)
            subprocess.run([sys.executable, __file__, "--model", args.model, "--folder", folder], check=True)


if __name__ == "__main__":
    main()
