"""`fastseg run` over several inputs, with each of its outputs."""

import json
import os
import re
import resource
import signal
import subprocess
import sys
import threading
from pathlib import Path
from time import sleep

import cameras
import numpy as np
import pytest
import torch
from cameras import HttpCamera, TcpCamera, number_of, wait_until
from PIL import Image
from support import picture, tiny_fcn
from test_writer import beeps, sound, write_beep
from torch import nn
from videos import noise, read_video, write_video

import fastseg
from fastseg.cli import main
from fastseg.cli.arguments import parser
from fastseg.cli.delivery import Delivery
from fastseg.cli.inputs import checked_inputs
from fastseg.cli.summary import Summary
from fastseg.outputs.background import Background
from fastseg.outputs.names import distinct


@pytest.fixture(scope="module")
def tiny():
    """Compiled once, since tracing takes longer than any of the runs."""
    torch.manual_seed(0)
    return fastseg.compile(tiny_fcn(), classes=["sky", "road", 'a "b"/{c}', "café", "road"])


@pytest.fixture
def run(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video("in.mp4", [picture(32, 48, seed=seed) for seed in range(5)])

    def run(arguments, fast=tiny):
        monkeypatch.setattr(
            "fastseg.cli.run.compiled_model", lambda _: fast or pytest.fail("the model loaded")
        )
        return main(["run", *arguments.split()])

    return run


@pytest.fixture
def at_result(monkeypatch):
    """Calls a function once, on the thread of the results, when a condition on the latest holds."""

    def install(condition, action):
        take, pending = Delivery.take, [action]

        def taking(self, result):
            taken = take(self, result)
            if pending and condition(result):
                pending.pop()()
            return taken

        monkeypatch.setattr(Delivery, "take", taking)

    return install


def save(path, seed=0):
    Path(path).parent.mkdir(exist_ok=True)
    Image.fromarray(picture(32, 48, seed=seed)).save(path)


def tree(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file())


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_every_output_of_a_video(run, tiny, capsys):
    assert run("in.mp4 -o out.mkv --masks masks --stats stats.jsonl") == 0
    assert capsys.readouterr().out.endswith("; wrote out.mkv, masks, stats.jsonl\n")
    assert tree("masks") == [f"in/{index:06}.png" for index in range(5)]
    written = zip(read_video("out.mkv"), lines("stats.jsonl"), tiny.stream("in.mp4"), strict=True)
    for (time, _), line, result in written:
        with Image.open(f"masks/in/{result.index:06}.png") as mask:
            np.testing.assert_array_equal(mask, result.mask)
            np.testing.assert_array_equal(mask.convert("RGB"), result.overlay(opacity=1))
        sky, road, odd, cafe, more_road = np.bincount(result.mask.ravel(), minlength=5)
        assert line["areas"] == {"sky": sky, "road": road + more_road, 'a "b"/{c}': odd, "café": cafe}
        assert (line["source"], line["index"], line["height"], line["width"]) == (
            "in.mp4",
            result.index,
            32,
            48,
        )
        assert time == pytest.approx(result.timestamp) == line["timestamp"]


def test_inputs_of_one_stem_get_outputs_of_their_own(run, tiny):
    images = ["in.png", "IN.jpg", "in-2.png", "photos/a.png", "photos/a.jpg", "photos/100%{d}.ppm"]
    for seed, name in enumerate(images):
        save(name, seed)
    assert run("in.mp4 in.png IN.jpg in-2.png photos -o new/out --masks masks --frames 3") == 0
    stems = ["in-3", "IN-4", "in-2", "photos/a-2", "photos/a", "photos/100%{d}"]
    suffixes = [".png", ".jpg", ".png", ".png", ".jpg", ".png"]
    assert tree("new/out") == sorted(["in.mp4", *map(str.__add__, stems, suffixes)])
    for name, stem in zip(images, stems, strict=True):
        with Image.open(f"masks/{stem}.png") as mask:
            np.testing.assert_array_equal(mask, tiny.segment(name))
    assert len(read_video("new/out/in.mp4")) == 3


def test_names_stay_distinct_when_they_are_shortened():
    assert distinct(["é" * 127 + "a", "é" * 127 + "b"]) == ["é" * 100, "é" * 100 + "-2"]


def test_one_image_gives_the_files_that_are_named(run, tiny):
    save("a.png")
    assert run("a.png -o out.png --masks mask.png") == 0
    with Image.open("out.png") as overlay, Image.open("mask.png") as mask:
        np.testing.assert_array_equal(mask, tiny.segment("a.png"))
        np.testing.assert_array_equal(overlay, fastseg.overlay(picture(32, 48), np.array(mask)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("photos -o photos", "it is the input"),
        ("photos --masks photos", "it is the input"),
        ("photos -o out --masks out", "two outputs"),
        ("photos/a.png -o out.mp4", "must end in .png"),
        ("text.png", "cannot read the image"),
        ("absent.png absent.mp4", "No such file"),
        ("tcp://127.0.0.1:{port}", "refused"),
    ],
)
def test_mistakes_are_found_before_the_model_loads(arguments, message, run, capsys):
    save("photos/a.png")
    Path("text.png").write_text("hello")
    assert run(arguments.format(port=cameras.free_port()), fast=None) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert tree(".") == ["in.mp4", "photos/a.png", "text.png"]


def test_a_frames_mask_does_not_overwrite_an_input(run, capsys):
    Path("masks").mkdir()
    save("masks/in/000002.png")
    before = Path("masks/in/000002.png").read_bytes()
    assert run("in.mp4 masks/in/000002.png --masks masks") == 1
    assert "it is the input" in capsys.readouterr().err
    assert Path("masks/in/000002.png").read_bytes() == before


def test_a_broken_input_costs_only_itself(run, capsys):
    whole = write_video(Path("cut.mkv"), noise(50)).read_bytes()
    Path("cut.mkv").write_bytes(whole[: len(whole) // 2])
    save("photos/b.png")
    Path("photos/a.png").write_text("hello")
    assert run("absent.mp4 cut.mkv photos in.mp4 -o out --stats stats.jsonl") == 1
    assert tree("out") == ["in.mp4", "photos/b.png"]
    assert len(read_video("out/in.mp4")) == 5
    assert {"in", "photos/b"} <= {line["name"] for line in lines("stats.jsonl")}
    out, err = capsys.readouterr()
    assert "frames/s" in out
    assert all(re.search(f"^fastseg: warning: .*{name}", err, re.M) for name in ("absent", "cut", "a.png"))


def test_open_files_and_threads_do_not_grow_with_the_inputs(run, at_result):
    names, held = [f"{index}.mp4" for index in range(40)], []
    for name in names:
        os.link("in.mp4", name)
    at_result(lambda _: held.append((len(os.listdir("/dev/fd")), threading.active_count())), None)
    assert run(f"{' '.join(names)} -o out") == 0
    assert (np.ptp(held, axis=0) < 20).all()
    assert [len(read_video(f"out/{name}")) for name in names] == [5] * 40


def test_checked_inputs_hold_no_decoders(run):
    write_beep("loud.mp4", "aac", with_video=True)
    inputs = checked_inputs(parser().parse_args(["run", "loud.mp4", "loud.mp4"]), None)
    assert [(item.error, item.source.audio) for item in inputs] == [(None, None)] * 2


@pytest.mark.parametrize(
    ("flags", "indices"),
    [("--frames 2", [0, 1]), ("--duration 0.12", [0, 1, 2]), ("--max-fps 12.5", [0, 2, 4])],
)
def test_limits(flags, indices, run):
    assert run(f"in.mp4 {flags} -o out.mp4 --stats stats.jsonl") == 0
    assert [line["index"] for line in lines("stats.jsonl")] == indices
    assert [time for time, _ in read_video("out.mp4")] == pytest.approx([index / 25 for index in indices])


def test_a_files_sound_is_copied_whole_and_cut_with_its_pictures(run):
    write_beep("loud.mp4", "aac", with_video=True)
    assert run("loud.mp4 -o out.mp4") == run("loud.mp4 -o short.mp4 --duration 0.5") == 0
    assert sound("out.mp4") == sound("loud.mp4")
    assert beeps("out.mp4") == pytest.approx([1], abs=0.005)
    assert 15 < len(sound("short.mp4")[1]) < 30


def test_a_mask_for_each_label(run, tiny):
    save("a.png")
    assert run("a.png --threshold 0.5 --masks masks --stats stats.jsonl") == 0
    expected = tiny.segment("a.png", threshold=0.5)
    for label, mask in zip(["sky", "road", "a -b-c", "café", "road-2"], expected, strict=True):
        with Image.open(f"masks/{label}/a.png") as written:
            np.testing.assert_array_equal(written, mask)
    assert lines("stats.jsonl")[0]["areas"]["café"] == expected[3].sum()


@pytest.mark.parametrize(("classes", "names", "name"), [(300, None, "299"), (1, ["cat"], "cat")])
def test_very_many_classes_and_one(classes, names, name, run):
    model = nn.Conv2d(3, classes, 1)
    model.bias.data[-1] = 100
    save("a.png")
    assert run("a.png --masks . --stats s.jsonl", None) == 1  # the mask would be a.png
    assert run("a.png --masks m.png --stats s.jsonl", fastseg.compile(model, classes=names)) == 0
    with Image.open("m.png") as mask:
        assert np.unique(mask).tolist() == [max(classes - 1, 1)]
    assert lines("s.jsonl")[0]["areas"][name] == 32 * 48


def test_a_classifier_has_labels_and_no_mask(run, capsys):
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))
    model[2].bias.data = torch.tensor([50.0, -50, 100])
    fast = fastseg.compile(model, classes=["a", "b", "c"])
    for flags, labels in (("", ["c"]), ("--threshold 0.5", ["a", "c"])):
        assert run(f"in.mp4 --stats stats.jsonl {flags}", fast) == 0
        assert [line["labels"] for line in lines("stats.jsonl")] == [labels] * 5
    assert run("in.mp4 -o out.mp4", fast) == 1
    assert "no mask to draw" in capsys.readouterr().err
    assert tree(".") == ["in.mp4", "stats.jsonl"]


@pytest.mark.parametrize("flags", ["-o old.mp4", "--stats old.mp4", "--masks masks"])
def test_a_disk_that_takes_no_more(flags, run, capsys):
    Path("old.mp4").write_text("precious")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        status = run(f"in.mp4 {flags}")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1
    assert re.search("error: cannot write .*: File too large\n$", capsys.readouterr().err)
    assert (tree("."), Path("old.mp4").read_text()) == (["in.mp4", "old.mp4"], "precious")


def test_an_interrupted_file_leaves_no_output(run, at_result):
    write_video("long.mp4", noise(500))
    Path("old.mp4").write_text("precious")
    at_result(lambda result: result.index > 2, lambda: os.kill(os.getpid(), signal.SIGTERM))
    assert run("long.mp4 --drop -o old.mp4 --stats stats.jsonl") == 130
    assert (tree("."), Path("old.mp4").read_text()) == (["in.mp4", "long.mp4", "old.mp4"], "precious")


def test_the_summary_has_the_median():
    summary = Summary()
    summary.add(9)
    sleep(0.01)
    for latency in (0.001, 0.00234567, 0.003, 0.001, 0.004):
        summary.add(latency)
    assert summary.line("cpu", 2, []).endswith("median latency 2.35 ms, on cpu; dropped 2")


def test_few_jobs_wait_for_a_slow_disk():
    background, disk, submitted = Background(), threading.Event(), []
    thread = threading.Thread(
        target=lambda: [submitted.append(background.submit(disk.wait)) for _ in range(50)]
    )
    thread.start()
    thread.join(0.2)
    waiting = len(submitted)
    disk.set()
    thread.join()
    background.close()
    assert waiting < 10


def test_a_mistyped_command_does_not_repeat_a_password(capsys):
    with pytest.raises(SystemExit):
        main(["run", "in.mp4", "-o", "out", "rtsp://user:secret@127.0.0.1/1"])
    assert "secret" not in capsys.readouterr().err


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_live_run_cleanly(ending, run, at_result, capsys):
    seen = []
    at_result(lambda result: seen.append(result) or len(seen) == 10, lambda: os.kill(os.getpid(), ending))
    with TcpCamera(audio=True) as camera:
        assert run(f"{camera.url} -o out.mp4 --stats stats.jsonl") == 0
        wait_until(lambda: camera.viewers == 0)
    frames = int(capsys.readouterr().out.split()[0])
    assert len(read_video("out.mp4")) == len(lines("stats.jsonl")) == frames >= 10
    assert sound("out.mp4")[0] == "aac"


def test_a_signal_keeps_whole_files_and_reports_broken_ones(run, at_result, capsys, caplog):
    whole = write_video(Path("cut.mkv"), noise(50)).read_bytes()
    Path("cut.mkv").write_bytes(whole[: len(whole) // 2])
    write_video("long.mp4", noise(1500))
    at_result(
        lambda r: r.source == "long.mp4" and Path("out/in.mp4").exists() and "cut short" in caplog.text,
        lambda: os.kill(os.getpid(), signal.SIGINT),
    )
    with TcpCamera() as camera:
        assert run(f"{camera.url} in.mp4 cut.mkv long.mp4 --drop -o out") == 1
    assert set(tree("out")) - {f"127.0.0.1-{camera.port}.mp4"} == {"in.mp4"}
    assert re.search("long.mp4 was not read to its end.*error: .*cut short", capsys.readouterr().err, re.S)


def test_a_camera_is_opened_once_and_what_piles_up_while_the_model_loads_is_dropped(run, tiny, monkeypatch):
    def load(_):
        opened_at = camera.number
        wait_until(lambda: camera.number > opened_at + 45)
        assert camera.viewers == 1
        camera._admits = lambda viewer: False
        loaded_at.append(camera.number)
        return tiny

    loaded_at = []
    monkeypatch.setattr("fastseg.cli.run.compiled_model", load)
    monkeypatch.setattr(fastseg.Result, "overlay", lambda result: result.frame)
    with TcpCamera() as camera:
        assert main(["run", camera.url, "--frames", "2", "-o", "out.mp4"]) == 0
    assert number_of(read_video("out.mp4")[0][1]) >= loaded_at[0] - 20


def test_cameras_of_one_host_and_one_that_is_down(run, capsys):
    with HttpCamera(login="user:secret") as camera:
        url, down = camera.url.replace("//", "//user:secret@"), f"tcp://127.0.0.1:{cameras.free_port()}"
        assert run(f"{url}?n=1 {url}?n=2&token=secret {down} --duration 0.3 -o out --stats s.jsonl") == 1
    assert tree("out") == [f"127.0.0.1-{camera.port}-video{number}.mp4" for number in ("-2", "")]
    assert all(read_video(path) for path in Path("out").iterdir())
    out, err = capsys.readouterr()
    assert f"error: cannot read the video {down}" in err
    assert "secret" not in out + err + Path("s.jsonl").read_text()


def test_a_lost_camera_keeps_its_recording(run, at_result, capsys):
    with TcpCamera() as camera:
        at_result(lambda result: result.index > 5, camera.stall)
        assert run(f"{camera.url} --no-reconnect --timeout 2 -o out.mkv") == 1
    assert len(read_video("out.mkv")) == int(capsys.readouterr().out.split()[0])


def test_a_killed_run_leaves_a_playable_recording_and_json_alone(tmp_path):
    (tmp_path / "loud.py").write_text(
        "import os, torch\ndef net():\n print('hello'); os.write(1, b'hi'); return torch.nn.Conv2d(3, 2, 1)"
    )
    with TcpCamera(audio=True) as camera:
        command = [sys.executable, "-m", "fastseg", "run", camera.url, "--model", "loud:net"]
        with subprocess.Popen(
            [*command, "-o", "out.mp4", "--stats", "-"], cwd=tmp_path, stdout=-1
        ) as process:
            try:
                times = [json.loads(process.stdout.readline())["timestamp"] for _ in range(75)]
            finally:
                process.kill()
    assert read_video(tmp_path / "out.mp4")[-1][0] > times[-1] - 2
    assert sound(tmp_path / "out.mp4")[1]


def test_a_window_needs_its_library(run, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "pygame", None)
    assert run("in.mp4 --show", fast=None) == 1
    assert "`show` extra" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a display")
def test_a_window_needs_a_display(run, monkeypatch, capsys):
    pytest.importorskip("pygame", reason="needs the `show` extra")
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "XDG_RUNTIME_DIR", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(name, raising=False)
    assert run("in.mp4 --show", fast=None) == 1
    assert "needs a display" in capsys.readouterr().err


@pytest.mark.parametrize("event", ["QUIT", "KEYDOWN"])
def test_the_window_shows_a_legend_and_ends_the_run(event, run, tiny, monkeypatch):
    pygame = pytest.importorskip("pygame", reason="needs the `show` extra")
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")

    def look():
        legend = pygame.surfarray.array3d(pygame.display.get_surface())[-220:].reshape(-1, 3)
        if any((legend == colour).all(1).any() for colour in tiny.palette[:5]):
            pygame.event.post(pygame.event.Event(getattr(pygame, event), key=pygame.K_q))

    monkeypatch.setattr(pygame.display, "flip", look)
    write_video("long.mp4", noise(500))
    assert run("long.mp4 --drop --show -o out.mp4") == 0
    assert read_video("out.mp4")[-1][0] < 19
