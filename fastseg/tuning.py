"""Optional timing of tiles. A tile is judged by the time of the whole graph, since launches overlap."""

import json
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from fastseg import files
from fastseg.backends import Timed
from fastseg.engine import Engine
from fastseg.target import Card

TILES_TO_TIME = 6
ROUNDS = 41
WINS = 28  # of the rounds; an equal tile gets so many by chance once in 70


def tuned(build: Callable[[Timed], Engine], card: Card) -> Engine:
    """Tries the likeliest tiles of each layer that has not been timed on this kind of card."""
    timed = _load(card)
    best = build(timed)
    untimed = {
        task.backend.layer(task.node): tiles
        for task in best.plan.tasks
        if len(tiles := task.backend.tiles(task.node)) > 1 and task.backend.layer(task.node) not in timed
    }
    found: dict[str, Sequence[int]] = {}
    for layer, tiles in untimed.items():
        found[layer] = tiles[0]
        for tile in tiles[1:TILES_TO_TIME]:
            trial = build({**timed, **found, layer: tile})
            if _is_faster(trial, best):
                best, found[layer] = trial, tile
    best.clear_flag()
    if found:
        _save(card, found)
    return best


def seconds(engine: Engine) -> float:
    start = time.perf_counter()
    engine.replay()
    torch.cuda.current_stream(engine.plan.target.device).synchronize()
    return time.perf_counter() - start


def _is_faster(trial: Engine, best: Engine) -> bool:
    """In turns, so that a drifting clock favours neither. Each runs twice, to warm the caches."""
    wins = sum(min(seconds(trial), seconds(trial)) < min(seconds(best), seconds(best)) for _ in range(ROUNDS))
    return wins >= WINS


def _path(card: Card) -> Path:
    name = re.sub(r"\W+", "-", f"{card.name} {card.multiprocessors}")
    return files.cache_folder() / f"{name}.json"


def _load(card: Card) -> dict[str, Sequence[int]]:
    """A damaged cache is an empty one."""
    try:
        return {layer: tuple(tile) for layer, tile in json.loads(_path(card).read_bytes()).items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}


def _save(card: Card, found: Timed) -> None:
    files.keep(_path(card), json.dumps({**_load(card), **found}, indent=0).encode(), "The timed tiles")
