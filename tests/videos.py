"""Small videos made for a test."""

from fractions import Fraction

import av
import numpy as np


def write_video(path, frames, times=None, *, codec="libx264", pix_fmt="yuv420p", options=None, setup=None):
    """`frames` are RGB arrays or PyAV frames, and `times` are in milliseconds."""
    with av.open(str(path), "w", options=options or {}) as container:
        stream = container.add_stream(codec, 25, {"qp": "0"} if codec == "libx264" else {})
        frames = [av.VideoFrame.from_ndarray(f, "rgb24") if isinstance(f, np.ndarray) else f for f in frames]
        stream.width, stream.height, stream.pix_fmt = frames[0].width, frames[0].height, pix_fmt
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        if setup:
            setup(stream)
        for i, frame in enumerate(frames):
            frame.pts, frame.time_base = (times[i], Fraction(1, 1000)) if times else (i, Fraction(1, 25))
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def noise(count, height=32, width=48):
    return list(np.random.default_rng(0).integers(256, size=(count, height, width, 3), dtype=np.uint8))


def read_video(path):
    with av.open(str(path)) as container:
        return [(frame.time, frame.to_ndarray(format="rgb24")) for frame in container.decode(video=0)]
