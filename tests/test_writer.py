"""The video writer and its sound, fed by hand."""

import contextlib
import os
import shutil
from fractions import Fraction

import av
import numpy as np
import pytest
from support import picture
from videos import read_video

from fastseg.video.source import Source
from fastseg.video.writer import VideoWriter

GREY = np.full((32, 48, 3), 128, np.uint8)


def source(live=False):
    made = Source("camera")
    made.live = live
    return made


@contextlib.contextmanager
def writing(path, source, cut=False):
    with contextlib.closing(VideoWriter(path, source)) as writer:
        yield writer
        writer.finish(cut)


def write_beep(path, codec, rate=48000, seconds=2, with_video=False):
    """Silence, but for a beep from 1.0 to 1.2 s."""
    times = np.arange(rate * seconds) / rate
    samples = (20000 * np.sin(2 * np.pi * 440 * times) * ((times >= 1) & (times < 1.2))).astype(np.int16)
    with av.open(str(path), "w") as container:
        video = with_video and container.add_stream("libx264", 25, width=48, height=32)
        audio = container.add_stream(codec, rate, layout="mono")
        for start in range(0, len(samples), rate // 25):
            frame = av.AudioFrame.from_ndarray(samples[None, start : start + rate // 25], "s16", "mono")
            frame.sample_rate, frame.pts, frame.time_base = rate, start, Fraction(1, rate)
            container.mux(audio.encode(frame))
            if video:
                container.mux(video.encode(av.VideoFrame.from_ndarray(GREY, "rgb24")))
        container.mux(audio.encode(None) + (video.encode(None) if video else []))
    return path


def play(path, source, offset=0):
    """Sends all of a file's sound and closes it, as a reader does that is ahead of the results."""
    with av.open(str(path)) as container:
        source.audio = container.streams.audio[0]
        for packet in container.demux(source.audio):
            if packet.size:
                source.on_audio(packet, offset + float(packet.pts * packet.time_base))


def beeps(path):
    """When each begins."""
    with av.open(str(path)) as container:
        loud = [
            frame.time
            + np.flatnonzero(np.abs(samples) > (5000 if samples.dtype == np.int16 else 0.15)) / frame.rate
            for frame in container.decode(audio=0)
            for samples in [frame.to_ndarray()[0]]
        ]
    times = np.concatenate(loud)
    return times[np.diff(times, prepend=-1) > 0.3].tolist()


def sound(path):
    with av.open(str(path)) as container:
        stream = container.streams.audio[0]
        return stream.codec.canonical_name, [bytes(p) for p in container.demux(stream) if p.size]


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("size", [(32, 48), (33, 47)])
@pytest.mark.parametrize("name", ["out.mp4", "OUT.MKV", "a:%d.mov"])
def test_size_colour_and_time_are_kept(name, size, live, tmp_path):
    times = [0, 0.033, 0.2, 0.233]
    frames = [np.full((*size, 3), (220, 50 * i, 20), np.uint8) for i in range(4)]
    with writing(tmp_path / name, source(live)) as writer:
        for frame, time in zip(frames, times, strict=True):
            writer.write(frame, time)
        assert (tmp_path / name).exists() == live
    written_times, written = zip(*read_video(tmp_path / name), strict=True)
    assert written_times == pytest.approx(times, abs=1e-3)
    np.testing.assert_allclose(written, frames, atol=5)
    assert os.listdir(tmp_path) == [name]


def test_an_output_that_ends_in_long_pauses_states_its_whole_length(tmp_path):
    with writing(tmp_path / "out.mp4", source()) as writer:
        for time in [0.033 * i for i in range(30)] + [3, 6, 9]:
            writer.write(picture(32, 48), time)
    with av.open(tmp_path / "out.mp4") as video:
        assert video.duration / av.time_base >= 9


def test_a_frame_of_another_size_is_scaled(tmp_path):
    with writing(tmp_path / "out.mp4", source(live=True)) as writer:
        writer.write(GREY, 0)
        writer.write(np.full((65, 99, 3), 200, np.uint8), 0.04)
    np.testing.assert_allclose(read_video(tmp_path / "out.mp4")[1][1], np.full_like(GREY, 200), atol=3)


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize(
    ("origin", "codec", "rate", "name", "written"),
    [
        ("in.mp4", "aac", 44100, "out.mp4", "aac"),
        ("in.mp4", "aac", 48000, "out.mkv", "aac"),
        ("in.aac", "aac", 48000, "out.mp4", "aac"),
        ("in.aac", "aac", 48000, "out.mkv", "aac"),
        ("in.webm", "libopus", 48000, "out.mkv", "opus"),
        ("in.webm", "libopus", 48000, "out.mov", "aac"),
        ("in.wav", "pcm_mulaw", 8000, "out.mp4", "aac"),
        ("in.wav", "pcm_mulaw", 8000, "out.mov", "pcm_mulaw"),
    ],
)
def test_sound_is_kept_in_sync(origin, codec, rate, name, written, live, tmp_path):
    camera, origin = source(live), write_beep(tmp_path / origin, codec, rate)
    with writing(tmp_path / name, camera) as writer:
        play(origin, camera)
        for index in range(50):
            writer.write(GREY, index / 25)
    assert sound(tmp_path / name)[0] == written
    assert beeps(tmp_path / name) == pytest.approx(beeps(origin), abs=0.03 if live else 0.01)
    times = [time for time, _ in read_video(tmp_path / name)]
    assert times == pytest.approx(np.arange(50) / 25, abs=0.03 if live else 0.001)


@pytest.mark.parametrize("name", ["out.mp4", "out.mkv"])
@pytest.mark.parametrize(
    ("origin", "codec", "rate"), [("in.mp4", "aac", 48000), ("in.wav", "pcm_mulaw", 8000)]
)
def test_sound_stays_in_sync_after_a_night_without_signal(origin, codec, rate, name, tmp_path):
    camera, origin, morning = source(live=True), write_beep(tmp_path / origin, codec, rate), 10 * 3600
    with writing(tmp_path / name, camera) as writer:
        for offset in (0, morning):
            play(origin, camera, offset)
            for index in range(50):
                writer.write(GREY, offset + index / 25)
    assert beeps(tmp_path / name) == pytest.approx([1, morning + 1], abs=0.03)
    assert read_video(tmp_path / name)[50][0] == pytest.approx(morning, abs=0.03)


def test_sound_that_changes_its_format_does_not_spoil_a_copy(tmp_path, caplog):
    camera = source(live=True)
    with writing(tmp_path / "out.mp4", camera) as writer:
        play(write_beep(tmp_path / "a.mp4", "aac"), camera)
        play(write_beep(tmp_path / "b.wav", "pcm_mulaw", 8000), camera, 3)
        for index in range(125):
            writer.write(GREY, index / 25)
    assert beeps(tmp_path / "out.mp4") == pytest.approx([1], abs=0.03)
    assert caplog.text.count("changed its format") == 1


def test_sound_that_begins_late_is_waited_for(tmp_path):
    file, origin = source(), write_beep(tmp_path / "in.mp4", "aac")
    with av.open(origin) as announced, writing(tmp_path / "out.mp4", file) as writer:
        file.audio = announced.streams.audio[0]
        for index in range(125):
            writer.write(GREY, index / 25)
        play(origin, file, 5)
    assert beeps(tmp_path / "out.mp4") == pytest.approx([6], abs=0.03)
    assert len(read_video(tmp_path / "out.mp4")) == 125


@pytest.mark.parametrize("name", ["out.mp4", "out.mov", "out.mkv"])
@pytest.mark.parametrize("audio", ["none", "announced", "stops", "goes on"])
def test_an_unfinished_recording_plays(audio, name, tmp_path):
    camera, origin = (
        source(live=True),
        write_beep(tmp_path / "in.aac", "aac", seconds=1 if audio == "stops" else 6),
    )
    with av.open(origin) as announced, writing(tmp_path / name, camera) as writer:
        camera.audio = None if audio == "none" else announced.streams.audio[0]
        if audio in ("stops", "goes on"):
            play(origin, camera)
        for index in range(125):
            writer.write(GREY, index / 25)
        left = shutil.copy(tmp_path / name, tmp_path / f"killed-{name}")
    assert read_video(left)[-1][0] > 3.5
    assert audio != "goes on" or beeps(left) == pytest.approx(beeps(origin), abs=0.03)
