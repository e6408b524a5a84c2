"""Optional timing, on a clock that makes one tile the fastest."""

import json

import pytest
import torch
from support import eager, error
from torch import nn

from fastseg import CompiledModel, Preprocess, tuning
from fastseg.runner import Options


@pytest.fixture
def tune(monkeypatch, tmp_path):
    """Compiles with `tune=True`, and gives the rank of each convolution's tile and how often it timed."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "my cache"))
    model, x = nn.Sequential(nn.Conv2d(128, 128, 1), nn.Conv2d(128, 72, 1)), torch.randn(1, 128, 3, 4)

    def ranks(engine):
        tasks = [task for task in engine.plan.tasks if task.node.convolutions]
        return [list(task.backend.tiles(task.node)).index(task.backend.tile(task.node)) for task in tasks]

    def run(target, tune=True):
        timings = []

        def seconds(engine):
            timings.append(1 + (ranks(engine)[0] != 1))  # the second layer's tile makes no difference
            return timings[-1]

        monkeypatch.setattr(tuning, "seconds", seconds)
        fast = CompiledModel(model, Options(target, "auto", "auto", True, tune), Preprocess(), None)
        assert error(fast(x), eager(model, x)) < 3e-3
        return ranks(fast.engine(x)), len(timings)

    return run


@pytest.mark.parametrize("kernels", ["gpu", "hopper"])
def test_the_fastest_tile_is_used_and_remembered(kernels, tune, request):
    target = request.getfixturevalue(kernels)
    ranks, timings = tune(target)
    assert ranks == [1, 0] and timings
    assert tune(target) == ([1, 0], 0)
    assert tune(target, tune=False) == ([0, 0], 0)


@pytest.mark.parametrize("text", ["", "[1]", '{"a": 1}', "\xff"])
def test_a_damaged_cache_is_replaced(text, tune, hopper):
    path = tuning._path(hopper.card)
    path.parent.mkdir(parents=True)
    path.write_text(text, "latin-1")
    assert tune(hopper)[0] == [1, 0]
    assert len(json.loads(path.read_text())) == 2


def test_a_cached_tile_that_the_layer_does_not_have_is_not_used(tune, hopper):
    tune(hopper)
    path = tuning._path(hopper.card)
    path.write_text(json.dumps(dict.fromkeys(json.loads(path.read_text()), (9, 9, 9))))
    assert tune(hopper)[0] == [0, 0]


def test_a_cache_that_cannot_be_written_costs_only_a_warning(tune, hopper, tmp_path, caplog):
    (tmp_path / "my cache").write_text("a file")
    assert tune(hopper)[0] == [1, 0]
    assert "cannot be kept" in caplog.text
