"""Image files reach the model as a viewer shows them."""

import io
import itertools
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin
from support import SHARED, STREET, needs_shared, picture, tiny_fcn

import fastseg
from fastseg import InputError
from fastseg.images import Intake, as_frames

RGB = picture(12, 14)
GREY = RGB[..., 0]
ORIENTATION = 0x0112
# How a camera stores the upright picture under each tag.
STORED = {
    1: lambda x: x,
    2: np.fliplr,
    3: lambda x: np.rot90(x, 2),
    4: np.flipud,
    5: lambda x: x.swapaxes(0, 1),
    6: np.rot90,
    7: lambda x: np.rot90(x, 2).swapaxes(0, 1),
    8: lambda x: np.rot90(x, -1),
}
# The red, green and blue of each space in XYZ, under D50.
SRGB = np.array([[0.43607, 0.22249, 0.01392], [0.38515, 0.71687, 0.09708], [0.14307, 0.06061, 0.7141]])
P3 = np.array([[0.51512, 0.2412, -0.00105], [0.29198, 0.69225, 0.04189], [0.1571, 0.06657, 0.78407]])
ADOBE = np.array([[0.60974, 0.31111, 0.01947], [0.20528, 0.62567, 0.06087], [0.14919, 0.06322, 0.74457]])


@pytest.fixture
def save(tmp_path):
    def saved(image, suffix="png", **options):
        path = tmp_path / f"my photo.{suffix}"
        (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)
        return path

    return saved


def assert_shows(source, expected, tolerance=0, grey=False):
    """`expected` goes from 0 to 255, and may have one channel for three equal ones."""
    pixels = as_frames(source, Intake(1 if grey else 3)).pixels[0].numpy()
    assert pixels.shape == (*expected.shape[:2], 1 if grey else 3)
    assert abs(pixels / (np.iinfo(pixels.dtype).max / 255) - np.atleast_3d(expected)).max() <= tolerance


def exif(orientation):
    tags = Image.Exif()
    tags[ORIENTATION] = orientation
    return tags.tobytes()


def encoded(light):
    light = light.clip(0, 1)
    return 255 * np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


def fixed(*numbers):
    return b"".join(struct.pack(">i", round(65536 * number)) for number in numbers)


def icc(kinds, **tags):
    """`kinds` names the device's class, its colour space, and the space that the tags lead to."""
    table, data, start = b"", b"", 132 + 12 * len(tags)
    for name, tag in tags.items():
        table += struct.pack(">4sII", name.encode(), start + len(data), len(tag))
        data += tag + bytes(-len(tag) % 4)
    header = struct.pack(">I4xI12s12x4s28x", start + len(data), 0x2100000, kinds, b"acsp")
    return (header + fixed(0.9642, 1, 0.8249)).ljust(128, b"\0") + struct.pack(">I", len(tags)) + table + data


def power(gamma):
    return struct.pack(">4s4xIH", b"curv", 1, round(256 * gamma))


def rgb_profile(primaries):
    tags = {f"{name}XYZ": b"XYZ \0\0\0\0" + fixed(*xyz) for name, xyz in zip("rgb", primaries, strict=True)}
    return icc(b"mntrRGB XYZ ", **tags, **{f"{name}TRC": power(2.2) for name in "rgb"})


def png(width, height, depth, colour_type, rows, *more):
    chunks = [b"IHDR" + struct.pack(">IIBB3x", width, height, depth, colour_type), *more]
    chunks += [b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def test_a_file_gives_the_mask_of_its_pixels(save):
    fast, path = fastseg.compile(tiny_fcn()), save(RGB, "PNG")
    for same in (path, str(path), Image.open(path), Image.open(path).convert("RGBA")):
        np.testing.assert_array_equal(fast.segment(same), fast.segment(RGB), strict=True)
    np.testing.assert_array_equal(fast.segment(path, order="bgr"), fast.segment(RGB))


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        ("jpg", {"quality": 100, "subsampling": 0}),
        ("png", {}),
        ("tif", {}),
        ("tif", {"compression": "tiff_lzw"}),
        ("webp", {"lossless": True}),
    ],
)
def test_orientation(suffix, options, orientation, save):
    tolerance = 4 * (suffix == "jpg")
    for upright in (GREY, RGB):
        path = save(STORED[orientation](upright), suffix, exif=exif(orientation), **options)
        assert_shows(path, upright, tolerance)
    with Image.open(path) as opened:
        for _ in range(2):  # the first call must leave the user's image as it was
            assert_shows(opened, RGB, tolerance)


@pytest.mark.filterwarnings("ignore:.*(Corrupt EXIF|Truncated File)")
@pytest.mark.parametrize("tags", [b"Exif\0\0nonsense", exif(6)[:12], exif(6)[:20], exif(0), exif(9)])
def test_a_picture_with_unreadable_exif_stays_as_stored(tags, save):
    assert_shows(save(RGB, exif=tags), RGB)


def test_a_fault_in_another_tag_does_not_lose_the_orientation(save):
    text_for_a_number = struct.pack(">HHI4s", 0x011A, 2, 4, b"abc")
    tags = b"MM\0*" + struct.pack(">IHHHIH2x", 8, 2, ORIENTATION, 3, 1, 6) + text_for_a_number + bytes(4)
    assert_shows(save(STORED[6](RGB), exif=tags), RGB)


@pytest.mark.parametrize("grey", [False, True])
@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_grey_of_each_depth(suffix, grey, save):
    deep = GREY.astype(np.uint16) * 256 + RGB[..., 1]
    assert_shows(save(GREY, suffix), GREY, grey=grey)
    assert_shows(save(GREY > 127, suffix), 255 * (GREY > 127), grey=grey)
    assert_shows(save(deep, suffix), deep / 257, grey=grey)


def test_colour_for_a_grey_model(save):
    assert_shows(save(RGB), RGB @ [0.299, 0.587, 0.114], 0.51, grey=True)


def test_16_bit_colour(tmp_path):
    path, deep = tmp_path / "deep.png", (RGB.astype(int) * 256 + 99).astype(">u2")
    path.write_bytes(png(14, 12, 16, 2, deep))
    assert_shows(path, deep / 257)
    path.write_bytes(png(14, 12, 16, 2, deep, b"tRNS" + deep[0, 0].tobytes()))
    assert_shows(path, np.where((deep[0, 0] == deep).all(2, keepdims=True), 255, deep / 257))


def test_16_bit_tiff_in_either_byte_order_or_with_zero_for_white(save):
    deep = GREY.astype(np.uint16) * 256
    assert_shows(save(deep.astype(">u2"), "tif"), deep / 257)
    assert_shows(save(65535 - deep, "tif", tiffinfo={262: 0}), deep / 257)


def test_12_bit_tiff(save):
    path = save(np.frombuffer(bytes.fromhex("000555ffffff0000"), "<u2")[None], "tif")
    sixteen, twelve = (struct.pack("<HHIH", 258, 3, 1, bits) for bits in (16, 12))
    path.write_bytes(path.read_bytes().replace(sixteen, twelve))
    assert_shows(path, np.array([[0, 85, 255, 255]]))


@pytest.mark.parametrize("suffix", ["png", "gif"])
def test_palette(suffix, save):
    colours, indices = RGB[0].copy(), GREY % 14
    image = Image.fromarray(indices)
    image.putpalette(colours.tobytes())
    assert_shows(save(image, suffix), colours[indices])
    colours[3] = 255
    assert_shows(save(image, suffix, transparency=3), colours[indices])


@pytest.mark.parametrize("colours", [RGB, GREY[..., None]], ids=["RGBA", "LA"])
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_alpha_is_shown_over_white(colours, suffix, save):
    alpha = np.resize(np.uint8([0, 64, 255]), (12, 14, 1))
    assert_shows(save(np.dstack([colours, alpha]), suffix), 255 - (255 - colours) * (alpha / 255), 0.51)


def test_a_transparent_colour_is_white(save):
    hidden = GREY[0, 0] == GREY
    assert_shows(save(GREY, transparency=int(GREY[0, 0])), np.where(hidden, 255, GREY))
    deep = GREY.astype(np.uint16) * 257
    assert_shows(save(deep, transparency=int(deep[0, 0])), np.where(hidden, 255, GREY))
    hidden = (RGB[0, 0] == RGB).all(2, keepdims=True)
    assert_shows(save(RGB, transparency=tuple(RGB[0, 0].tolist())), np.where(hidden, 255, RGB))


def test_a_transparent_grey_of_2_bits(tmp_path):
    (tmp_path / "four.png").write_bytes(png(4, 1, 2, 0, np.uint8([[0b00_01_10_11]]), b"tRNS\0\1"))
    assert_shows(tmp_path / "four.png", np.array([[0, 255, 170, 255]]))


@pytest.mark.parametrize("suffix", ["jpg", "tif"])
def test_cmyk(suffix, save):
    inks, options = picture(12, 14, 4), {"quality": 100} if suffix == "jpg" else {}
    image = Image.frombytes("CMYK", (14, 12), inks.tobytes())
    assert_shows(save(image, suffix, **options), (255 - inks[..., :3]) * (1 - inks[..., 3:] / 255), 3)
    # A press on which only cyan prints, and in black.
    corners = bytes(value for c, *_ in itertools.product([255, 0], repeat=4) for value in (c, 128, 128))
    straight = bytes(range(256))
    table = b"mft1\0\0\0\0\4\3\2\0" + fixed(*np.eye(3).flat) + 4 * straight + corners + 3 * straight
    lightness = 100 * (1 - inks[..., 0] / 255)
    path = save(image, suffix, icc_profile=icc(b"prtrCMYKLab ", A2B0=table), **options)
    assert_shows(path, encoded(((lightness + 16) / 116) ** 3), 3)


@pytest.mark.parametrize("primaries", [P3, ADOBE], ids=["P3", "Adobe"])
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_a_wide_gamut_is_converted(primaries, mode, save):
    image = Image.fromarray(RGB // 2 + 64).convert(mode, palette=Image.Palette.ADAPTIVE)
    stored = np.asarray(image.convert("RGB"))
    expected = encoded((stored / 255) ** 2.2 @ primaries @ np.linalg.inv(SRGB))
    assert abs(expected - stored).max() > 8
    assert_shows(save(image, icc_profile=rgb_profile(primaries)), expected, 2)


@pytest.mark.parametrize("stored", [GREY, GREY.astype(np.uint16) * 257], ids=["8", "16"])
def test_linear_grey_by_profile_or_by_gamma(stored, save):
    assert_shows(save(stored, icc_profile=icc(b"mntrGRAYXYZ ", kTRC=power(1))), encoded(GREY / 255), 1)
    for gamma, expected in [(100_000, encoded(GREY / 255)), (45455, GREY)]:
        chunks = PngImagePlugin.PngInfo()
        chunks.add(b"gAMA", struct.pack(">I", gamma))
        assert_shows(save(stored, pnginfo=chunks), expected, 0.5)


def test_an_srgb_file_is_not_converted(save, monkeypatch):
    path = save(RGB, icc_profile=ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    assert_shows(path, RGB)
    monkeypatch.delattr(ImageCms.ImageCmsTransform, "apply")
    assert_shows(path, RGB)


def test_a_profile_that_cannot_apply_is_ignored(save):
    assert_shows(save(RGB, icc_profile=rgb_profile(P3)[:150]), RGB)
    assert_shows(save(GREY, icc_profile=rgb_profile(P3)), GREY)


@pytest.mark.parametrize("suffix", ["gif", "png", "tif", "webp"])
def test_of_several_frames_a_file_gives_the_first(suffix, save):
    path = save(GREY, suffix, save_all=True, append_images=[Image.fromarray(255 - GREY)], lossless=True)
    assert_shows(path, GREY)
    with Image.open(path) as opened:
        opened.seek(1)
        assert_shows(opened, 255 - GREY)


@pytest.mark.filterwarnings("ignore:.*(Corrupt EXIF|Truncated File)")
@pytest.mark.parametrize("share", [0, 0.02, 0.7])
@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "gif", "bmp"])
def test_a_file_that_is_cut_short(suffix, share, save):
    path = save(picture(64, 64), suffix)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(InputError, match=f"my photo.{suffix}: it is damaged.* cut short"):
        as_frames(path)


def test_a_pil_image_that_is_cut_short():
    with pytest.raises(InputError, match="cannot read the image: it is damaged or cut short"):
        as_frames(Image.open(io.BytesIO(png(14, 12, 8, 2, RGB)[:200])))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("absent.png", None, "absent.png: No such file"),
        ("notes.png", b"some text", "no format that Pillow reads"),
        ("IMG_1.HEIC", b"\0\0\0\x18ftypheic", "pillow_heif"),
        ("huge.png", png(20_000, 9000, 8, 2, []), "more than 178,956,970 pixels"),  # by its header alone
    ],
    ids=["absent", "text", "heic", "huge"],
)
def test_a_refusal_names_the_cause(name, content, message, tmp_path):
    if content:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        as_frames(tmp_path / name)


@pytest.mark.parametrize(
    ("pixels", "message"),
    [
        (np.float32([[0.5]]), "floating-point"),
        (np.int32([[-5, 9]]), "-5 to 9"),
        (np.int32([[70000]]), "70000"),
    ],
)
def test_pixels_of_unknown_range_are_refused(pixels, message, save):
    with pytest.raises(InputError, match=message):
        as_frames(save(pixels, "tif"))


# The size, and the mean colour of the top left quarter, after ImageMagick's
# `-auto-orient -colorspace sRGB -background white -alpha remove`.
SHOWN = {
    "basn0g16.png": ((32, 32), [146.7, 146.7, 146.7]),
    "basn3p08.png": ((32, 32), [161.1, 117.9, 0.0]),
    "basn6a08.png": ((32, 32), [247.2, 243.2, 204.2]),
    "exif-6.jpg": ((1800, 1200), [145.2, 159.3, 167.8]),
    "pil_sample_cmyk.jpg": ((100, 100), [55.8, 6.7, 9.5]),
    "pil_sample_rgb.jpg": ((100, 100), [52.2, 8.3, 6.4]),
}


@needs_shared
@pytest.mark.parametrize("name", SHOWN)
def test_other_programs_files(name):
    (height, width), colour = SHOWN[name]
    pixels = as_frames(SHARED / "media" / name).pixels[0].numpy()
    assert pixels.shape == (height, width, 3)
    quarter = pixels[: height // 2, : width // 2] / (np.iinfo(pixels.dtype).max / 255)
    np.testing.assert_allclose(quarter.mean((0, 1)), colour, atol=0.5)


def test_a_video_is_not_called_a_damaged_image():
    with pytest.raises(fastseg.InputError, match="it is a video, which `stream`"):
        fastseg.compile(tiny_fcn()).segment(STREET / "street.mp4")
