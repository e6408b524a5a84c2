"""A source's sound on its way into a video: copied if the container takes it, and otherwise as AAC."""

import contextlib
import io
import logging
from collections import deque
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import av
from av.container import OutputContainer

from fastseg.video.source import Source

AAC_RATE, AAC_FRAME = 48000, 1024
# A camera whose picture has stopped may go on sending sound. This is a minute or two of it.
MAX_LIVE_PACKETS = 5000
# Packets closer than this can get the same timestamp, which a muxer refuses.
MIN_STEP_SECONDS = 0.0005
# A shorter gap is filled with silence, and a longer one is a jump in the timestamps.
MAX_FILLED_SECONDS = 1.0

log = logging.getLogger(__name__)


class Heard(NamedTuple):
    packet: av.Packet
    seconds: float
    decoder: av.AudioCodecContext  # unlike the packet's stream, it outlives the source's connection


class Soundtrack:
    """Listens from now on. The source's thread fills it, and the writer's thread empties it."""

    def __init__(self, source: Source, container_format: str) -> None:
        self._source, self._format = source, container_format
        self._heard: deque[Heard] = deque()
        self._first_decoder: av.AudioCodecContext | None = None
        self._template: av.AudioStream | None = None
        self._track: _Copied | _Encoded | None = None
        self._not_before = 0.0
        self._warned = False
        source.on_audio = self._hear

    def heard_since(self, seconds: float) -> bool:
        return bool(self._heard) and self._heard[-1].seconds >= seconds

    def add_to(self, container: OutputContainer, start: float) -> None:
        """Adds a track that begins at `start` seconds, if there has been any sound since."""
        self._not_before = start
        if self._first_decoder is None or not self.heard_since(start):
            return
        if self._template is None:
            self._track = _Encoded(container, self._first_decoder)
        else:
            self._track = _Copied(container.add_stream_from_template(self._template), self._first_decoder)

    def packets(self, until: float) -> Iterator[av.Packet]:
        while self._heard and self._heard[0].seconds < until:
            heard = self._heard.popleft()
            if heard.seconds < self._not_before:
                continue
            self._not_before = heard.seconds + MIN_STEP_SECONDS
            if self._track and self._track.takes(heard):
                yield from self._track.packets(heard)
            elif not self._warned:
                self._warned = True
                cause = "changed its format" if self._track else "began too late"
                log.warning("the sound of %s %s, and is left out", self._source.name, cause)

    def last_packets(self) -> list[av.Packet]:
        return self._track.last_packets() if self._track else []

    def close(self) -> None:
        self._source.on_audio = lambda *_: None
        self._heard.clear()
        self._first_decoder = self._template = self._track = None

    def _hear(self, packet: av.Packet, seconds: float) -> None:
        stream = packet.stream
        if not isinstance(stream, av.AudioStream) or stream.codec_context is None or not packet.size:
            return
        if self._first_decoder is None:
            self._template = _trial_copy(stream, self._format)
            self._first_decoder = stream.codec_context
        if not self._source.live or len(self._heard) < MAX_LIVE_PACKETS:
            self._heard.append(Heard(packet, seconds, stream.codec_context))


def _trial_copy(stream: av.AudioStream, container_format: str) -> av.AudioStream | None:
    """The stream in a container in memory, where it outlives its source. None if the format refuses it.

    Only writing a header tells: MOV lists Opus and FLAC among its codecs, and then refuses them.
    """
    try:
        trial = av.open(io.BytesIO(), "w", container_format)
        copy = trial.add_stream_from_template(stream)
        trial.start_encoding()
    except (ValueError, av.FFmpegError):
        return None
    with contextlib.suppress(av.FFmpegError):  # an empty track can fail in the trailer
        trial.close()
    return copy


class _Copied:
    def __init__(self, stream: av.AudioStream, decoder: av.AudioCodecContext) -> None:
        self._stream, self._format = stream, self._format_of(decoder)
        # AAC from MPEG-TS has a header on each packet, which FFmpeg leaves on when it writes fragments.
        self._filter = av.BitStreamFilterContext("aac_adtstoasc" if decoder.name == "aac" else "null", stream)

    def takes(self, heard: Heard) -> bool:
        return self._format_of(heard.decoder) == self._format

    def packets(self, heard: Heard) -> Iterator[av.Packet]:
        time_base = heard.packet.time_base
        try:
            packets = self._filter.filter(heard.packet)
        except av.FFmpegError:  # it is damaged
            return
        for packet in packets:
            packet.stream, packet.time_base = self._stream, time_base
            packet.pts = packet.dts = round(heard.seconds / time_base)
            yield packet

    def last_packets(self) -> list[av.Packet]:
        return []

    @staticmethod
    def _format_of(decoder: av.AudioCodecContext) -> tuple[Any, ...]:
        return decoder.name, decoder.sample_rate, decoder.channels, decoder.extradata


class _Encoded:
    def __init__(self, container: OutputContainer, decoder: av.AudioCodecContext) -> None:
        layout = "mono" if decoder.channels == 1 else "stereo"
        self._stream = container.add_stream("aac", AAC_RATE, layout=layout)
        self._resampler = av.AudioResampler()
        self._format: tuple[Any, ...] = ()
        self._end = 0.0
        self._last_pts: int | None = None

    def takes(self, heard: Heard) -> bool:
        return True

    def packets(self, heard: Heard) -> Iterator[av.Packet]:
        try:
            frames = heard.decoder.decode(heard.packet)
        except av.FFmpegError:  # as in a player, damage is a moment of silence
            return
        seconds = heard.seconds
        for frame in frames:
            kind = (frame.format.name, frame.layout.name, frame.sample_rate)
            if kind != self._format or seconds - self._end > MAX_FILLED_SECONDS:
                # With "async", the samples follow their timestamps, and so cannot drift from the pictures.
                self._resampler = av.AudioResampler(
                    "fltp", self._stream.layout, AAC_RATE, AAC_FRAME, {"async": "1"}
                )
            frame.pts, frame.time_base = round(seconds * frame.sample_rate), Fraction(1, frame.sample_rate)
            seconds += frame.samples / frame.sample_rate
            self._format, self._end = kind, seconds
            yield from self._encoded(frame)

    def last_packets(self) -> list[av.Packet]:
        return [*self._encoded(None), *self._stream.encode(None)]

    def _encoded(self, frame: av.AudioFrame | None) -> Iterator[av.Packet]:
        for part in self._resampler.resample(frame):
            assert part.pts is not None
            if (
                self._last_pts is None or part.pts >= self._last_pts + AAC_FRAME
            ):  # a new resampler may overlap
                self._last_pts = part.pts
                yield from self._stream.encode(part)
