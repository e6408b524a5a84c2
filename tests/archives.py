"""Folders of videos, and what a run makes of them."""

import json
from pathlib import Path

import torch
from PIL import Image
from support import picture, tiny_fcn
from videos import write_video

OUTPUTS = "-o {0}/out --masks {0}/masks --stats {0}/stats.jsonl"


def model(seed=0):
    torch.manual_seed(seed)
    return tiny_fcn()


def add(path, seed=0, frames=3):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if Path(path).suffix in (".png", ".jpg"):
        Image.fromarray(picture(32, 48, seed=seed)).save(path)
    else:
        write_video(path, [picture(32, 48, seed=seed + i % 3) for i in range(frames)])


def results(folder):
    """Every output's contents. Hidden files count too, apart from the records."""
    found = {}
    for path in sorted(Path(folder).rglob("*")):
        name = path.relative_to(folder).as_posix()
        if name == "stats.jsonl":
            found[name] = [json.loads(line) | {"wall_time": 0} for line in path.read_text().splitlines()]
        elif path.is_file() and (".fastseg/" not in name or "/drafts/" in name):
            found[name] = path.read_bytes()
    return found


def inodes(folder):
    """They tell a file that was left alone from one that was made again."""
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in Path(folder).rglob("*.png")}
