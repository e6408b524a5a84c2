"""One opening of a file, a webcam or a URL, and the frames and audio in it."""

import contextlib
import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Generator, Iterator
from fractions import Fraction

import av

from fastseg.video import nvdec
from fastseg.video.address import Address
from fastseg.video.decoders import FileDecoder, LiveDecoder
from fastseg.video.picture import orientation
from fastseg.video.source import DEFAULT_RATE
from fastseg.video.watchdog import Watchdog

COVER_ART = av.stream.Disposition.attached_pic
FASTEST_LIVE_RATE = 240  # above it, FFmpeg has taken the time base for the rate
EARLY_AUDIO_PACKETS = 1000  # the most that are kept from before the first frame
DEVICE_POLL_SECONDS = 0.002


class Reader:
    """Reads as far as the first frame at once, so that what it says of the video is true."""

    def __init__(self, address: Address, timeout: float, stopping: threading.Event, gpu: int | None) -> None:
        self._address, self._stopping = address, stopping
        self._watchdog = Watchdog(timeout if address.live else math.inf, stopping)
        self.caught_up_at = time.perf_counter()  # when the reader last had to wait for a frame
        with contextlib.ExitStack() as resources:
            with self._calling(), nvdec.accelerator(gpu) as hwaccel:
                self._container = resources.enter_context(
                    address.open(
                        timeout=timeout if address.live else None, hwaccel=hwaccel, metadata_errors="replace"
                    )
                )
            self._describe()
            items = resources.enter_context(contextlib.closing(self._items()))
            if address.live:
                resources.callback(self._watchdog.close)
                self._watchdog.guard(self._container)
            self.items = itertools.chain(self._up_to_first_frame(items), items)
            self.close = resources.pop_all().close

    def _describe(self) -> None:
        container = self._container
        video, audio = container.streams.best("video"), container.streams.best("audio")
        if (
            not isinstance(video, av.VideoStream)
            or video.codec_context is None
            or video.disposition & COVER_ART
        ):
            raise self._address.unreadable("it has no video stream that can be decoded")
        self._video, self.format = video, container.format
        self.audio = audio if isinstance(audio, av.AudioStream) and audio.codec_context else None
        self.live = not self._address.is_finite(container)
        self.rate: Fraction = video.guessed_rate or DEFAULT_RATE
        if self.live and self.rate > FASTEST_LIVE_RATE:
            self.rate = DEFAULT_RATE
        self.time_base: Fraction = video.time_base or 1 / self.rate
        self.pixel_aspect: Fraction = video.sample_aspect_ratio or Fraction(1)
        self._duration = 0 if self.live else (container.duration or 0) / av.time_base
        self.expected_frames = (
            None if self.live else video.frames or round(self._duration * self.rate) or None
        )
        if self.live:  # to fill in a missing timestamp, FFmpeg would wait for later frames
            container.flags &= ~av.container.Flags.gen_pts.value  # type: ignore[operator]

    def _up_to_first_frame(
        self, items: Iterator[av.VideoFrame | av.Packet]
    ) -> Iterator[av.VideoFrame | av.Packet]:
        """The frame goes before the audio, whose times count from it."""
        audio: deque[av.Packet] = deque(maxlen=EARLY_AUDIO_PACKETS)
        for item in items:
            if isinstance(item, av.VideoFrame):
                if orientation(item)[0]:
                    self.pixel_aspect = 1 / self.pixel_aspect
                return iter([item, *audio])
            audio.append(item)
        raise self._address.unreadable("it has no frames")

    def _items(self) -> Generator[av.VideoFrame | av.Packet, None, None]:
        decoder = LiveDecoder(self._video, self._address.lossy) if self.live else FileDecoder(self._video)
        count = 0
        try:
            for packet, waited in self._packets():
                if packet.stream is self.audio and packet.size:
                    yield packet
                for frame in decoder.decode(packet, waited):
                    self._watchdog.suspend()
                    yield frame
                    self._watchdog.restart()
                    count += 1
        except av.FFmpegError as error:
            raise self._address.unreadable(
                f"it is damaged after {float(count / self.rate):.2f} s ({error.strerror})"
            ) from error
        if cause := decoder.shortfall(self._duration):
            raise self._address.unreadable(cause)

    def _packets(self) -> Generator[tuple[av.Packet, float], None, None]:
        """Each with the seconds spent waiting since the last video packet."""
        waited, packets = 0.0, self._container.demux()
        try:
            while True:
                asked, packet = time.perf_counter(), None
                with self._calling():
                    try:
                        packet = next(packets)
                    except StopIteration:
                        break
                    except av.error.BlockingIOError:  # a webcam has no frame yet
                        time.sleep(DEVICE_POLL_SECONDS)
                        packets = self._container.demux()
                waited += time.perf_counter() - asked
                if packet is None:
                    continue
                if waited * self.rate > 1 / 3:  # less may be the wait for the GIL
                    self.caught_up_at = time.perf_counter()
                yield packet, waited
                if packet.stream is self._video:
                    waited = 0.0
        finally:
            packets.close()  # type: ignore[attr-defined]  # ends the time-out, which would cut off RTSP's goodbye

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        """An interrupted call may fail in any way, or return the half of a frame that it has."""
        try:
            with self._address.discretion(), self._watchdog.watching():
                yield
        except av.FFmpegError as error:
            if not (self._watchdog.expired() or isinstance(error, av.ExitError)):
                raise self._address.explain(error) from error
        else:
            if not self._watchdog.expired():
                return
        if self._stopping.is_set():
            raise self._address.unreadable("it was stopped")
        raise self._address.unreadable(f"it sent no picture for {self._watchdog.timeout:g} s")
