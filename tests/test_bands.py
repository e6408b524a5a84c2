"""Files and arrays of many bands, of 16 bits, or of very many pixels."""

import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from support import CPU, assert_best_class, compiled, eager, picture
from test_images import ADOBE, STORED, assert_shows, exif, png, rgb_profile
from torch import nn

import fastseg
from fastseg import InputError, Preprocess
from fastseg.cli import main
from fastseg.images import Intake, as_frames, check_header

LARGE = Intake(large=True)


def bands(count, dtype=np.uint16):
    high, low = (picture(20, 36, count, seed).astype(dtype) for seed in (0, 1))
    return high if dtype == np.uint8 else high * 256 + low


@pytest.fixture
def tiff(tmp_path, monkeypatch):
    monkeypatch.setattr("fastseg.images.shown.STRIP_PIXELS", 250)

    def saved(pixels, photometric="minisblack", planar=False, **options):
        path, layout = tmp_path / "scene.tif", "separate" if planar else "contig"
        stored = np.moveaxis(pixels, 2, 0) if planar else pixels
        tifffile.imwrite(path, stored, photometric=photometric, planarconfig=layout, **options)
        return path

    return saved


def assert_reads(path, expected, **intake):
    for large in (False, True):
        pixels = as_frames(path, Intake(expected.shape[2], large=large, **intake)).pixels[0]
        np.testing.assert_array_equal(pixels.numpy(), expected, strict=True)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize(
    ("count", "options"),
    [
        (2, {"byteorder": ">"}),
        (3, {}),
        (3, {"photometric": "rgb", "compression": "lzw"}),
        (4, {"photometric": "rgb", "extrasamples": ["unassalpha"], "compression": "lzw", "predictor": True}),
        (4, {"photometric": "rgb", "extrasamples": ["unspecified"], "compression": "zlib", "tile": (16, 16)}),
        (
            4,
            {"extratags": [(33550, "d", 3, (0.6, 0.6, 0)), (34735, "H", 4, (1, 1, 0, 0))], "rowsperstrip": 3},
        ),
        (13, {"compression": "zstd", "bigtiff": True}),
    ],
)
def test_a_tiff_gives_its_bands_as_stored(count, options, planar, dtype, tiff):
    assert_reads(tiff(bands(count, dtype), planar=planar, **options), bands(count, dtype))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("count", [2, 3, 4])
def test_a_png_gives_its_bands_as_stored(count, dtype, tmp_path):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(bands(count, dtype)))
    assert_reads(tmp_path / "a.png", bands(count, dtype))


@pytest.mark.parametrize("orientation", STORED)
def test_bands_are_upright(orientation, tiff, tmp_path):
    assert_reads(tiff(STORED[orientation](bands(4)), extratags=[(274, "H", 1, orientation)]), bands(4))
    stored, tags = STORED[orientation](bands(3)).astype(">u2"), b"eXIf" + exif(orientation)[6:]
    (tmp_path / "a.png").write_bytes(png(*stored.shape[1::-1], 16, 2, stored, tags))
    assert_reads(tmp_path / "a.png", bands(3))


def test_a_model_of_pictures_gets_16_bits_as_a_viewer_shows_them(tiff):
    four = bands(4)
    colours, alpha = four[..., :3] / 257, four[..., 3:] / 65535
    assert_reads(tiff(four, "rgb", extrasamples=["unspecified"]), four[..., :3])
    assert_shows(tiff(four, "rgb", extrasamples=["unassalpha"]), 255 - (255 - colours) * alpha, 0.003)
    four[..., :3] = np.rint(four[..., :3] * alpha)
    assert_shows(tiff(four, "rgb", extrasamples=["assocalpha"]), 255 - (255 - colours) * alpha, 0.005)
    assert_shows(tiff(bands(3), "rgb"), bands(3) @ [0.299, 0.587, 0.114] / 257, 0.003, grey=True)
    narrow = (bands(3) >> 8).astype(np.uint8)
    converted = as_frames(tiff(narrow, "rgb", iccprofile=rgb_profile(ADOBE))).pixels[0].numpy()
    assert (converted != narrow).any()
    assert_reads(tiff(bands(3), "rgb", iccprofile=rgb_profile(ADOBE)), converted)


def test_a_large_tiff_of_jpeg_tiles_is_rgb(tiff, monkeypatch):
    path = tiff(bands(3, np.uint8), "rgb", compression="jpeg", subsampling=(1, 1), tile=(16, 16))
    expected = np.array(Image.open(path).convert("RGB"))
    monkeypatch.setattr("fastseg.images.bands.LARGE_PIXELS", 300)
    monkeypatch.delattr(Image, "open")
    assert_shows(path, expected, 2)


def test_preprocessing_for_bytes_gets_bytes(tiff):
    model, path = nn.Conv2d(3, 2, 1), tiff(bands(3), "rgb")
    for preprocess, pixels in [
        (Preprocess(mean=(104, 117, 123), std=1, scale=1), (bands(3) >> 8).astype(np.uint8)),
        (Preprocess(mean=9000, std=3000, scale=1), bands(3)),
    ]:
        fast = fastseg.compile(model, preprocess=preprocess, backend="torch")
        np.testing.assert_array_equal(*(fast.segment(image, output="scores") for image in (path, pixels)))


def test_signed_bands_must_not_be_negative_nor_floats(tiff):
    assert_reads(tiff((bands(4) // 2).astype(np.int16)), bands(4) // 2)
    for pixels, message in [(np.int16(-9999), "down to -9999"), (np.float32(1), "floating-point")]:
        with pytest.raises(InputError, match=message):
            as_frames(tiff(np.full((5, 6, 4), pixels)), Intake(4))


@pytest.mark.parametrize("share", [0.01, 0.7])
def test_bands_that_are_cut_short(share, tiff, tmp_path):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(bands(4)))
    for path in (tiff(bands(4), compression="lzw", rowsperstrip=2), tmp_path / "a.png"):
        path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
        with pytest.raises(InputError, match=r"damaged.* cut short"):
            as_frames(path, Intake(4))


@pytest.mark.parametrize("count", [4, 7])
def test_any_number_of_channels(count, tiff):
    model, pixels = nn.Conv2d(count, 5, 3, padding=1, bias=False), bands(count)
    fast = compiled(model, CPU, preprocess=Preprocess(mean=0.5, std=0.25))
    expected = eager(model, torch.from_numpy(pixels / 65535 * 4 - 2).float().permute(2, 0, 1))
    path = tiff(pixels, "rgb", planar=True, extrasamples=["unassalpha"] + ["unspecified"] * (count - 4))
    for image in (pixels, path):
        assert_best_class(fast.segment(image), expected)
        assert_best_class(fast.segment(image, tile=16, overlap=8), expected)
    with pytest.raises(InputError, match=f"the image has 3 channels, but the model takes {count}"):
        fast.segment(tiff(bands(3)))


def test_bands_that_the_preprocessing_does_not_fit(tiff):
    for channels in (3, 4):
        with pytest.raises(InputError, match="the image has 4 channels, but the preprocessing is for 3"):
            compiled(nn.Conv2d(channels, 2, 1), CPU).segment(tiff(bands(4)))


@pytest.mark.parametrize("flags", ["", "--tile 16 --overlap 8"])
def test_the_command(flags, tiff, tmp_path, monkeypatch):
    fast = compiled(nn.Conv2d(4, 5, 1, bias=False), CPU, preprocess=Preprocess(mean=0.5, std=0.25))
    monkeypatch.setattr("fastseg.cli.run.compiled_model", lambda _: fast)
    monkeypatch.chdir(tmp_path)
    tiff(bands(4), "rgb", planar=True, compression="lzw")
    assert main(f"run scene.tif --masks mask.png -o out.png {flags}".split()) == 0
    mask, frame = fast.segment(bands(4)), (bands(4)[..., :3] / 257).round().astype(np.uint8)
    np.testing.assert_array_equal(Image.open("mask.png"), mask)
    np.testing.assert_array_equal(Image.open("out.png"), fastseg.overlay(frame, mask))


@pytest.mark.parametrize("suffix", ["png", "jpg", "bmp", "ppm", "tif"])
def test_tiles_lift_pillows_limit_without_changing_it(suffix, tmp_path, monkeypatch):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(bands(3, np.uint8)).save(path)
    expected = np.array(Image.open(path))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 300)
    with pytest.raises(InputError, match=r"more than 600 pixels.*--tile"):
        as_frames(path)
    monkeypatch.setattr("fastseg.images.shown.STRIP_PIXELS", 250)
    monkeypatch.setattr("fastseg.images.bands.LARGE_PIXELS", 300)
    np.testing.assert_array_equal(as_frames(path, LARGE).pixels[0], expected)
    assert Image.MAX_IMAGE_PIXELS == 300


def test_limits_are_checked_from_the_header(tiff, tmp_path):
    def headers(side, count):
        (tmp_path / "a.png").write_bytes(png(side, side, 8, 2, []))
        path = tiff(bands(count))
        for tag, old in [(256, 36), (257, 20)]:
            entries = (struct.pack("<HHII", tag, 4, 1, value) for value in (old, side))
            path.write_bytes(path.read_bytes().replace(*entries))
        return tmp_path / "a.png", path

    for path in headers(20_000, 4):
        check_header(path, LARGE)
        with pytest.raises(InputError, match=r"more than 178,956,970 pixels.*tile= or --tile"):
            as_frames(path)
    for path in headers(50_000, 2):
        with pytest.raises(InputError, match="at most 2,147,483,648 pixels in 16 GiB"):
            as_frames(path, LARGE)
    with pytest.raises(InputError, match="in 16 GiB"):
        as_frames(headers(20_000, 30)[1], LARGE)
