"""Live cameras on loopback. Each frame shows its own number, which `number_of` reads back.

with TcpCamera() as camera:
    camera.url, camera.number, camera.sent_at[n], camera.viewers
    camera.size = (96, 160)
    camera.stall(), camera.resume(), camera.kill(), camera.start()
"""

import base64
import contextlib
import json
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest

LOOPBACK = "127.0.0.1"
BITS = 16
BOUNDARY = b"--ffmpeg\r\n"
needs_mediamtx = pytest.mark.skipif(
    not shutil.which("mediamtx"), reason="needs the RTSP server mediamtx (on conda-forge) on the PATH"
)


def numbered(number, height=64, width=128):
    """RGB: a white bar for each 1 bit in the top half, and the inverse below."""
    row = (255 * (number >> (np.arange(width) * BITS // width) & 1)).astype(np.uint8)
    grey = np.where(np.arange(height)[:, None] < height // 2, row, 255 - row)
    return np.repeat(grey[..., None], 3, 2)


def number_of(picture):
    """Of a PyAV frame, an RGB array, or a mask that is higher where the picture is white."""
    pixels = picture.to_ndarray(format="rgb24") if isinstance(picture, av.VideoFrame) else np.asarray(picture)
    grey = pixels[..., 1] if pixels.ndim == 3 else pixels
    height, width = grey.shape
    middles = (2 * np.arange(BITS) + 1) * width // (2 * BITS)
    return int((grey[height // 4, middles] > grey[3 * height // 4, middles]) @ (1 << np.arange(BITS)))


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)


def free_port(kind=socket.SOCK_STREAM):
    with socket.socket(type=kind) as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


class Camera:
    """Films on a thread of its own. Numbers go on through a restart, and timestamps begin again."""

    def __init__(self, size=(64, 128), rate=30, gop=10, codec="libx264", audio=False, draw=numbered):
        self.size, self.rate, self.gop, self.codec = size, rate, gop, codec
        self.audio, self.draw = audio, draw
        self.blind = False  # sends its audio alone
        self.number = -1  # of the last frame sent
        self.sent_at = {}  # by time.perf_counter
        self.port = free_port()
        self._stalled = False

    def start(self):
        self._killed = threading.Event()
        self._resources = contextlib.ExitStack()
        self._listen()
        self._thread = threading.Thread(target=self._film, daemon=True)
        self._thread.start()
        return self

    def kill(self):
        self._killed.set()
        self._resources.close()
        self._thread.join()

    def stall(self):
        """Stays connected, and sends nothing."""
        self._stalled = True

    def resume(self):
        self._stalled = False

    __enter__ = start

    def __exit__(self, *_):
        self.kill()

    def _listen(self):
        pass

    def _output(self, format="mpegts"):
        return av.open(
            SimpleNamespace(write=self._send), "w", format, {"flush_packets": "1", "max_delay": "0"}
        )

    def _encoder(self):
        encoder = av.CodecContext.create(self.codec, "w")
        encoder.height, encoder.width = self.size
        encoder.pix_fmt = "yuvj420p" if self.codec == "mjpeg" else "yuv420p"
        encoder.time_base, encoder.framerate = Fraction(1, self.rate), Fraction(self.rate)
        encoder.gop_size, encoder.thread_count = self.gop, 1
        encoder.options = {"preset": "ultrafast", "tune": "zerolatency", "x265-params": "log-level=none"}
        return encoder

    def _film(self):
        # The connection of a camera that publishes to a server breaks when that is killed.
        with contextlib.suppress(av.FFmpegError, OSError), self._output() as output:
            encoder = self._encoder()
            video = output.add_stream(self.codec, self.rate, {"x265-params": "log-level=none"})
            video.height, video.width, video.pix_fmt = *self.size, encoder.pix_fmt
            video.options.update(encoder.options)
            sound = output.add_stream("aac", 48000, layout="mono") if self.audio else None
            began, tick = time.monotonic(), 0
            while not self._killed.wait(began + (tick := tick + 1) / self.rate - time.monotonic()):
                if self._stalled:
                    continue
                if sound:
                    samples = np.zeros((1, 48000 // self.rate), np.float32)
                    silence = av.AudioFrame.from_ndarray(samples, "fltp", "mono")
                    silence.sample_rate, silence.pts = 48000, tick * samples.size
                    output.mux(sound.encode(silence))
                if self.blind:
                    continue
                if (encoder.height, encoder.width) != self.size:
                    encoder = self._encoder()
                self.number += 1
                frame = av.VideoFrame.from_ndarray(
                    self.draw(self.number, encoder.height, encoder.width), "rgb24"
                )
                frame.pts = tick
                for packet in encoder.encode(frame):
                    packet.stream, self.sent_at[self.number] = video, time.perf_counter()
                    output.mux(packet)


class TcpCamera(Camera):
    """MPEG-TS over TCP. A viewer joins wherever the stream is, mostly between keyframes."""

    @property
    def url(self):
        return f"tcp://{LOOPBACK}:{self.port}"

    @property
    def viewers(self):
        """How many connections are open at the far end."""
        with self._lock:
            return sum(map(_is_open, self._viewers))

    def _listen(self):
        self._viewers, self._lock = [], threading.Lock()
        server = self._resources.enter_context(socket.create_server((LOOPBACK, self.port)))
        server.settimeout(0.02)
        thread = threading.Thread(target=self._accept, args=[server], daemon=True)
        thread.start()
        self._resources.callback(self._hang_up)
        self._resources.callback(thread.join)

    def _accept(self, server):
        while not self._killed.is_set():
            with contextlib.suppress(OSError):
                viewer, _ = server.accept()
                viewer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                if not self._admits(viewer):
                    viewer.close()
                    continue
                viewer.setblocking(False)
                with self._lock:
                    self._viewers.append(viewer)

    def _admits(self, viewer):
        return True

    def _send(self, data):
        with self._lock:
            for viewer in list(self._viewers):
                try:
                    viewer.sendall(data)
                except OSError:
                    self._viewers.remove(viewer)
                    viewer.close()

    def _hang_up(self):
        with self._lock:
            while self._viewers:
                self._viewers.pop().close()


def _is_open(connection):
    try:
        while connection.recv(65536):
            pass
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


class HttpCamera(TcpCamera):
    """MPEG-TS, or multipart JPEG with `codec="mjpeg"`. `login` is "user:password"."""

    def __init__(self, login=None, **settings):
        super().__init__(**settings)
        self.login = login

    @property
    def url(self):
        return f"http://{LOOPBACK}:{self.port}/video"

    def _output(self):
        return super()._output("mpjpeg" if self.codec == "mjpeg" else "mpegts")

    def _send(self, data):
        if data != BOUNDARY:  # each viewer has had the first
            super()._send(data)

    def _admits(self, viewer):
        viewer.settimeout(5)
        request = viewer.recv(65536)
        if self.login and b"Basic " + base64.b64encode(self.login.encode()) not in request:
            viewer.sendall(b'HTTP/1.0 401 Unauthorized\r\nWWW-Authenticate: Basic realm="camera"\r\n\r\n')
            return False
        kind = "multipart/x-mixed-replace;boundary=ffmpeg" if self.codec == "mjpeg" else "video/mp2t"
        viewer.sendall(f"HTTP/1.0 200 OK\r\nContent-Type: {kind}\r\n\r\n".encode())
        if self.codec == "mjpeg":
            viewer.sendall(BOUNDARY)
        return True


class UdpCamera(Camera):
    """MPEG-TS over UDP. `loses(number, part)` says which datagrams of which frames never arrive."""

    def __init__(self, loses=lambda number, part: False, **settings):
        super().__init__(**settings)
        self.loses, self.port = loses, free_port(socket.SOCK_DGRAM)

    @property
    def url(self):
        return f"udp://{LOOPBACK}:{self.port}?localaddr={LOOPBACK}"

    def _send(self, data):
        with socket.socket(type=socket.SOCK_DGRAM) as sender:
            for part, start in enumerate(range(0, len(data), 7 * 188)):
                if not self.loses(self.number, part):
                    sender.sendto(data[start : start + 7 * 188], (LOOPBACK, self.port))


class RtspCamera(Camera):
    """Publishes to a mediamtx of its own, which `kill` kills. Viewers need `login`, "user:password"."""

    def __init__(self, login=None, **settings):
        super().__init__(**settings)
        self.login = login

    @property
    def url(self):
        return f"rtsp://{LOOPBACK}:{self.port}/camera"

    def _listen(self):
        user, _, password = (self.login or "any").partition(":")
        rtp = free_port(socket.SOCK_DGRAM) & ~1  # even, with RTCP next to it
        off = ("api", "metrics", "pprof", "playback", "rtmp", "hls", "webrtc", "srt")
        settings = dict.fromkeys(off, False) | {
            "logLevel": "error",
            "rtspTransports": ["tcp", "udp"],
            "rtspAddress": f"{LOOPBACK}:{self.port}",
            "rtpAddress": f"{LOOPBACK}:{rtp}",
            "rtcpAddress": f"{LOOPBACK}:{rtp + 1}",
            "readTimeout": "60s",
            "authInternalUsers": [
                {"user": "any", "permissions": [{"action": "publish"}]},
                {"user": user, "pass": password, "permissions": [{"action": "read"}]},
            ],
            "paths": {"camera": {}},
        }
        folder = Path(self._resources.enter_context(tempfile.TemporaryDirectory()))
        (folder / "mediamtx.yml").write_text(json.dumps(settings))
        server = self._resources.enter_context(subprocess.Popen(["mediamtx", "mediamtx.yml"], cwd=folder))
        self._resources.callback(server.kill)

        def listening():
            assert server.poll() is None, "mediamtx did not start"
            with socket.socket() as probe:
                return probe.connect_ex((LOOPBACK, self.port)) == 0

        wait_until(listening)

    def start(self):
        before = self.number
        super().start()
        wait_until(lambda: self.number > before + 1)  # until then, the server does not know the path
        return self

    __enter__ = start

    def _output(self):
        return av.open(self.url, "w", "rtsp", {"rtsp_transport": "tcp"})
