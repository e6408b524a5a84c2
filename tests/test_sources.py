"""Files, folders, webcams and network cameras as sources of frames."""

import contextlib
import errno
import functools
import gc
import http.server
import io
import itertools
import math
import os
import signal
import socket
import sys
import threading
import time
import traceback
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest
import torch
from cameras import (
    LOOPBACK,
    HttpCamera,
    RtspCamera,
    TcpCamera,
    UdpCamera,
    needs_mediamtx,
    number_of,
    numbered,
    wait_until,
)
from support import picture
from videos import noise, write_video

from fastseg import InputError
from fastseg.video import decoders, nvdec, reader, video, watchdog
from fastseg.video.sources import source_of

RTSP = pytest.param(RtspCamera, marks=needs_mediamtx)


def read(name, count=None, **settings):
    with contextlib.closing(source_of(name, **settings)) as source:
        return list(itertools.islice(source.pictures(), count))


def numbers(pictures):
    return [number_of(p.content) for p in pictures]


def times(pictures):
    return [p.timestamp for p in pictures]


def numbered_video(path, count=30, **settings):
    return write_video(path, [numbered(i) for i in range(count)], **settings)


def with_login(url, login):
    return url.replace("://", f"://{login}@")


class Viewer(threading.Thread):
    """Drains a source on a thread, as the pipeline does."""

    def __init__(self, name, **settings):
        super().__init__(daemon=True)
        self.source, self.pictures, self.error = source_of(name, **settings), [], None

    def run(self):
        with contextlib.closing(self.source):
            try:
                for each in self.source.pictures():
                    self.pictures.append(each)
            except InputError as error:
                self.error = error

    def see(self, count):
        target = len(self.pictures) + count
        wait_until(lambda: len(self.pictures) >= target or not self.is_alive())
        assert len(self.pictures) >= target, self.error

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.source.stop()
        self.join(5)
        assert not self.is_alive()


@contextlib.contextmanager
def serving(folder):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(
        (LOOPBACK, 0), functools.partial(Handler, directory=folder)
    ) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://{LOOPBACK}:{server.server_port}"
        finally:
            server.shutdown()


@pytest.fixture
def silent():
    """A server that accepts and never sends."""
    with socket.create_server((LOOPBACK, 0)) as server:
        server.settimeout(20)
        yield SimpleNamespace(accept=server.accept, place=f"{LOOPBACK}:{server.getsockname()[1]}")


@pytest.fixture
def closed():
    """A port that is ours, and refuses."""
    with socket.socket() as holder:
        holder.bind((LOOPBACK, 0))
        yield f"{LOOPBACK}:{holder.getsockname()[1]}"


# Files


@pytest.mark.parametrize("kept", [0, 0.3, 0.8])
@pytest.mark.parametrize(
    ("name", "options"), [("a.mp4", {}), ("a.mp4", {"movflags": "faststart"}), ("a.mkv", {}), ("a.avi", {})]
)
def test_a_cut_file_is_an_error(name, options, kept, tmp_path):
    path = write_video(tmp_path / name, noise(50), options=options)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match=r"cut short|damaged"):
        read(path)


def test_time_goes_on_through_joined_recordings(tmp_path):
    (tmp_path / "joined.ts").write_bytes(2 * write_video(tmp_path / "part.ts", noise(5)).read_bytes())
    assert times(read(tmp_path / "joined.ts")) == pytest.approx([i / 25 for i in range(10)])


@pytest.mark.parametrize("name", ["a.avi", "a.asf", "a.mp4", "a.mkv", "a.ts", "a.flv"])
def test_b_frames_keep_their_times(name, tmp_path):
    frames = [np.roll(picture(48, 64), i, 1) for i in range(30)]
    path = write_video(tmp_path / name, frames, setup=lambda stream: setattr(stream, "options", {"bf": "3"}))
    with av.open(path) as container:
        assert any(frame.pict_type == av.video.frame.PictureType.B for frame in container.decode(video=0))
    assert times(read(path)) == pytest.approx([i / 25 for i in range(30)], abs=1e-3)


@pytest.mark.parametrize("name", ["0", "tcp:1.mp4", "cam:1@door.mp4", "100%d.mp4", "ünï.MP4"])
def test_a_file_with_an_odd_name_is_a_file(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    numbered_video(tmp_path / "a.mp4", 3).rename(name)
    assert numbers(read(name)) == numbers(read(Path(name).absolute().as_uri())) == [0, 1, 2]


def test_an_open_file_is_described_upright(tmp_path):
    def setup(stream):
        stream.set_display_rotation(90)
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)

    with contextlib.closing(source_of(numbered_video(tmp_path / "a.mp4", 7, setup=setup))) as source:
        source.open()
        assert (source.rate, source.expected_frames, source.pixel_aspect) == (25, 7, Fraction(3, 4))
        assert (source.live, source.audio) == (False, None)


def video_with_sound(path):
    """One second, of which both start at 2 s."""
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 25, width=128, height=64)
        sound = container.add_stream("pcm_s16le", 8000, layout="mono")
        for i in range(25):
            frame = av.VideoFrame.from_ndarray(numbered(i), "rgb24")
            samples = av.AudioFrame.from_ndarray(np.zeros((1, 320), np.int16), "s16", "mono")
            frame.pts, samples.pts, samples.sample_rate = 50 + i, 320 * (50 + i), 8000
            container.mux(stream.encode(frame) + sound.encode(samples))
        container.mux(stream.encode(None))
    return path


def read_with_sound(name, count=None, **settings):
    with contextlib.closing(source_of(name, **settings)) as source:
        source.open()
        heard = []
        source.on_audio = lambda packet, at: heard.append(at if packet.stream is source.audio else None)
        return list(itertools.islice(source.pictures(), count)), heard


def test_audio_comes_whole_on_the_clock_of_the_pictures(tmp_path):
    pictures, heard = read_with_sound(video_with_sound(tmp_path / "a.mkv"))
    assert heard == pytest.approx(times(pictures)) == [i / 25 for i in range(25)]


@pytest.mark.parametrize("name", ["a.mp4", ""])
def test_stop_ends_a_file_or_a_folder(name, tmp_path):
    numbered_video(tmp_path / "a.mp4")
    for image in ("1.png", "2.png"):
        (tmp_path / image).touch()
    with contextlib.closing(source_of(tmp_path / name)) as source:
        assert len([source.stop() for _ in source.pictures()]) == 1


def test_a_folder_gives_its_images_in_natural_order(tmp_path):
    wanted = ["1.png", "a2.JPG", "A3.webp", "a10.Tiff", "b.jpeg"]
    for name in [*wanted, ".hidden.png", "notes.txt", "clip.mp4"]:
        (tmp_path / name).touch()
    (tmp_path / "folder.png").mkdir()
    pictures = read(tmp_path)
    assert [(p.content, p.path) for p in pictures] == [(tmp_path / n, str(tmp_path / n)) for n in wanted]
    assert times(pictures) == [i / 25 for i in range(5)]
    assert [p.content for p in read(tmp_path / "a2.JPG")] == [tmp_path / "a2.JPG"]


@pytest.mark.parametrize(
    ("name", "cause"), [("", "no image files"), ("a.png", "No such file"), ("a.mp4", "No such file")]
)
def test_nothing_to_read_is_an_error(name, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        source_of(tmp_path / name).open()


@pytest.mark.parametrize("timeout", [0, -1, math.nan, math.inf, "3", None, True])
def test_a_bad_timeout_is_an_error(timeout):
    with pytest.raises(InputError, match="timeout"):
        source_of("a.mp4", timeout=timeout)


@pytest.mark.parametrize("name", [-1, True, 1.5, None, "", "a\0.mp4"])
def test_a_bad_name_is_an_error(name):
    with pytest.raises(InputError):
        source_of(name)


# Webcams, on stand-ins for the drivers


def failing_driver(monkeypatch, code):
    calls = []

    def fail(location, mode, format=None, *_, **__):
        calls.append((location, format))
        av.error.err_check(-code, location)

    monkeypatch.setattr(av, "open", fail)
    return calls


@pytest.mark.parametrize(
    ("platform", "name", "opened"),
    [
        ("linux", 1, ("/dev/video1", "v4l2")),
        ("linux", "1", ("/dev/video1", "v4l2")),
        ("linux", Path("/dev/video1"), ("/dev/video1", "v4l2")),
        ("darwin", 1, ("1:none", "avfoundation")),
        ("win32", np.int64(1), ("video=back", "dshow")),
    ],
)
def test_a_number_names_the_platforms_camera(platform, name, opened, monkeypatch):
    devices = [("front", "video"), ("microphone", "audio"), ("back", "video")]
    listed = [SimpleNamespace(name=device, media_types=[kind]) for device, kind in devices]
    calls = failing_driver(monkeypatch, errno.EBUSY)
    monkeypatch.setattr(av, "enumerate_input_devices", lambda _: listed)
    monkeypatch.setattr(sys, "platform", platform)
    with pytest.raises(InputError, match=r"camera .*1: another program is using it"):
        source_of(name).open()
    assert calls == [opened]


def test_a_missing_camera_is_an_error(monkeypatch):
    failing_driver(monkeypatch, errno.ENOENT)
    with pytest.raises(InputError, match="camera 3: there is no such camera"):
        read(3)


def test_a_webcam_is_polled_until_it_has_a_frame(tmp_path, monkeypatch):
    """This one has ten frames, and then hangs."""
    path, real_open = numbered_video(tmp_path / "a.avi", 10, codec="rawvideo"), av.open

    class Driver:
        def __init__(self, *_, **__):
            self.file, self.ready = real_open(path), time.monotonic()
            self.packets = [packet for packet in self.file.demux() if packet.size]

        def __getattr__(self, name):
            return getattr(self.file, name)

        def __enter__(self):
            return self

        def __exit__(self, *_):
            self.file.close()

        def demux(self):
            if self.packets and time.monotonic() > self.ready + 0.03:
                yield self.packets.pop(0)
                self.ready = time.monotonic()
            av.error.err_check(-errno.EAGAIN)

    monkeypatch.setattr(av, "open", Driver)
    with Viewer(0, timeout=0.5, reconnect=False) as viewer:
        viewer.join(20)
    assert numbers(viewer.pictures)[-9:] == list(range(1, 10))
    assert "no picture for 0.5 s" in str(viewer.error)


# Network cameras


@pytest.mark.parametrize(
    ("kind", "settings", "scheme"),
    [
        (TcpCamera, {}, "tcp"),
        (UdpCamera, {}, "udp"),
        (HttpCamera, {}, "http"),
        (HttpCamera, {"codec": "mjpeg"}, "http"),
        pytest.param(RtspCamera, {"codec": "libx265"}, "rtsp", marks=needs_mediamtx),
        pytest.param(RtspCamera, {}, "rtsp+udp", marks=needs_mediamtx),
    ],
)
def test_a_camera_gives_each_frame_through_a_change_of_size(kind, settings, scheme):
    with kind(**settings) as camera, Viewer(scheme + camera.url[camera.url.index(":") :]) as viewer:
        viewer.see(3)
        camera.size = (96, 160)
        wait_until(lambda: viewer.pictures[-1].content.width == 160)
        assert (viewer.source.live, viewer.source.state, viewer.source.reconnections) == (True, "running", 0)
    seen = numbers(viewer.pictures)
    assert seen == list(range(seen[0], seen[-1] + 1))
    assert viewer.pictures[0].content.width == 128
    assert viewer.pictures[0].timestamp == 0


@pytest.mark.parametrize(
    ("kind", "settings", "held"),
    [
        (TcpCamera, {}, 2),
        (HttpCamera, {"codec": "mjpeg"}, 0),
        pytest.param(RtspCamera, {}, 1, marks=needs_mediamtx),
    ],
)
def test_only_the_parsers_hold_frames_back_and_stop_ends_a_blocked_read(kind, settings, held):
    with kind(**settings) as camera:
        with Viewer(camera.url, timeout=60) as viewer:
            viewer.see(1)
            camera.stall()
            time.sleep(0.3)
            wait_until(lambda: number_of(viewer.pictures[-1].content) == camera.number - held)
        assert viewer.error is None
        assert number_of(viewer.pictures[-1].content) == camera.number - held
        if kind is not RtspCamera:
            wait_until(lambda: camera.viewers == 0)


def test_what_piled_up_before_reading_is_marked():
    with TcpCamera() as camera, contextlib.closing(source_of(camera.url, timeout=2)) as source:
        source.open()
        time.sleep(2.1)  # and the time-out does not count this
        newest = camera.number
        pictures = source.pictures()
        assert next(pictures).stale
        assert number_of(next(p for p in pictures if not p.stale).content) > newest - 30
        assert source.reconnections == 0


def test_jpeg_frames_are_timed_as_they_arrive():
    with HttpCamera(codec="mjpeg", rate=10) as camera:
        first, *_, last = read(camera.url, 6)
    assert last.timestamp == pytest.approx(last.decoded_at - first.decoded_at, abs=0.1)


def test_live_audio_keeps_beside_the_pictures():
    with TcpCamera(audio=True) as camera:
        pictures, heard = read_with_sound(camera.url, 15)
    assert heard == sorted(set(heard))
    assert heard[-1] == pytest.approx(pictures[-1].timestamp, abs=0.25)


@pytest.mark.parametrize("kind", [TcpCamera, RTSP])
def test_a_killed_server_is_found_again(kind, caplog):
    with kind() as camera, Viewer(camera.url) as viewer:
        source = viewer.source
        viewer.see(3)
        camera.kill()
        wait_until(lambda: "refused" in (source.error or ""))
        assert (source.state, source.reconnections) == ("reconnecting", 0)
        before = len(viewer.pictures)
        camera.size = (96, 160)
        camera.start()
        viewer.see(3)
        assert (source.state, source.error, source.reconnections) == ("running", None, 1)
    last, first = viewer.pictures[before - 1 : before + 1]
    assert (last.content.width, first.content.width) == (128, 160)
    assert first.timestamp - last.timestamp == pytest.approx(first.decoded_at - last.decoded_at, abs=0.2)
    assert np.diff(times(viewer.pictures)).min() > 0
    assert np.diff(numbers(viewer.pictures)).min() > 0
    assert [record.levelname for record in caplog.records] == ["WARNING"]


def test_a_stalled_camera_is_an_outage():
    with TcpCamera(gop=3) as camera, Viewer(camera.url, timeout=1, patient=True) as viewer:
        viewer.see(1)
        camera.stall()
        wait_until(lambda: viewer.source.state == "reconnecting")
        assert "no picture for 1 s" in viewer.source.error
        camera.resume()
        viewer.see(1)
        assert viewer.source.reconnections >= 1


def test_without_reconnection_a_camera_that_hangs_up_ends():
    with TcpCamera() as camera, Viewer(camera.url, reconnect=False) as viewer:
        viewer.see(1)
        camera.kill()
        viewer.join(20)
        assert (viewer.is_alive(), viewer.error) == (False, None)


def test_only_a_patient_source_waits_for_a_camera_that_is_down_at_the_start():
    with TcpCamera() as camera:
        camera.kill()
        with pytest.raises(InputError, match="refused"):
            read(camera.url)
        with Viewer(camera.url, patient=True) as viewer:
            wait_until(lambda: viewer.source.error)
            assert viewer.source.state == "connecting"
            camera.start()
            viewer.see(1)
            assert (viewer.source.error, viewer.source.reconnections) == (None, 0)


def test_the_pauses_between_attempts_grow_to_a_limit(closed, caplog):
    source, pauses = source_of(f"tcp://{closed}", patient=True), []
    source.stopping = SimpleNamespace(wait=pauses.append, is_set=lambda: len(pauses) == 7)
    assert list(source.pictures()) == []
    assert pauses == [0.25, 0.5, 1, 2, 4, 4, 4]
    assert len(caplog.records) == 1


@pytest.mark.parametrize("scheme", ["tcp", "http", "https", "rtsp", "rtsps", "rtmp"])
def test_a_silent_server_times_out(scheme, silent):
    with pytest.raises(InputError, match=r"no picture for 0\.1 s"):
        source_of(f"{scheme}://{silent.place}/a/b", timeout=0.1).open()


def hangs_up(connection):
    with connection:
        connection.settimeout(5)
        while connection.recv(4096):
            pass


@pytest.mark.parametrize("scheme", ["tcp", "http", "rtsp", "rtsps"])
def test_stop_ends_a_blocked_open_and_frees_the_socket(scheme, silent):
    with Viewer(f"{scheme}://{silent.place}/a", timeout=60) as viewer:
        connection, _ = silent.accept()
    assert viewer.error is None
    hangs_up(connection)


def test_ctrl_c_ends_a_blocked_open(silent):
    def interrupt():
        connection, _ = silent.accept()
        time.sleep(0.1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        hangs_up(connection)

    if threading.current_thread() is not threading.main_thread():
        pytest.skip("signals reach only the main thread")
    thread, began = threading.Thread(target=interrupt), time.monotonic()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    thread.start()
    with pytest.raises(KeyboardInterrupt):
        source_of(f"tcp://{silent.place}", timeout=30).open()
    thread.join()
    signal.signal(signal.SIGINT, previous)
    assert time.monotonic() - began < 15


@pytest.mark.parametrize("at_first", [True, False])
@pytest.mark.parametrize("what", ["audio", "junk"])
def test_bytes_without_pictures_time_out(what, at_first):
    class Faulty(TcpCamera):
        faulty = at_first
        blind = property(lambda self: self.faulty and what == "audio", lambda *_: None)

        def _send(self, data):
            super()._send(bytes(len(data)) if self.faulty and what == "junk" else data)

    timeout = 0.5 if at_first else 1.5
    with Faulty(audio=True, gop=3) as camera, Viewer(camera.url, timeout=timeout, reconnect=False) as viewer:
        if not at_first:
            viewer.see(1)
            camera.faulty = True
        viewer.join(20)
    assert "no picture" in str(viewer.error)


def textured(number, height, width):
    """Each frame takes several datagrams, and depends on the one before."""
    frame = numbered(number, height, width)
    texture = np.random.default_rng(0).integers(256, size=(height, width, 1), dtype=np.uint8)
    frame[height // 4 + 8 : 3 * height // 4 - 8] = np.roll(texture, 2 * number, 1)[: height // 2 - 16]
    frame[-16:] = np.random.default_rng(number).integers(256, size=(16, width, 1))
    return frame


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_loss_never_shows_in_a_frame(codec):
    def loses(number, part):
        return (number % 24, part) in [(0, 1), (12, 1)] or number % 24 == 20

    class Recorded(UdpCamera):
        sent = b""

        def _send(self, data):
            self.sent += data
            super()._send(data)

    with (
        Recorded(loses, codec=codec, size=(128, 256), gop=8, draw=textured) as camera,
        Viewer(camera.url) as viewer,
    ):
        viewer.see(1)
        viewer.see(10)
    with av.open(io.BytesIO(camera.sent)) as whole:
        truth = {number_of(frame): frame.to_ndarray() for frame in whole.decode(video=0)}
    seen = numbers(viewer.pictures)
    assert min(np.diff(seen)) == 1 < max(np.diff(seen))
    for number, each in zip(seen, viewer.pictures, strict=True):
        np.testing.assert_array_equal(each.content.to_ndarray(), truth[number])


def test_an_unmarked_loss_shows_in_the_timestamps(tmp_path):
    options = {"tune": "zerolatency", "x264-params": "keyint=10:scenecut=0"}
    path = numbered_video(tmp_path / "a.ts", 15, setup=lambda stream: setattr(stream, "options", options))
    with av.open(path) as container:
        decoder = decoders.LiveDecoder(container.streams.video[0], lossy=True)
        packets = [packet for i, packet in enumerate(container.demux()) if i not in (0, 1, 12)]
        assert [number_of(frame) for packet in packets for frame in decoder.decode(packet, 1)] == [10, 11]


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_a_frame_that_breaks_off_is_not_shown(codec, silent, tmp_path, monkeypatch):
    def setup(stream):
        stream.options = {"tune": "zerolatency", "x265-params": "log-level=none"}

    monkeypatch.setattr(decoders, "AT_ONCE_SECONDS", 0.2)  # for a loaded machine
    path = write_video(
        tmp_path / "a.ts", [textured(i, 128, 256) for i in range(20)], codec=codec, setup=setup
    )
    with Viewer(f"tcp://{silent.place}", reconnect=False) as viewer:
        with silent.accept()[0] as connection:
            connection.sendall(path.read_bytes()[: -4 * 188])
        viewer.join(20)
    assert numbers(viewer.pictures) == list(range(19))


@needs_mediamtx
def test_reading_does_not_take_the_gil_for_each_network_packet(monkeypatch):
    with RtspCamera() as camera, Viewer(camera.url) as viewer:
        viewer.see(10)
        asked, monotonic = [], watchdog._Clock.monotonic
        monkeypatch.setattr(watchdog._Clock, "monotonic", lambda clock: asked.append(1) or monotonic(clock))
        before = len(viewer.pictures)
        viewer.see(10)
    assert 0 < len(asked) < 3 * (len(viewer.pictures) - before)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_outages_leave_nothing_behind(monkeypatch):
    def held():
        kinds = (reader.Reader, av.container.InputContainer)
        return len(os.listdir("/proc/self/fd")), sum(type(each) in kinds for each in gc.get_objects())

    monkeypatch.setattr(video, "FIRST_PAUSE", 0.01)
    with HttpCamera(codec="mjpeg", rate=100) as camera:
        gc.collect()
        (files, objects), threads = held(), threading.active_count()
        with Viewer(camera.url) as viewer:
            for count in range(1, 9):
                viewer.see(1)
                camera._hang_up()
                wait_until(lambda count=count: viewer.source.reconnections == count)
            assert held()[1] <= objects + 2
        wait_until(lambda: held()[0] <= files and threading.active_count() <= threads)


# URLs of files


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {"movflags": "faststart"}),
        ("a.mp4", {"movflags": "empty_moov+frag_every_frame"}),
        ("a.mkv", {}),
        ("a.ts", {}),
        ("a.m3u8", {}),
    ],
)
def test_the_url_of_a_file_is_not_live(name, options, tmp_path):
    numbered_video(tmp_path / name, options=options)
    with serving(tmp_path) as url, contextlib.closing(source_of(f"{url}/{name}")) as source:
        assert numbers(itertools.islice(source.pictures(), 31)) == list(range(30))
        assert not source.live


def test_a_slow_reader_of_a_url_does_not_time_out(tmp_path):
    numbered_video(tmp_path / "a.mkv")
    with serving(tmp_path) as url, contextlib.closing(source_of(f"{url}/a.mkv", timeout=1)) as source:
        pictures = source.pictures()
        next(pictures), next(pictures), time.sleep(1.2)
        assert numbers(pictures) == list(range(2, 30))


def test_a_fragmented_mp4_without_an_end_is_live(silent, tmp_path):
    path = numbered_video(tmp_path / "a.mp4", options={"movflags": "empty_moov+frag_every_frame"})
    with Viewer(f"tcp://{silent.place}") as viewer, silent.accept()[0] as connection:
        connection.sendall(path.read_bytes())
        wait_until(lambda: viewer.source.state == "running")
        assert viewer.source.live


def test_a_live_playlist_plays_at_its_pace_and_ends_with_the_broadcast(tmp_path):
    playlist = numbered_video(tmp_path / "a.m3u8", 25)
    ended = playlist.read_text()
    playlist.write_text(ended.replace("#EXT-X-ENDLIST", ""))
    with serving(tmp_path) as url, Viewer(f"{url}/a.m3u8") as viewer:
        viewer.see(1)
        assert viewer.source.live
        playlist.write_text(ended)
        viewer.join(20)
        assert (viewer.is_alive(), viewer.error) == (False, None)
    assert numbers(viewer.pictures)[:20] == list(range(20))
    assert viewer.pictures[19].decoded_at - viewer.pictures[0].decoded_at > 0.5


# Passwords


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("rtsp://admin:hunter2@cam/1", "rtsp://cam/1"),
        ("RTSP://admin:hu@nt/er?2#@cam.test:554/1", "rtsp://cam.test:554/1"),
        ("rtsp://admin:12/hunter2@cam/1", "rtsp://cam/1"),
        ("rtsp://me@mail.test:hunter2@[::1]:554", "rtsp://[::1]:554"),
        ("http://hunter2@cam.test/a@2x.mp4", "http://cam.test/a@2x.mp4"),
        (
            "http://cam.test:80/a?user=me@mail.test&pwd=hun@ter2&b=1",
            "http://cam.test:80/a?user=me@mail.test&pwd=***&b=1",
        ),
        ("http://cam/a?Password=hunter2&access_token=hunter2", "http://cam/a?Password=***&access_token=***"),
        ("rtsp://cam/user=admin_password=hunter2_channel=1", "rtsp://cam/user=admin_password=***"),
    ],
)
def test_the_name_has_no_password(url, name):
    assert source_of(url).name == name


@pytest.mark.parametrize(
    "name", ["admin:hunter2@cam/1", Path("rtsp://admin:hunter2@cam"), "cam/a?pwd=hunter2"]
)
def test_a_mistyped_url_is_not_repeated(name):
    with pytest.raises(InputError, match="nor a URL") as raised:
        source_of(name)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("kind", "password"),
    [(HttpCamera, "p@s/s:w?r#d 1%"), pytest.param(RtspCamera, "p@s#s+1", marks=needs_mediamtx)],
)
def test_a_password_may_hold_any_character_and_a_wrong_one_is_final(kind, password):
    with kind(login=f"admin:{password}") as camera:
        assert len(read(with_login(camera.url, f"admin:{password}"), 1)) == 1
        with Viewer(with_login(camera.url, "admin:wrong"), patient=True) as viewer:
            viewer.join(20)
        assert "password is wrong" in str(viewer.error)


@pytest.mark.parametrize("scheme", ["rtsp", "http", "nothing"])
def test_a_failure_does_not_show_the_password(scheme, closed, caplog):
    secret = "hunter2"
    source = source_of(f"{scheme}://admin:{secret}@{closed}/a?token={secret}")
    caplog.set_level(1, "libav")
    av.logging.set_level(av.logging.TRACE)
    try:
        with pytest.raises(InputError, match=r"refused|no such protocol") as raised:
            source.open()
    finally:
        av.logging.set_level(None)
    report = traceback.TracebackException.from_exception(raised.value, capture_locals=True)
    del report.stack[0]  # this test
    shown = [*report.format(), repr(raised.value.__cause__), repr(vars(source)), caplog.text]
    assert secret not in "".join(shown)


# NVDEC, on stand-ins


@pytest.fixture
def card(monkeypatch):
    """Software that passes for NVDEC. `card.trouble(number)` may raise, or refuse that frame."""
    card = SimpleNamespace(opened=[], trouble=lambda number: False, decoded=[])

    class Codec:
        is_hwaccel = True

        def __init__(self, codec):
            self.real = codec

        def __getattr__(self, name):
            return getattr(self.real, name)

        def decode(self, packet):
            frames = self.real.decode(packet)
            card.decoded += frames
            for frame in frames:
                card.trouble(number_of(frame))
            return frames

    def accelerated(kind):
        def make(*arguments):
            decoder = kind(*arguments)
            if card.opened[-1] is not None:
                decoder._codec = Codec(decoder._codec)
            return decoder

        return make

    monkeypatch.setattr(nvdec, "accelerator", lambda gpu: contextlib.nullcontext(card.opened.append(gpu)))
    monkeypatch.setattr(nvdec, "on_gpu", lambda frame: any(frame is each for each in card.decoded))
    monkeypatch.setattr(nvdec, "usable", lambda frame: not card.trouble(number_of(frame)))
    for kind in ("FileDecoder", "LiveDecoder"):
        monkeypatch.setattr(reader, kind, accelerated(getattr(reader, kind)))
    return card


@pytest.mark.parametrize("raises", [False, True])
@pytest.mark.parametrize(("at", "opened"), [(0, [1, None]), (13, [1, None]), (99, [1])])
def test_software_takes_over_a_file_and_loses_nothing(at, opened, raises, card, tmp_path):
    card.trouble = lambda number: number == at and (not raises or av.error.err_check(-errno.ENOMEM))
    pictures, heard = read_with_sound(video_with_sound(tmp_path / "a.mkv"), gpu=1)
    assert card.opened == opened
    assert numbers(pictures) == list(range(25))
    assert heard == pytest.approx(times(pictures)) == [i / 25 for i in range(25)]
    assert [nvdec.on_gpu(p.content) for p in pictures] == [i < at for i in range(25)]


def test_software_takes_over_a_camera_without_an_outage(card, caplog):
    with TcpCamera(gop=3) as camera, Viewer(camera.url, gpu=0) as viewer:
        viewer.see(1)
        card.trouble = lambda number: True
        wait_until(lambda: not nvdec.on_gpu(viewer.pictures[-1].content))
    assert (card.opened, viewer.source.reconnections, caplog.records) == ([0, None], 0, [])


def test_a_lossy_stream_is_decoded_in_software(card):
    with UdpCamera(gop=3) as camera:
        read(camera.url, 1, gpu=0)
    assert card.opened == [None]


@pytest.mark.parametrize(
    ("change", "usable"),
    [
        ({}, True),
        ({"sw_format": av.VideoFormat("p010le")}, True),
        ({"sw_format": av.VideoFormat("yuv444p")}, False),
        ({"sw_format": None}, False),
        ({"color_trc": 16}, False),
        ({"color_trc": 18}, False),
        ({"height": 359}, False),
    ],
)
def test_which_frames_stay_on_the_gpu(change, usable):
    frame = {"sw_format": av.VideoFormat("nv12"), "color_trc": 1, "width": 480, "height": 360} | change
    assert nvdec.usable(SimpleNamespace(**frame)) == usable


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a driver")
def test_a_card_without_a_decoder_library_leaves_it_to_software(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu: None)
    assert numbers(read(numbered_video(tmp_path / "a.mp4"), gpu=0)) == list(range(30))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_nvdec_gives_the_pixels_and_tags_of_software(tmp_path):
    def setup(stream):
        stream.options = {"qp": "10"}  # NVDEC lacks the lossless profile
        stream.set_display_rotation(90)
        stream.codec_context.colorspace, stream.codec_context.color_range = 1, 2

    path = write_video(tmp_path / "a.mp4", [numbered(i, 144, 256) for i in range(40)], setup=setup)
    for ours, theirs in zip(read(path, gpu=0), read(path), strict=True):
        frame = ours.content
        assert (frame.format.name, frame.rotation, frame.colorspace, frame.color_range) == ("cuda", 90, 1, 2)
        luma = torch.from_dlpack(frame.planes[0].__dlpack__())
        np.testing.assert_array_equal(luma.cpu(), theirs.content.to_ndarray()[:144])
