"""H.264 made from the example clip, as a file or as live cameras.

`python footage.py CLIP COUNT` prints the cameras' URLs, and serves them until its standard input closes.
"""

import contextlib
import itertools
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import av
from av.container import OutputContainer

RATE = 30
BITS_PER_PIXEL = 0.1  # 6 Mbit/s at 1080p
LOOPBACK = "127.0.0.1"


def encode(source: Path, path: Path, height: int, width: int) -> None:
    """As a camera does: a keyframe each second, and no frame that waits for a later one."""
    with av.open(source) as video, av.open(path, "w") as output:
        stream = output.add_stream("libx264", RATE, {"preset": "veryfast", "bf": "0", "g": str(RATE)})
        stream.height, stream.width = height, width
        stream.bit_rate = round(BITS_PER_PIXEL * height * width * RATE)
        stream.codec_context.colorspace = video.streams.video[0].codec_context.colorspace
        for frame in video.decode(video=0):
            output.mux(stream.encode(frame.reformat(width, height, interpolation="BICUBIC")))
        output.mux(stream.encode())


def repeat(clip: Path, path: Path, frames: int) -> None:
    with av.open(path, "w") as output:
        for packet in itertools.islice(_looped(clip, output), frames):
            output.mux(packet)


@contextlib.contextmanager
def cameras(clip: Path, count: int) -> Iterator[list[str]]:
    """The URLs of MPEG-TS over TCP. Another process sends it, so as to take no turns from the viewer's."""
    command = [sys.executable, __file__, str(clip), str(count)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        if not (urls := server.stdout.readline().split()):
            raise RuntimeError("the cameras did not start")
        yield urls


def _looped(clip: Path, output: OutputContainer) -> Iterator[av.Packet]:
    """The clip's packets for ever, as a new stream of `output`."""
    with av.open(clip) as video:
        stream = output.add_stream_from_template(video.streams.video[0])
        contents = [(bytes(packet), packet.is_keyframe) for packet in video.demux(video=0) if packet.size]
    for index, (content, is_keyframe) in enumerate(itertools.cycle(contents)):
        packet = av.Packet(content)
        packet.stream, packet.time_base, packet.is_keyframe = stream, Fraction(1, RATE), is_keyframe
        packet.pts, packet.dts, packet.duration = index, index, 1
        yield packet


def _serve(server: socket.socket, clip: Path) -> None:
    while True:
        viewer, _ = server.accept()
        viewer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=_send, args=(viewer, clip), daemon=True).start()


def _send(viewer: socket.socket, clip: Path) -> None:
    def write(data: bytes) -> None:
        try:
            viewer.sendall(data)
        except OSError:  # PyAV would print it
            gone.set()

    gone, options = threading.Event(), {"flush_packets": "1", "max_delay": "0"}
    with viewer, av.open(SimpleNamespace(write=write), "w", "mpegts", options) as output:
        start = time.monotonic()
        for index, packet in enumerate(_looped(clip, output)):
            if gone.wait(start + index / RATE - time.monotonic()):
                break
            output.mux(packet)


if __name__ == "__main__":
    servers = [socket.create_server((LOOPBACK, 0)) for _ in range(int(sys.argv[2]))]
    for server in servers:
        threading.Thread(target=_serve, args=(server, Path(sys.argv[1])), daemon=True).start()
    print(*(f"tcp://{LOOPBACK}:{server.getsockname()[1]}" for server in servers), flush=True)
    sys.stdin.read()
