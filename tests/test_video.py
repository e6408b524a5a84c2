"""`stream` over files as people save them."""

import contextlib
import itertools
from types import SimpleNamespace

import av
import numpy as np
import pytest
from support import SHARED, needs_shared, picture, tiny_fcn
from videos import noise, read_video, write_video

import fastseg
from fastseg.video.picture import Display
from fastseg.video.sources import source_of


@pytest.fixture
def fast():
    return fastseg.compile(tiny_fcn())


def pictures(path):
    with contextlib.closing(source_of(path)) as source:
        display = Display()
        return [SimpleNamespace(rgb=display.rgb(p.content), timestamp=p.timestamp) for p in source.pictures()]


def test_each_frame_gets_its_own_mask_and_time(fast, tmp_path):
    frames = [picture(32, 48, seed=seed) for seed in range(4)]
    path = write_video(tmp_path / "my clip: 1.MP4", frames, [0, 33, 200, 233])
    results = list(fast.stream(path))
    assert [r.index for r in results] == [0, 1, 2, 3]
    assert [r.timestamp for r in results] == pytest.approx([0, 0.033, 0.2, 0.233])
    for result, (_, frame) in zip(results, read_video(path), strict=True):
        np.testing.assert_array_equal(result.frame, frame)
        np.testing.assert_array_equal(result.mask, fast.segment(frame))
        np.testing.assert_array_equal(result.overlay(), fastseg.overlay(frame, result.mask))
        assert (result.source, result.dropped) == (str(path), 0)
        assert result.latency > 0


def test_a_closed_stream_ends(fast, tmp_path):
    with fast.stream(write_video(tmp_path / "a.mp4", noise(5))) as results:
        assert next(results).index == 0
    assert list(results) == []


@pytest.mark.parametrize(("turns", "mirrored"), list(itertools.product(range(4), [False, True])))
def test_display_matrix(turns, mirrored, tmp_path):
    stored = [picture(32, 48)]
    ((_, plain),) = read_video(write_video(tmp_path / "plain.mp4", stored))
    path = write_video(
        tmp_path / "turned.mp4", stored, setup=lambda s: s.set_display_rotation(90 * turns, hflip=mirrored)
    )
    expected = np.rot90(plain, turns)
    np.testing.assert_array_equal(pictures(path)[0].rgb, expected[:, ::-1] if mirrored else expected)


@pytest.mark.parametrize(
    ("matrix", "full_range", "rgb"),
    [(1, False, (254, 0, 0)), (6, False, (232, 0, 1)), (1, True, (239, 14, 14))],
)
def test_colour_matrix_and_range(matrix, full_range, rgb, tmp_path):
    planes = np.concatenate([np.full((32, 32), 63), np.full((8, 32), 102), np.full((8, 32), 240)]).astype(
        np.uint8
    )

    def tag(target):
        target.colorspace, target.color_range = matrix, 2 if full_range else 1
        return target

    frame = tag(av.VideoFrame.from_ndarray(planes, "yuv420p"))
    path = write_video(tmp_path / "red.mp4", [frame], setup=lambda stream: tag(stream.codec_context))
    np.testing.assert_allclose(pictures(path)[0].rgb[16, 16], rgb, atol=2)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {"pix_fmt": "yuv444p"}),
        ("a.mov", {"pix_fmt": "yuv420p10le"}),
        ("a.mkv", {"codec": "ffv1", "pix_fmt": "bgr0"}),
        ("a.avi", {"codec": "mjpeg", "pix_fmt": "yuvj420p"}),
        ("a.webm", {"codec": "libvpx-vp9"}),
        ("a.ts", {}),
        ("a.h264", {}),
    ],
)
def test_formats(name, options, tmp_path):
    frames = [np.full((32, 48, 3), (200, 30 * i, 60), np.uint8) for i in range(6)]
    read = pictures(write_video(tmp_path / name, frames, **options))
    assert [p.timestamp for p in read] == pytest.approx([i / 25 for i in range(6)], abs=1e-3)
    np.testing.assert_allclose([p.rgb for p in read], frames, atol=5)


@needs_shared
@pytest.mark.parametrize(
    ("name", "count", "size"),
    [
        ("av1-10bit.mp4", 60, (1080, 1920)),
        ("odd-479x359.webm", 30, (359, 479)),
        ("phone-rotated-hlg.MOV", 4, (1280, 720)),
        ("variable-rate-full-range.mp4", 7, (720, 1280)),
    ],
)
def test_real_files(name, count, size):
    assert [p.rgb.shape for p in pictures(SHARED / "media" / name)] == [(*size, 3)] * count
