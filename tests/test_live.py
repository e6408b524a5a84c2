"""`stream` on real protocols over loopback."""

import contextlib
import itertools
import logging
import socket
import time

import pytest
from cameras import LOOPBACK, RtspCamera, TcpCamera, needs_mediamtx, number_of, wait_until
from support import bright

import fastseg
from fastseg import InputError

CAMERAS = [TcpCamera, pytest.param(RtspCamera, marks=needs_mediamtx)]
HELD_BY_FFMPEG = 2  # frames, which its demuxer and parser keep until later ones arrive


@pytest.fixture(scope="module")
def fast():
    return fastseg.compile(bright())


def until(results, condition):
    """The results up to the first that meets the condition. Each mask must be its own frame's."""
    seen = []
    for result in itertools.islice(results, 600):
        assert number_of(result.mask) == number_of(result.frame)
        seen.append(result)
        if condition(result):
            return seen
    raise AssertionError("no result met the condition")


@pytest.mark.parametrize("kind", CAMERAS)
def test_a_slow_consumer_gets_the_newest_frame(kind, fast):
    with kind() as camera, fast.stream(camera.url) as results:
        next(results)
        behind, got = [], []
        for _ in range(15):
            time.sleep(0.1)
            newest = camera.number
            got.append(next(results))
            behind.append(newest - number_of(got[-1].mask))
        # Without drops it would be 30 behind by now. The median allows for a busy machine.
        assert sorted(behind[5:])[5] <= HELD_BY_FFMPEG + 1
        assert got[-1].dropped == got[-1].index - 15 >= 25
        assert len({number_of(result.mask) - result.index for result in got}) == 1


@pytest.mark.parametrize("kind", CAMERAS)
def test_a_restarted_camera_may_come_back_at_another_size(kind, fast):
    with kind() as camera, fast.stream(camera.url) as results:
        before = until(results, lambda result: result.index >= 3)
        camera.kill()
        wait_until(lambda: results.status[0].state == "reconnecting")
        last_sent, camera.size = camera.number, (96, 160)
        camera.start()
        seen = before + until(results, lambda result: result.mask.shape == (96, 160))
        assert results.status[0][1:3] == ("running", None) and results.status[0].reconnections == 1
    for field in (lambda r: r.index, lambda r: r.timestamp, lambda r: number_of(r.mask)):
        assert all(field(a) < field(b) for a, b in itertools.pairwise(seen))
    assert all((number_of(r.mask) > last_sent) == (r.mask.shape == (96, 160)) for r in seen)


def test_cameras_that_are_down_stalled_or_silent_do_not_hold_the_others(fast, caplog):
    late = TcpCamera()
    with contextlib.ExitStack() as stack, caplog.at_level(logging.DEBUG, "fastseg"):
        good, stalled = stack.enter_context(TcpCamera()), stack.enter_context(TcpCamera())
        silent = stack.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1]
        urls = [late.url, f"rtsp://admin:hunter2@{LOOPBACK}:{silent}/1", stalled.url, good.url]
        results = stack.enter_context(fast.stream(urls, timeout=60))
        until(results, lambda result: result.source_index == 2)
        stalled.stall()
        start = good.number
        until(results, lambda result: result.source == good.url and number_of(result.mask) > start + 15)
        assert [status.frames > 0 for status in results.status] == [False, False, True, True]
        stack.enter_context(late)
        until(results, lambda result: result.source == late.url)
        assert "hunter2" not in repr(results.status) + caplog.text
        results.close()
        wait_until(lambda: good.viewers == stalled.viewers == late.viewers == 0)


def test_a_server_that_never_sends_times_out(fast):
    with socket.create_server((LOOPBACK, 0)) as server, pytest.raises(InputError, match=r"0\.5 s"):
        fast.stream(f"tcp://{LOOPBACK}:{server.getsockname()[1]}", timeout=0.5)


def test_leaving_the_loop_frees_the_camera(fast):
    with TcpCamera() as camera:
        for _ in fast.stream(camera.url):
            assert camera.viewers == 1
            break
        wait_until(lambda: camera.viewers == 0)


def test_without_drop_the_frames_that_came_while_it_opened_are_kept(fast):
    with TcpCamera(gop=1) as camera:
        before = camera.number
        with fast.stream(camera.url, drop=False) as results:
            opened = camera.number
            got = until(results, lambda result: number_of(result.mask) > opened)
    first = number_of(got[0].mask)
    assert first < (before + opened) / 2
    assert [(number_of(r.mask) - first, r.dropped) for r in got] == [(r.index, 0) for r in got]


def test_frames_that_were_held_through_a_stall_are_dropped(fast):
    with TcpCamera(gop=1) as camera, fast.stream(camera.url) as results:
        until(results, lambda result: result.index >= 20)
        wait_until(lambda: results._pipeline.feeds[0].waiting)
        camera.stall()
        time.sleep(1)
        last_sent = camera.number
        assert number_of(next(results).mask) < last_sent
        camera.resume()
        assert number_of(next(results).mask) > last_sent


def test_a_bad_argument_connects_to_nothing(fast):
    with TcpCamera() as camera:
        with pytest.raises(InputError, match="max_fps"):
            fast.stream(camera.url, max_fps=0)
        assert camera.viewers == 0
