"""A decoder's planes reach the model upright, and with the colours that a player shows."""

import itertools

import av
import numpy as np
import pytest
import torch
from av.video.reformatter import VideoReformatter
from support import SHARED, bright, compiled, needs_shared, picture, tiny_fcn
from torch import nn
from videos import read_video, write_video

import fastseg
from fastseg import Preprocess, reference
from fastseg.images import Intake
from fastseg.video.frame import Converter
from fastseg.video.picture import HDR, Display

convert = Converter("rgb", Intake())


def seen_by_the_model(target, frame, preprocess=None):
    """H x W x 3, in the units of a byte."""
    fast = compiled(nn.Identity(), target, preprocess=preprocess or Preprocess(mean=0, std=1, scale=1.0))
    request = fast._frames(np.zeros((8, 8, 3), np.uint8), "rgb", "scores", None)[1]
    runner = fast._frame_runner(request._replace(shape=(1, *frame.shape), dtype=frame.dtype, yuv=frame.yuv))
    (y,) = runner(frame.pack_into(torch.zeros(frame.shape, dtype=frame.dtype))[None], torch.clone)
    return y[0].permute(1, 2, 0).cpu().numpy()


@pytest.mark.parametrize(
    ("matrix", "full_range", "rgb"),
    [(1, False, (254, 0, 0)), (6, False, (232, 0, 1)), (1, True, (239, 14, 14))],
)
@pytest.mark.parametrize("bits", [8, 10])
def test_matrix_and_range(bits, matrix, full_range, rgb, target, tmp_path):
    name, dtype = ("yuv420p", np.uint8) if bits == 8 else ("yuv420p10le", np.uint16)
    stored = av.VideoFrame(32, 32, name)
    for plane, value in zip(stored.planes, (63, 102, 240), strict=True):
        np.frombuffer(plane, dtype)[:] = value << (bits - 8)

    def tag(target):
        target.colorspace, target.color_range = matrix, 2 if full_range else 1
        return target

    path = write_video(
        tmp_path / "red.mp4", [tag(stored)], pix_fmt=name, setup=lambda s: tag(s.codec_context)
    )
    with av.open(path) as video:
        frame = convert(next(video.decode(video=0)))
    assert frame.yuv
    np.testing.assert_allclose(frame.rgb()[16, 16], rgb, atol=1)
    np.testing.assert_array_equal(seen_by_the_model(target, frame), frame.rgb())


FORMATS = (
    "yuv420p yuvj420p yuv422p yuv444p yuv440p yuv411p yuv420p10le yuv444p12le nv12 p010le yuyv422 uyvy422"
)


@pytest.mark.parametrize("size", [(24, 32), (23, 35)])
@pytest.mark.parametrize("name", [*FORMATS.split(), "gray", "bgr24", "yuva420p", "yuv420p10be"])
def test_pixel_formats(name, size):
    ramp = np.indices(size).transpose(1, 2, 0) @ np.array([[2, 0, 1], [0, 1, 1]]) + (150, 60, 20)
    stored = av.VideoFrame.from_ndarray(ramp.astype(np.uint8), "rgb24")
    stored = VideoReformatter().reformat(
        stored, format=name, dst_colorspace="itu709" if "r2" not in name else None
    )
    frame = convert(stored)
    assert bool(frame.yuv) == (name in FORMATS.split())
    np.testing.assert_allclose(
        frame.rgb(), stored.to_ndarray(format="rgb24") if name == "gray" else ramp, atol=5
    )
    if frame.yuv:
        packed = frame.pack_into(torch.zeros(frame.shape, dtype=frame.dtype))[None]
        np.testing.assert_array_equal(reference.rgb(packed, frame.yuv)[0].permute(1, 2, 0), frame.rgb())


@pytest.mark.parametrize(("turns", "mirrored"), list(itertools.product(range(4), [False, True])))
def test_display_matrix(turns, mirrored, target, tmp_path):
    stored = [picture(32, 48)]
    ((_, plain),) = read_video(write_video(tmp_path / "plain.mp4", stored))
    path = write_video(
        tmp_path / "a.mp4", stored, setup=lambda s: s.set_display_rotation(90 * turns, hflip=mirrored)
    )
    expected = np.rot90(plain, turns)[:, :: -1 if mirrored else 1]
    with av.open(path) as video:
        decoded = next(video.decode(video=0))
    frame = convert(decoded)
    np.testing.assert_allclose(frame.rgb(), expected, atol=3)
    np.testing.assert_array_equal(seen_by_the_model(target, frame), frame.rgb())
    np.testing.assert_array_equal(Display().rgb(decoded), expected)


@pytest.mark.parametrize(
    "preprocess", [Preprocess((20, 26), order="bgr"), Preprocess((10, 12), antialias=True)]
)
def test_the_mask_is_that_of_the_frame(preprocess, hopper, tmp_path):
    path = write_video(tmp_path / "a.mp4", [picture(32, 48)], setup=lambda s: s.set_display_rotation(90))
    fast = compiled(tiny_fcn(), hopper, "auto", preprocess)
    (result,) = fast.stream(path)
    assert len(np.unique(result.mask)) > 1
    np.testing.assert_array_equal(result.mask, fast.segment(result.frame))


@needs_shared
@pytest.mark.parametrize(
    "name", ["av1-10bit.mp4", "odd-479x359.webm", "phone-rotated-hlg.MOV", "variable-rate-full-range.mp4"]
)
def test_real_files_look_as_ffmpeg_shows_them(name):
    with av.open(SHARED / "media" / name) as video:
        decoded = next(video.decode(video=0))
    frame = convert(decoded)
    assert bool(frame.yuv) == (decoded.color_trc not in HDR)
    assert np.abs(frame.rgb().astype(int) - Display().rgb(decoded)).mean() < 1.5


def test_every_colour_is_the_standards_to_the_nearest_byte():
    stored = av.VideoFrame.from_ndarray(
        np.random.default_rng(0).integers(256, size=(3, 200, 200), dtype=np.uint8), "yuv444p"
    )
    stored.colorspace, stored.color_range = 1, 1
    y, u, v = (stored.to_ndarray() - np.array([16, 128, 128])[:, None, None]) / np.array([219, 224, 224])[
        :, None, None
    ]
    exact = 255 * np.stack([y + 1.5748 * v, y - 0.187324 * u - 0.468124 * v, y + 1.8556 * u], 2)
    assert np.abs(convert(stored).rgb() - exact.clip(0, 255)).max() < 0.56


def frames_of(path):
    return list(fastseg.compile(bright()).stream(path))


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
    read = frames_of(write_video(tmp_path / name, frames, **options))
    assert [p.timestamp for p in read] == pytest.approx([i / 25 for i in range(6)], abs=1e-3)
    np.testing.assert_allclose([p.frame for p in read], frames, atol=5)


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
    assert [r.mask.shape for r in frames_of(SHARED / "media" / name)] == [size] * count
