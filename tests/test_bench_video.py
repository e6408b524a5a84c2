"""The benchmark's video parts, on a small model and clip. No result depends on how long anything takes."""

import contextlib
import copy
import itertools
import json
import mmap
import threading
from functools import partial
from pathlib import Path

import av
import footage
import pytest
import run
import suite
import targets
import video
from torch import nn

import fastseg
from fastseg.bench import peers

CASE = suite.Case("tiny", 48, 64)
needs_proc = pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs /proc")


@pytest.fixture
def measure(monkeypatch):
    small = {"NETWORK_SIZE": (24, 32), "FILE_FRAMES": 3, "CAMERAS": 2, "TURN_FRAMES": 1, "LEAST_ROUNDS": 1}
    brief = {"WARM_UP_SECONDS": 0, "LIVE_SECONDS": 0.1, "SOAK_FRAMES": 130, "SOAK_STREAMS": 2}
    for name, value in (small | brief).items():
        monkeypatch.setattr(video, name, value)
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.Conv2d(8, 4, 1))
    monkeypatch.setattr(suite, "build", lambda _: copy.deepcopy(model))
    monkeypatch.setattr(peers, "setups", lambda *_: [peers.Setup("a stand-in", partial)])
    args = run.parser().parse_args(["--seconds", "0.01", "--peers", "eager"])
    return lambda name: json.loads(json.dumps(run.PARTS[name].measure(CASE, args)))


def verdicts(gpu, **records):
    measured = {name: {"a": record} for name, record in records.items()}
    figures = targets.figures({"machine": {"gpu": gpu}, "parts": measured})
    return [figure["met"] for figure in figures if figure["target"]]


def test_the_usual_loop_gives_nearly_our_mask(measure, monkeypatch):
    pytest.importorskip("cv2", reason="needs OpenCV, of the `bench` extra")
    monkeypatch.setattr(video, "NETWORK_SIZE", (CASE.height, CASE.width))
    record = measure("file")
    assert record["agreement"] > 0.8
    assert verdicts(False, file=record) == [None]


@pytest.mark.parametrize(
    ("name", "count"), [("cameras", 2), ("around", 1), pytest.param("soak", 4, marks=needs_proc)]
)
def test_each_part_gives_its_figures(name, count, measure):
    assert len(verdicts(True, **{name: measure(name)})) == count


def test_a_camera_without_frames_is_a_failure(measure, monkeypatch):
    monkeypatch.setattr(footage, "cameras", lambda *_: contextlib.nullcontext([iter([])]))
    monkeypatch.setattr(video, "LIVE_SECONDS", 1000)
    with pytest.raises(fastseg.FastsegError, match="did not all start"):
        measure("camera")


def test_a_clip_repeats_without_a_gap():
    with av.open(video._repeated(CASE, 130)) as file:
        times = [frame.time for frame in file.decode(video=0)]
    assert times == pytest.approx([index / 30 for index in range(130)])


@needs_proc
def test_a_leak_shows():
    held, done = [], threading.Event()

    def leak(_):
        held.append(mmap.mmap(-1, 2**21))
        held[-1].write(bytes(2**21))
        threading.Thread(target=done.wait, daemon=True).start()

    grown = video._growth(map(leak, itertools.count()), 20)
    done.set()
    assert verdicts(False, soak={"a": grown}) == [False, False]


def test_only_a_gpu_is_held_to_the_gpu_targets():
    live = {"cameras": 1, "results": 9, "median_ms": 0.5, "p99_ms": 1.0, "dropped": 0, "slowest_fps": 20}
    records = {
        "file": {"peer": "eager", "agreement": 0.9, "fastseg": 600, "usual": 200},
        "camera": live,
        "around": {"network": 100, "added": 0.11},
    }
    assert verdicts(True, **records) == [True, False, True, False, False]
    assert verdicts(False, **records) == [None, None, None, None, False]
