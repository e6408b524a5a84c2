"""`fastseg run --ray`, on instances that the tests start on loopback."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import sleep

import cameras
import pytest
from archives import OUTPUTS, add, model, results

import fastseg
from fastseg.archive import actors, cluster
from fastseg.archive.listing import Item
from fastseg.cli import main

pytest.importorskip("ray", reason="needs the `ray` extra")
import psutil  # Ray brings its own


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(fastseg.__file__).parent.parent))
    monkeypatch.setenv("HOME", str(tmp_path.parent))  # Ray keeps a token there, and reads it once
    fastseg.compile(model()).save("tiny.fastseg")  # so that no worker has to trace
    for index in range(6):
        add(f"in/day{index % 2}/{index}.mp4", index)
    add("in/a.png")
    add("in/long.mp4", frames=300)
    Path("in/broken.mp4").write_text("hello")
    return lambda arguments: main(["run", "in", "--model", "tiny.fastseg", *arguments.split()])


def reader_of(name):
    """The process of ours that has this file open."""
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if child.name().startswith("ray::") and any(f.path.endswith(name) for f in child.open_files()):
                return child
    return None


@contextlib.contextmanager
def at_each_reader(name, action, times):
    def watch():
        seen = set()
        while len(seen) < times and not over:
            if (reader := reader_of(name)) and reader not in seen:
                seen.add(reader)
                action(reader)
            sleep(0.05)

    over = False
    with ThreadPoolExecutor() as pool:
        watching = pool.submit(watch)
        try:
            yield
        finally:
            over = True
    watching.result()


def test_two_workers_write_what_one_local_run_does_though_one_is_killed(run, capsys):
    hosts, commands = set(), []

    def look_and_kill(reader):
        reader.suspend()
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                commands.extend(child.cmdline())
                hosts.update(c.laddr.ip.removeprefix("::ffff:") for c in child.net_connections())
        reader.kill()

    with at_each_reader("long.mp4", look_and_kill, times=1):
        assert run(f"{OUTPUTS.format('a')} --ray local --workers 2") == 1
    out, err = capsys.readouterr()
    assert re.match(r"319 frames.*on \w+ \(2 Ray workers\).*\n9 files: 8 done, 0 skipped, 1 failed\n$", out)
    assert "a worker died on in/long.mp4" in err
    assert re.search("warning: .*broken.mp4.*error: 1 of 9 files failed: in/broken.mp4", err, re.S)
    assert hosts == {"127.0.0.1"}
    assert not any(part.endswith("dashboard.py") for part in commands)

    assert run(OUTPUTS.format("b")) == 1
    assert results("a") == results("b")
    assert run(OUTPUTS.format("a")) == 1
    assert "0 done, 8 skipped, 1 failed" in capsys.readouterr().out


def test_an_address_that_is_no_cluster(run, capsys):
    assert run(f"--ray 127.0.0.1:{cameras.free_port()}") == run("--ray 127.0.0.1") == 1
    assert re.search("no Ray cluster answers at .*refused\n.*takes HOST:PORT", capsys.readouterr().err)


def test_a_worker_that_cannot_see_the_files(tmp_path):
    actor = actors._Actor()
    of_output = actor.start(b"", 1, [str(tmp_path), str(tmp_path / "drafts")], ".")
    actor._work = lambda item: None
    of_input = actor.work(Item(str(tmp_path / "in.mp4"), "in"))
    of_input.check()  # it has gone here too, and so is only a broken file
    for reply, name in ((of_output, "drafts"), (of_input, "in.mp4")):
        (tmp_path / name).touch()
        with pytest.raises(fastseg.FastsegError, match=f"cannot see .*{name}.*shared file system"):
            reply.check()


@pytest.mark.exhaustive
def test_a_file_that_kills_every_worker(run, capsys):
    with at_each_reader("long.mp4", psutil.Process.kill, times=99):
        assert run("--masks masks --ray local --workers 2") == 1
    out, err = capsys.readouterr()
    assert "7 done, 0 skipped, 2 failed" in out
    assert "failed: cannot segment in/long.mp4: 3 workers died on it" in err


@pytest.mark.exhaustive
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_a_driver_that_joins_a_cluster_and_is_killed(ending, run):
    with cluster.connected("local") as ray:
        arguments = (
            f"in --model tiny.fastseg {OUTPUTS.format('a')} --ray {ray.get_runtime_context().gcs_address}"
        )
        command = [sys.executable, "-m", "fastseg", "run", *arguments.split()]
        with (
            subprocess.Popen(command) as driver,
            at_each_reader("long.mp4", lambda _: driver.send_signal(ending), 1),
        ):
            assert driver.wait(150) == (130 if ending == signal.SIGTERM else -ending)
        assert subprocess.run(command, timeout=150).returncode == 1
    run(OUTPUTS.format("b"))
    assert results("a") == results("b")


@pytest.mark.exhaustive
def test_a_port_that_answers_and_is_not_ray(run):
    with socket.create_server(("127.0.0.1", 0)) as server:
        command = f"-m fastseg run in --model tiny.fastseg --ray 127.0.0.1:{server.getsockname()[1]}"
        ended = subprocess.run(
            [sys.executable, *command.split()],
            env=os.environ | cluster.PRIVATE,
            capture_output=True,
            timeout=100,
        )
    assert b"error: cannot join the Ray cluster" in ended.stderr.splitlines()[-1]
