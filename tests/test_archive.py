"""`fastseg run` over folders: names, resuming, and failures."""

import importlib.util
import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest
import torch
from archives import OUTPUTS, add, inodes, model, results
from cameras import free_port, wait_until
from PIL import Image
from support import ROOT, Net
from torch import nn

import fastseg
from fastseg.archive import crew, products
from fastseg.archive.actors import Shares
from fastseg.archive.fingerprint import fingerprint
from fastseg.archive.ledger import Ledger
from fastseg.archive.listing import Item
from fastseg.archive.store import Store
from fastseg.archive.task import Outcome
from fastseg.cli import main

A, B = f"in {OUTPUTS.format('a')}", f"in {OUTPUTS.format('b')}"


@pytest.fixture(scope="module")
def tiny():
    return fastseg.compile(model())


@pytest.fixture(scope="module")
def other():
    return fastseg.compile(model(seed=1))


@pytest.fixture
def run(tiny, tmp_path, monkeypatch, capsys):
    """Gives the status and the numbers of files done, skipped and failed."""
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["in/one.mp4", "in/one.jpg", "in/day/two.mkv", "in/day/x/three.png"]):
        add(name, seed)

    def run(arguments, fast=tiny):
        monkeypatch.setattr("fastseg.cli.run.compiled_model", lambda _: fast or pytest.fail("it loaded"))
        status = main(["run", *arguments.split()])
        run.out, run.err = capsys.readouterr()
        counts = re.search(r"files: (\d+) done, (\d+) skipped, (\d+) failed", run.out + run.err)
        return status, *map(int, counts.groups() if counts else ())

    return run


def test_sub_folders_are_mirrored_and_give_what_each_file_gives_alone(run):
    add("in/day.mov", frames=1)
    add("in/.hidden/no.png")
    Path("in/notes.txt").write_text("hello")
    Path("in/day/loop").symlink_to("..")
    assert run(A) == (0, 5, 0, 0)
    made = results("a")
    assert {name for name in made if name.startswith("out/")} == {
        f"out/{name}" for name in ("one.mp4", "one.jpg", "day-2.mp4", "day/two.mp4", "day/x/three.png")
    }
    assert [line["name"] for line in made["stats.jsonl"]] == [
        "one", "day-2", *["one"] * 3, *["day/two"] * 3, "day/x/three"
    ]  # fmt: skip
    os.mkdir("b")
    assert run(f"in/day/two.mkv {OUTPUTS.format('b')}") == (0,)
    alone = results("b")
    assert [line | {"name": "day/two"} for line in alone.pop("stats.jsonl")] == made["stats.jsonl"][5:8]
    assert len(alone) == 4
    assert all(made[name.replace("/", "/day/", 1)] == content for name, content in alone.items())


def test_a_folders_images_count_as_its_frames(run, tiny):
    for number in (10, 2, 1):
        add(f"photos/{number}.png", number)
    assert run("photos --frames 2 --stats s.jsonl") == (0, 2, 0, 0)
    lines = [json.loads(line) for line in Path("s.jsonl").read_text().splitlines()]
    assert [(line["source"], line["path"], line["index"], line["timestamp"]) for line in lines] == [
        (r.source, r.path, r.index, r.timestamp) for r in list(tiny.stream("photos"))[:2]
    ]


@pytest.mark.parametrize(
    ("change", "redone"),
    [
        (lambda: None, 0),
        (lambda: os.remove("a/stats.jsonl"), 0),
        (lambda: add("in/one.mp4", 7, frames=2), 1),
        (lambda: os.utime("in/one.jpg", (1, 1)), 1),
        (lambda: add("in/day/x/first.png"), 1),
        (lambda: os.remove("a/out/day/two.mp4"), 1),
        (lambda: os.remove("a/masks/one/000001.png"), 1),
        (lambda: os.truncate("a/masks/one/000001.png", 0), 1),
        (lambda: shutil.rmtree("a/masks"), 4),
        (lambda: Path("a/.out.fastseg/done.jsonl").write_bytes(b'\xff\n[1, 2]\n["output:one.mp4", ["'), 4),
    ],
)
def test_only_what_changed_is_done_again(change, redone, run):
    assert run(A) == (0, 4, 0, 0)
    change()
    (_, total, *_) = run(B)
    assert run(A) == (0, redone, total - redone, 0)
    assert results("a") == results("b")


@pytest.mark.parametrize("flags", ["--frames 2", "--max-fps 10", "--threshold 0.5", "--tile 24 --overlap 8"])
def test_another_option_replaces_everything(flags, run):
    run(A)
    assert run(f"{A} {flags}") == run(f"{B} {flags}") == (0, 4, 0, 0)
    assert results("a") == results("b")
    assert run(f"{A} {flags} --timeout 3") == (0, 0, 4, 0)


def test_two_models_never_mix(run, other, monkeypatch):
    run(A)
    before = results("a")
    assert run("in --masks a/masks", other) == (0, 4, 0, 0)
    assert results("a") != before
    assert run(A) == (0, 4, 0, 0)
    assert results("a") == before

    blind = fastseg.compile(nn.Conv2d(5, 2, 1))
    assert run(A, blind) == (1, 0, 0, 4)
    assert results("a") == before

    Path("in/one.jpg").write_text("hello")
    os.rename("in/one.mp4", "one.mp4")
    assert run("in --masks a/masks", other) == (1, 2, 0, 1)
    assert "a/masks also holds the outputs of 1 other inputs" in run.err
    assert sorted(os.listdir("a/masks")) == ["day", "one"]


def test_a_fingerprint_sees_weights_attributes_and_code(tmp_path, monkeypatch):
    changed, padded = model(), model()
    changed[3].weight.data[0, 0] += 1e-6
    padded[0].padding_mode = "reflect"
    prints = [fingerprint(m) for m in (model(), changed, padded)] + [fingerprint(model(), "fp16")]
    assert fingerprint(model()) == prints[0]
    monkeypatch.syspath_prepend(tmp_path)
    for body in ("x", "-x"):
        code = f"import torch\nclass Net(torch.nn.Module):\n def forward(self, x): return {body}"
        (tmp_path / "edited.py").write_text(code)
        monkeypatch.delitem(sys.modules, "edited", raising=False)
        prints.append(fingerprint(__import__("edited").Net()))
    assert len(set(prints)) == 6


def test_a_fingerprint_sees_an_exported_models_constants():
    def exported(shift):
        net = Net(lambda self, x: x + self.shift, shift=torch.tensor(shift))
        return fingerprint(torch.export.export(net, (torch.ones(2),)).module())

    assert exported([0.0, 1.0]) == exported([0.0, 1.0]) != exported([1.0, 0.0])


def test_broken_files_are_named_and_tried_again(run):
    add("in/cut.mkv", frames=50)
    whole = Path("in/cut.mkv").read_bytes()
    Path("in/cut.mkv").write_bytes(whole[: len(whole) // 2])
    Path("in/text.png").write_text("hello")
    Path("in/day/empty.mp4").touch()
    Path("in/gone.mp4").symlink_to("nowhere")
    os.mkfifo("in/pipe.mp4")
    assert run(A) == (1, 4, 0, 5)
    for name in ("cut.mkv", "text.png", "empty.mp4", "gone.mp4", "pipe.mp4"):
        assert len(re.findall(f"^fastseg: warning: .*{name}", run.err, re.M)) == 1
        assert name in run.err.splitlines()[-1]
    assert not re.search("cut|text|empty", str(results("a").keys()) + Path("a/stats.jsonl").read_text())
    Path("in/cut.mkv").write_bytes(whole)
    assert run(A) == (1, 1, 4, 4)


def mortal(function, steps):
    def step(*arguments):
        if next(steps, None) is None:
            raise KeyboardInterrupt
        function(*arguments)

    return step


def test_a_kill_between_any_two_steps_of_publishing(run, monkeypatch):
    shutil.rmtree("in/day")
    os.remove("in/one.jpg")
    run(A)
    add("in/one.mp4", 5, frames=2)
    run(B)
    shutil.copytree("a", "before")
    for last in itertools.count():
        shutil.rmtree("a")
        shutil.copytree("before", "a")
        steps = iter(range(last))
        with monkeypatch.context() as patch:
            for owner, name in ((products, "move"), (products, "remove"), (Store, "_note")):
                patch.setattr(owner, name, mortal(getattr(owner, name), steps))
            if run(A)[0] == 0:
                break
        assert run(A) == (0, 1, 0, 0)
        assert results("a") == results("b")
    assert last > 10


def test_ctrl_c_keeps_what_is_done(run, monkeypatch):
    add("in/long.mp4", frames=300)
    publish = Ledger.publish
    with monkeypatch.context() as patch:
        patch.setattr(Ledger, "publish", lambda *a: (publish(*a), os.kill(os.getpid(), signal.SIGINT)))
        assert run(A) == (130, 1, 0, 0)
    assert "4 left" in run.out
    assert not any(re.search("drafts|stats|long", name) for name in results("a"))
    assert run(A) == (0, 4, 1, 0)


def test_a_real_kill_and_a_second_run_at_once(run):
    for index in range(30):
        add(f"in/day/{index}.mp4", index, frames=8)
    command = [sys.executable, "-m", "fastseg", "run", *A.split(), "--model", "archives:model"]
    path = os.pathsep.join(map(str, (ROOT, ROOT / "tests")))
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": path}) as process:
        try:
            wait_until(lambda: Path("a/masks/day/5").exists() or process.poll() is not None, 150)
            process.send_signal(signal.SIGSTOP)
            assert run(A) == (1,)
            assert "cannot write a/out: another run is writing there" in run.err
        finally:
            process.kill()
    assert any("/drafts/" in name for name in results("a"))
    before = inodes("a/masks")
    status, done, skipped, _ = run(A)
    assert status == 0 and done and skipped >= 3 and done + skipped == 34
    assert len(before.items() - inodes("a/masks").items()) in (0, 1, 8)  # one file may have been half way in
    run(B)
    assert results("a") == results("b")


def test_outputs_among_the_inputs_are_no_inputs(run):
    os.remove("in/day/x/three.png")
    for flags in ("-o in/out", "--masks in/masks"):
        assert run(f"in {flags}") == (0, 3, 0, 0)
        assert run(f"in {flags}") == (0, 0, 3, 0)
    assert run("in --masks in") == (0, 3, 0, 0)
    assert run("in --masks in") == (0, 0, 3, 0)


def test_other_peoples_files_stay(run):
    Path("a/masks/one").mkdir(parents=True)
    for name in ("a/masks/one/notes.txt", "a/masks/one/000009.png", "a/masks/one/0000009.png", "a/precious"):
        Path(name).write_text("hello")
    run(A)
    assert set(os.listdir("a/masks/one")) == {
        "000000.png",
        "000001.png",
        "000002.png",
        "0000009.png",
        "notes.txt",
    }
    journal = Path("a/.masks.fastseg/done.jsonl")
    journal.write_text(journal.read_text().replace('["one.png", 1', '["../precious", 1'))
    assert run(A) == (0, 1, 3, 0)
    assert Path("a/precious").exists()


@pytest.mark.parametrize("made", ["a/out/day/two.mp4", "a/masks/one"])
def test_an_earlier_output_that_is_now_an_input_stays(made, run):
    run(A)
    os.symlink(made, "link" + Path(made).suffix)
    before = {name: content for name, content in results("a").items() if Path("a", name).is_relative_to(made)}
    assert run(f"in link{Path(made).suffix} {OUTPUTS.format('a')}")[0] == 0
    assert before and before.items() <= results("a").items()


def test_frames_that_inputs_link_to_are_not_replaced(run):
    add("m/one/000007.png")
    os.symlink("../m/one/000007.png", "in/seven.png")
    assert run("in --masks m", None) == (1,)
    assert "it is the input" in run.err


def test_a_file_that_has_taken_an_outputs_place_is_not_taken_for_it(run, other):
    run("in -o out --masks in/day")
    for path in ("in/day/one.png", "out/one.jpg"):
        add(path, seed=9)
    mine = Path("out/one.jpg").read_bytes()
    assert run("in --masks m") == (0, 5, 0, 0)
    Path("in/one.jpg").write_text("hello")
    assert run("in -o out", other) == (1, 4, 0, 1)
    assert Path("out/one.jpg").read_bytes() == mine


@pytest.mark.parametrize(("path", "flags"), [("m/one", ""), ("m/0/one", "--threshold 0.5")])
def test_a_file_does_not_make_way_for_a_videos_masks(path, flags, run):
    Path(path).parent.mkdir(parents=True)
    Path(path).write_text("hello")
    assert run(f"in --masks m {flags}") == (1,)
    assert "it is not a folder" in run.err
    assert Path(path).read_text() == "hello"


def test_a_mount_point_keeps_its_records_inside(run, monkeypatch):
    os.mkdir("disk")
    monkeypatch.setattr(os.path, "ismount", lambda path: Path(path).name == "disk")
    assert (run("in --masks disk"), run("in --masks disk")) == ((0, 4, 0, 0), (0, 0, 4, 0))
    assert sorted(os.listdir()) == ["disk", "in"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in --masks in/one.jpg/x", "not a folder"),
        ("in -o out.mp4", "need a folder"),
        ("in --stats in/one.mp4", "it is the input"),
        ("in --stats in/empty", "it is not a file"),
        ("in/empty", "has no image files or videos"),
        ("in --masks out --stats out", "two outputs"),
        ("in --workers 2", "needs --ray"),
        ("in --ray local --drop", "neither --show nor --drop"),
        ("in --ray local --device cuda:1", "cpu or cuda"),
        ("in --ray local", "`ray` extra"),
    ],
)
def test_mistakes_are_found_before_the_model_loads(arguments, message, run, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    os.mkdir("in/empty")
    assert run(arguments, None) == (1,)
    assert message in run.err
    assert os.listdir() == ["in"]


@pytest.mark.parametrize("address", [":secret@127.0.0.1:{}", "ray://127.0.0.1:{}?token=secret"])
def test_a_clusters_address_is_refused_without_its_password(address, run):
    if not importlib.util.find_spec("ray"):
        pytest.skip("needs Ray")
    assert run(f"in --ray {address.format(free_port())}", None) == (1,)
    assert "takes HOST:PORT" in run.err and "secret" not in run.err


def test_each_labels_masks_resume(run, tiny):
    assert run("in --masks m --threshold 0.5") == (0, 4, 0, 0)
    os.remove("m/3/day/x/three.png")
    assert run("in --masks m --threshold 0.5") == (0, 1, 3, 0)
    with Image.open("m/3/day/x/three.png") as mask:
        np.testing.assert_array_equal(mask, tiny.segment("in/day/x/three.png", threshold=0.5)[3])


class Mortals:
    """Workers that die on the files that say so."""

    size, deaths = 2, (ChildProcessError,)

    def __init__(self, lives, starts=True):
        self.lives, self.starts, self.hired, self.dead = lives, starts, itertools.count(), set()

    def hire(self):
        return next(self.hired), self._future(self.starts)

    def give(self, worker, item):
        assert worker not in self.dead
        self.lives[item.path] -= 1
        if self.lives[item.path] >= 0:
            self.dead.add(worker)
        return self._future(worker not in self.dead)

    def _future(self, lives):
        future = Future()
        future.set_result(Outcome()) if lives else future.set_exception(ChildProcessError("gone"))
        return future


def test_a_file_is_tried_on_three_workers():
    lives = {"fine": 0, "unlucky": 2, "poison": 10**9, "last": 0}
    ended = list(crew.outcomes(Mortals(lives), [Item(name, name) for name in lives], lambda: True))
    assert sorted((item.path, bool(outcome.error)) for item, outcome in ended) == [
        ("fine", False), ("last", False), ("poison", True), ("unlucky", False)
    ]  # fmt: skip
    assert lives["poison"] == 10**9 - 3
    with pytest.raises(fastseg.FastsegError, match="die as they start"):
        list(crew.outcomes(Mortals(lives, starts=False), [Item("fine", "fine")], lambda: True))


@pytest.mark.parametrize(
    ("nodes", "device", "workers", "shares"),
    [
        ([{"CPU": 2}], None, None, (1, 0, 2)),
        ([{"CPU": 2}], None, 2, (2, 0, 1)),
        ([{"CPU": 2}], None, 5, (5, 0, 0.3333)),
        ([{}, {"CPU": 16}, {"CPU": 6}], None, None, (5, 0, 4)),
        ([{"CPU": 4}, {"CPU": 30, "GPU": 4}], None, None, (4, 1, 7)),
        ([{"CPU": 16, "GPU": 2}], "cuda", 4, (4, 0.5, 4)),
        ([{"CPU": 16, "GPU": 2}], "cpu", None, (4, 0, 4)),
    ],
)
def test_workers_share_out_a_cluster(nodes, device, workers, shares):
    assert Shares.of(nodes, device, workers) == shares
