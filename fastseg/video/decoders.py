"""Packets to frames. A file gives every frame or an error, a live stream only those that came whole."""

import statistics
from collections import deque

import av

from fastseg.video import nvdec

# How much sooner than its header says a whole file may end, beyond the longest pause between its frames.
SLACK_SECONDS = 0.1
# A step in the timestamps this many times the usual one means that a frame is missing.
GAP = 1.75
REPORT_DAMAGE = ("h264", "mpeg2video", "mpeg4")  # in software
AT_ONCE_SECONDS = 0.002


class FileDecoder:
    def __init__(self, stream: av.VideoStream) -> None:
        self._stream, self._codec = stream, stream.codec_context
        self._end, self._pause, self._cut = 0.0, 0.0, False
        if self._codec.is_hwaccel:
            self._codec.thread_count = 1  # each thread would take one of NVDEC's few surfaces
        else:
            self._codec.thread_type = "AUTO"

    def decode(self, packet: av.Packet, waited: float) -> list[av.VideoFrame]:
        """Takes the packets of every stream, because any of them may be the longest."""
        if packet.pts is not None and packet.time_base:
            ends_at = float((packet.pts + (packet.duration or 0)) * packet.time_base)
            self._pause = max(self._pause, ends_at - self._end if self._end else 0)
            self._end = max(self._end, ends_at)
        if packet.stream is not self._stream:
            return []
        self._cut = packet.is_corrupt if packet.size else self._cut
        if not self._codec.is_hwaccel:
            return self._codec.decode(packet)
        try:
            frames = self._codec.decode(packet)
        except av.FFmpegError as error:  # software will tell whether the file is to blame
            raise nvdec.NeedsSoftware from error
        if not all(map(nvdec.usable, frames)):  # FFmpeg's own fallback too, which has one thread
            raise nvdec.NeedsSoftware
        return frames

    def shortfall(self, promised: float) -> str | None:
        """FFmpeg takes the end of a cut file for the end of the video."""
        if self._cut or (self._end and self._end + self._pause + SLACK_SECONDS < promised):
            return f"it is cut short, at {self._end:.2f} s of {promised:.2f} s"
        return None


class LiveDecoder:
    """After any sign of loss it waits for a keyframe, where FFmpeg would paint over the damage."""

    def __init__(self, stream: av.VideoStream, lossy: bool) -> None:
        self._stream, self._codec, self._lossy = stream, stream.codec_context, lossy
        # Frame threads hold frames back, and with slice threads H.264 does not report damage.
        self._codec.thread_count = 1
        self._in_step = self._marked = False
        self._steps: deque[int] = deque(maxlen=15)
        self._last_dts: int | None = None
        trusting = self._codec.is_hwaccel or self._codec.name not in REPORT_DAMAGE
        self._holds_back = trusting and stream.container.format.name == "mpegts"
        self._held: list[av.Packet] = []

    def decode(self, packet: av.Packet, waited: float) -> list[av.VideoFrame]:
        """When MPEG-TS breaks off, FFmpeg hands over the half frame that it has, unmarked and at once.

        So where the decoder would not notice, a packet that came at once waits to see another behind it.
        """
        if packet.stream is not self._stream or not packet.size:
            return []
        due, self._held = [*self._held, packet], []
        if self._holds_back and waited < AT_ONCE_SECONDS:
            self._held = [due.pop()]
        return [frame for each in due for frame in self._decode(each)]

    def _decode(self, packet: av.Packet) -> list[av.VideoFrame]:
        # A parser puts the mark on the frame that it was holding, which is the one before the damage.
        marked, self._marked = self._marked or packet.is_corrupt, packet.is_corrupt
        if (self._lossy and self._follows_gap(packet) and not packet.is_keyframe) or marked:
            return self._lose_step()
        if not (self._in_step or packet.is_keyframe):
            return []
        self._in_step = True
        try:
            frames = self._codec.decode(packet)
        except av.FFmpegError as error:
            if self._codec.is_hwaccel and not isinstance(error, av.InvalidDataError):
                raise nvdec.NeedsSoftware from error
            return self._lose_step()
        if any(nvdec.on_gpu(frame) and not nvdec.usable(frame) for frame in frames):
            raise nvdec.NeedsSoftware
        return self._lose_step() if any(frame.is_corrupt for frame in frames) else frames

    def shortfall(self, promised: float) -> None:
        """A live stream has no length to fall short of."""

    def _lose_step(self) -> list[av.VideoFrame]:
        self._in_step = False
        self._codec.flush_buffers()
        return []

    def _follows_gap(self, packet: av.Packet) -> bool:
        """Nothing else shows that a whole frame was lost. RTP has no true decoding times for B-frames."""
        before, self._last_dts = self._last_dts, packet.dts
        if before is None or packet.dts is None or self._codec.has_b_frames:
            return False
        self._steps.append(packet.dts - before)
        return self._steps[-1] > GAP * statistics.median_low(self._steps)
