"""`segment(tile=)`: the blend, its agreement with the untiled result, and its limits."""

import itertools
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from support import (
    CPU,
    Net,
    assert_best_class,
    compiled,
    eager,
    error,
    normalised,
    picture,
    tiny_fcn,
)
from torch import nn
from videos import write_video

import fastseg
from fastseg import InputError, Preprocess
from fastseg.bench.untrained import enliven
from fastseg.cli import main
from fastseg.engine import Engine
from fastseg.tiling.grid import cover

IMAGE = picture(70, 100)
# The origins of tiles of 40 with an overlap of 16, and then of 16 x 24 with 8.
ORIGINS = [0, 24, 30], [0, 24, 48, 60]
SMALL_ORIGINS = [0, 8, 16, 24, 32, 40, 48, 54], [0, 16, 32, 48, 64, 76]


def farsighted(classes=5, *more):
    """Each tile's scores depend on all of it, so neighbours disagree wherever they overlap."""
    return nn.Sequential(
        Net(
            lambda net, x: net.a(x) + -1 * net.a(x).mean((2, 3), keepdim=True),
            a=nn.Conv2d(3, 6, 3, padding=1),
        ),
        nn.Conv2d(6, classes, 1, bias=False),
        *more,
    ).eval()


def blended(model, image, tile, origins, fade, size=None):
    """C x H x W: the weighted sum of whole tiles' scores."""

    def weights(starts, side, length):
        seams = [(a + side + b) // 2 for a, b in itertools.pairwise(starts)]
        past = [((torch.arange(length) + 0.5 - seam + fade // 2) / fade).clamp(0, 1) for seam in seams]
        rises = [torch.ones(length), *((1 - torch.cos(torch.pi * p)) / 2 for p in past), torch.zeros(length)]
        return [(start, a - b) for start, (a, b) in zip(starts, itertools.pairwise(rises), strict=True)]

    total, (height, width) = 0, image.shape[:2]
    for (y, down), (x, across) in itertools.product(*map(weights, origins, tile, (height, width))):
        scores = eager(model, normalised(image[y : y + tile[0], x : x + tile[1]], size))
        scores = F.interpolate(scores, tile, mode="bilinear")[0]
        total += F.pad(scores, (x, width - x - tile[1], y, height - y - tile[0])) * down[:, None] * across
    return total


def assert_above(masks, scores, level):
    sure = (scores - level).abs() > 1e-4
    assert 0 < masks.mean() < 1
    assert torch.equal(torch.from_numpy(masks)[sure].bool(), (scores > level)[sure])


@pytest.fixture(scope="module")
def far():
    torch.manual_seed(0)
    model = farsighted()
    return model, compiled(model, CPU), blended(model, IMAGE, (40, 40), ORIGINS, 8)


@pytest.fixture(scope="module")
def tiny():
    torch.manual_seed(0)
    return compiled(tiny_fcn(), CPU)


def test_the_blend_is_that_of_plain_torch(far):
    model, fast, expected = far
    assert error(eager(model, normalised(IMAGE))[0], expected) > 0.05
    assert error(torch.from_numpy(fast.segment(IMAGE, tile=40, overlap=16, output="scores")), expected) < 1e-5
    mask = fast.segment(IMAGE, tile=40, overlap=16)
    assert mask.dtype == np.uint8
    assert_best_class(mask, expected)
    assert_above(fast.segment(IMAGE, tile=40, overlap=16, threshold=0.52), expected.sigmoid(), 0.52)
    expected = blended(model, IMAGE, (16, 24), SMALL_ORIGINS, 4)
    assert_best_class(fast.segment(IMAGE, tile=(16, 24), overlap=8), expected)


def test_a_tall_image(far):
    model, fast, _ = far
    tall = IMAGE.swapaxes(0, 1)
    assert_best_class(
        fast.segment(tall, tile=40, overlap=16), blended(model, tall, (40, 40), ORIGINS[::-1], 8)
    )


def test_batches_tensors_and_channel_order(far):
    _, fast, expected = far
    batch = torch.from_numpy(np.stack([IMAGE[..., ::-1], picture(70, 100, seed=1)]))
    masks = fast.segment(batch, order="bgr", tile=40, overlap=16)
    assert_best_class(masks[0], expected)
    assert torch.equal(masks[1], fast.segment(batch[1].flip(2), tile=40, overlap=16))
    assert_best_class(fast.segment(IMAGE[..., ::-1], order="bgr", tile=40, overlap=16), expected)


@pytest.mark.filterwarnings("ignore::fastseg.FallbackWarning")
@pytest.mark.parametrize(
    ("classes", "ending", "level"),
    [(1, nn.Identity(), 0), (3, nn.Sigmoid(), 0.5), (3, nn.Softmax(1), None), (300, nn.Identity(), None)],
    ids=["one channel", "sigmoid", "softmax", "300 classes"],
)
def test_each_kind_of_mask(classes, ending, level):
    model = farsighted(classes, ending)
    mask = compiled(model, CPU, strict=False).segment(IMAGE, tile=40, overlap=16)
    expected = blended(model, IMAGE, (40, 40), ORIGINS, 8)
    if level is None:
        assert (mask.max() > 255) == (classes > 256)
        assert_best_class(mask, expected)
    else:
        assert_above(mask, expected.squeeze(0), level)


@pytest.mark.parametrize("last", [nn.Identity(), nn.Upsample(scale_factor=2, mode="bilinear")], ids=str)
def test_each_tile_is_resized_and_coarse_scores_are_enlarged(last):
    model = farsighted(5, nn.MaxPool2d(4), last)
    fast = compiled(model, CPU, preprocess=Preprocess(size=(28, 28)))
    expected = blended(model, IMAGE, (40, 40), ORIGINS, 8, (28, 28))
    assert_best_class(fast.segment(IMAGE, tile=40, overlap=16), expected)
    assert error(torch.from_numpy(fast.segment(IMAGE, tile=40, overlap=16, output="scores")), expected) < 1e-5


@pytest.mark.filterwarnings("ignore::fastseg.FallbackWarning")
def test_a_fixed_size_model_gets_tiles_of_its_own_size():
    model = Net(
        lambda net, x: net.a(x) + net.b(x.flatten(1))[..., None, None],
        a=nn.Conv2d(3, 4, 2, 2),
        b=nn.Linear(3 * 40 * 40, 4),
    )
    mask = fastseg.compile(model, device="cpu").segment(IMAGE[:69], tile=40, overlap=16)
    assert_best_class(mask, blended(model, IMAGE[:69], (40, 40), ([0, 24, 29], ORIGINS[1]), 8))


def test_the_gpu_plan(gpu):
    model, image = tiny_fcn(), picture(20, 36)
    mask = compiled(model, gpu, "auto").segment(torch.from_numpy(image).to(gpu.device), tile=20, overlap=4)
    assert mask.device.type == gpu.device.type
    assert_best_class(mask, blended(model, image, (20, 20), ([0], [0, 16]), 2), 1e-2)


NEARSIGHTED = {
    "stride 4": lambda: [
        nn.Conv2d(3, 8, 3, 2, 1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.ConvTranspose2d(8, 5, 8, 4, 2),
    ],
    "stride 3": lambda: [nn.Conv2d(3, 5, 5, 3, 2), nn.Upsample(scale_factor=3, mode="bilinear")],
    "cropped": lambda: [
        Net(
            lambda net, x: net.b(net.a(x))[..., : x.shape[2], : x.shape[3]],
            a=nn.Conv2d(3, 4, 5, 4, 2),
            b=nn.ConvTranspose2d(4, 5, 8, 4, 2),
        )
    ],
    "coarse": lambda: [nn.Conv2d(3, 5, 7, 4, 3)],
}


@pytest.mark.parametrize(
    ("name", "size", "backend"),
    [
        ("stride 4", (132, 92), "torch"),
        ("stride 4", (132, 92), "auto"),
        ("stride 3", (129, 96), "auto"),
        ("cropped", (131, 97), "auto"),
        ("coarse", (132, 92), "auto"),
    ],
)
def test_a_model_that_sees_half_the_overlap_gives_the_untiled_result(name, size, backend):
    model, image = enliven(nn.Sequential(*NEARSIGHTED[name]())), picture(*size)
    fast = fastseg.compile(model, device="cpu", backend=backend)
    scores = torch.from_numpy(fast.segment(image, output="scores"))
    scores = F.interpolate(scores[None], size, mode="bilinear")[0]
    assert error(torch.from_numpy(fast.segment(image, output="scores", tile=61, overlap=30)), scores) < 1e-5
    assert_best_class(fast.segment(image, tile=61, overlap=30), scores, 1e-5)


def test_an_image_that_fits_in_a_tile_is_not_tiled(tiny):
    for options in ({}, {"output": "scores"}):
        tiled = tiny.segment(IMAGE, tile=100, **options)
        np.testing.assert_array_equal(tiled, tiny.segment(IMAGE, **options), strict=True)


def test_every_cover_counts_each_pixel_once():
    sizes = itertools.product(range(1, 60, 3), (1, 7, 16), (0, 1, 5, 6, 15), (1, 3, 4), (False, True))
    for length, side, overlap, stride, may_shrink in sizes:
        if 2 * stride - 1 > side - overlap:
            continue
        used, spans = cover(length, side, overlap, stride, may_shrink)
        total = np.zeros(length)
        for origin, span in spans.items():
            assert 0 <= span.start <= span.core_start <= span.core_end <= span.end <= used <= side
            assert origin % stride == 0 or not may_shrink
            total[origin : origin + span.end] += span.weights
        assert origin + used == length
        assert all(a + used - b >= overlap for a, b in itertools.pairwise(spans))
        np.testing.assert_allclose(total, 1)


def test_one_engine_serves_every_tile_and_no_other_value_grows_with_the_image(monkeypatch):
    fast, built, build = compiled(tiny_fcn(40), CPU), [], Engine.__init__
    monkeypatch.setattr(Engine, "__init__", lambda self, *rest: built.append(self) or build(self, *rest))
    image = np.broadcast_to(picture(400, 1), (400, 700, 3))  # read-only, and not contiguous
    fast.segment(image, tile=32, overlap=8)
    assert len(built) == 1
    with torch.profiler.profile(profile_memory=True) as profile:
        mask = fast.segment(image[:100, :300], tile=32, overlap=8)
    sizes = sorted(event.self_cpu_memory_usage for event in profile.events())
    assert mask.nbytes in sizes
    assert sizes[-1] <= 32 * 32 * 40 * 4 < 40 * mask.nbytes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"tile": bad}, "tile must be") for bad in (0, -5, 64.0, True, "512", (64,), (64, 0), (1, 2, 3))),
        *(({"tile": 128, "overlap": bad}, "overlap must be a whole") for bad in (-1, 0.25, None)),
        ({"tile": (128, 64)}, "less than the tile's side of 64, but it is 64"),
    ],
    ids=str,
)
def test_bad_arguments(options, message, tiny):
    for call in (tiny.segment, tiny.stream):
        with pytest.raises(InputError, match=message):
            call(IMAGE, **options)


def test_too_many_tiles(tiny):
    with pytest.raises(InputError, match="25,000,000 tiles, and the most is 1,048,576"):
        tiny.segment(np.broadcast_to(IMAGE[0, 0], (20_000, 20_000, 3)), tile=4, overlap=0)


def test_a_classifier_is_refused():
    fast = compiled(Net(lambda net, x: net.a(x.mean((2, 3))), a=nn.Linear(3, 4)), CPU)
    for tile in (66, 1000):
        with pytest.raises(InputError, match="classifier"):
            fast.segment(IMAGE, tile=tile)


def test_a_huge_untiled_image_is_refused_before_any_work(monkeypatch):
    fast, pixel = compiled(tiny_fcn(), CPU), np.zeros(3, np.uint8)
    monkeypatch.delattr("fastseg.trace.trace")
    for huge in (np.broadcast_to(pixel, (10**6, 10**6, 3)), torch.tensor(pixel).expand(1, 20_000, 20_000, 3)):
        for call in (fast.segment, fast.prepare):
            with pytest.raises(InputError, match=r"178,956,970 pixels.*tile= or --tile"):
                call(huge)


def test_8k_is_within_the_limit_and_a_value_that_is_too_large_names_tile():
    frame = torch.zeros(3, dtype=torch.uint8).expand(4320, 7680, 3)
    fast = compiled(tiny_fcn(), CPU)
    assert "mask" in fast.explain(frame)
    with pytest.raises(InputError, match=r"too large.*tile= or --tile"):
        fast.explain(frame.expand(40, -1, -1, -1))


def test_a_stream_that_is_closed_leaves_its_image(tiny, monkeypatch):
    stream, tiles, run = tiny.stream(IMAGE, tile=40, overlap=16), [], Engine.run

    def closing(*arguments):
        tiles.append(stream.close())
        return run(*arguments)

    monkeypatch.setattr(Engine, "run", closing)
    assert (list(stream), len(tiles)) == ([], 1)


@pytest.fixture
def run(far, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fastseg.cli.run.compiled_model", lambda _: far[1])
    (tmp_path / "photos").mkdir()
    for name in ("a", "b"):
        Image.fromarray(IMAGE).save(f"photos/{name}.png")
    return lambda arguments: main(["run", *arguments.split()])


def test_the_command_on_a_folder(run, far, monkeypatch):
    monkeypatch.setattr("fastseg.images.shown.STRIP_PIXELS", 3000)
    assert run("photos --tile 40 --overlap 16 --masks masks -o out") == 0
    for name in ("a", "b"):
        mask = np.array(Image.open(f"masks/{name}.png"))
        assert_best_class(mask, far[2])
        np.testing.assert_array_equal(Image.open(f"out/{name}.png"), fastseg.overlay(IMAGE, mask))
    assert run("photos/a.png --tile 40x40 --overlap 16 --threshold 0.52 --masks labels -o labels.png") == 0
    masks = np.stack([Image.open(f"labels/{label}/a.png") for label in range(5)])
    assert_above(masks, far[2].sigmoid(), 0.52)
    np.testing.assert_array_equal(Image.open("labels.png"), fastseg.overlay(IMAGE, masks))


def test_the_command_on_a_video(run, far, tmp_path):
    write_video("in.mp4", [IMAGE, IMAGE[::-1].copy()])
    assert run("in.mp4 --tile 40 --overlap 16 --masks masks -o out.mp4 --stats stats") == 0
    assert [json.loads(line)["width"] for line in (tmp_path / "stats").read_text().splitlines()] == [100, 100]
    for result in far[1].stream("in.mp4"):
        expected = blended(far[0], result.frame, (40, 40), ORIGINS, 8)
        assert_best_class(np.array(Image.open(f"masks/in/{result.index:06}.png")), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("photos --overlap 8", "--overlap needs --tile"),
        ("photos --tile 64", "overlap must be less"),
        ("photos --tile 256 --overlap -1", "overlap must be a whole"),
        ("junk.png --tile 256", "cannot read the image junk.png"),
    ],
)
def test_the_command_refuses_before_the_model_loads(arguments, message, run, tmp_path, monkeypatch, capsys):
    (tmp_path / "junk.png").write_text("junk")
    monkeypatch.delattr("fastseg.cli.run.compiled_model")
    assert run(arguments) == 1
    assert message in capsys.readouterr().err
