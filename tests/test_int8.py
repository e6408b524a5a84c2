"""`precision="int8"`: calibration, the search for agreement, saving, the command and the errors."""

import copy
import json
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from support import SHARED, STREET, Net, eager, error, needs_shared, normalised, picture, tiny_fcn
from torch import nn
from videos import write_video

import fastseg
from fastseg.bench.comparison import compare
from fastseg.bench.untrained import centre, enliven
from fastseg.bench.work import Work
from fastseg.cli import main
from fastseg.images import Intake
from fastseg.passes.quantise import census
from fastseg.quantise import frames
from fastseg.runner import Options
from fastseg.saved import container

FRAMES = [picture(24, 32, seed=seed) for seed in range(8)]
OTHER = picture(40, 28, seed=8)


def network():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 128, 3, 2, 1), *(nn.Conv2d(128, 128, 3, padding=1) for _ in range(3))]
    model = nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU())), nn.Conv2d(128, 4, 1))
    centre(enliven(model), normalised(FRAMES[0]))
    return model


def int8(model, calibration=FRAMES, **options):
    options = {"precision": "int8", "min_agreement": 0, "strict": True} | options
    return fastseg.compile(model, calibration=calibration, **options)


@pytest.fixture(scope="module")
def fast():
    return int8(network())


@pytest.fixture(scope="module")
def file(fast, tmp_path_factory):
    fast.save(path := tmp_path_factory.mktemp("int8") / "model.fastseg")
    return path


def scales_in(engine):
    return [(node.name, node.scale) for node in engine.plan.graph.nodes if node.scale]


def scores(model):
    return model.segment(OTHER, output="scores")


def test_the_figure_is_what_the_held_out_frames_give(fast):
    wide = fastseg.compile(network(), precision="fp32")
    agreement = np.mean([fast.segment(frame) == wide.segment(frame) for frame in FRAMES[1::4]])
    found = fast.calibration
    assert 0.9 < agreement < 1 and found.agreement == pytest.approx(agreement, abs=5e-3)
    assert (found.frames, found.held_out, found.kept_wide, wide.calibration) == (6, 2, 0, None)
    text = fast.explain(OTHER)
    assert f"agreement with FP32: {found.agreement:.2%} of the mask on 2 held-out frames" in text
    assert "INT8: 4 of 5 layers, 99.2% of the products" in text and "fallbacks: none" in text


def test_an_overflow_reruns_without_int8(gpu):
    model = enliven(nn.Sequential(nn.Conv2d(3, 128, 1), nn.ReLU(), nn.Conv2d(128, 4, 1)))
    options = Options(gpu, "int8", "auto", True, calibration=int8(model).calibration)
    fast, x = fastseg.CompiledModel(model, options, fastseg.Preprocess(), None), torch.randn(1, 3, 4, 4) / 2
    assert 1e-3 < error(fast(x), eager(model, x)) < 0.1
    assert error(fast(1e6 * x), eager(model, 1e6 * x)) < 1e-5


def test_ranges_are_a_percentile_of_the_frames_that_are_not_held_out(fast):
    first = network()[:2]
    values = torch.cat([eager(first, normalised(frame)) for i, frame in enumerate(FRAMES) if i % 4 != 1])
    scale = dict(fast.calibration.scales)["2 128x128x3x3"]
    assert 127 * scale == pytest.approx(float(values.quantile(0.9999)), rel=0.01)
    assert 127 * scale < 0.97 * values.max()


def test_every_size_and_interface_runs_one_graph_on_the_same_weights(fast):
    engines = [fast.engine(x) for x in (FRAMES[0], np.stack([OTHER] * 2), normalised(OTHER))]
    assert len(scales_in(engines[0])) == 4 and all(scales_in(e) == scales_in(engines[0]) for e in engines)
    weights = {
        conv.weight.data_ptr()
        for e in engines
        for t in e.plan.tasks
        for conv in t.node.convolutions[:1]
        if conv.scales is not None
    }
    assert len(weights) == 4
    x = normalised(OTHER)
    assert 1e-3 < error(fast(x), eager(network(), x)) < 0.3
    mask = fast.segment(OTHER)
    assert np.array_equal(next(iter(fast.stream([OTHER]))).mask, mask)
    assert (fast.segment(OTHER, tile=32, overlap=24) == mask).mean() > 0.9


def test_the_sensitive_layer_alone_stays_wide():
    model = network()
    # One loud channel, which the next layer ignores, takes the range from the others.
    model[2].bias.data[0], model[4].weight.data[:, 0] = 300, 0
    centre(model, normalised(FRAMES[0]))
    assert int8(model).calibration.agreement < 0.8
    fast = int8(model, min_agreement=0.9)
    assert fast.calibration.agreement >= 0.9 and fast.calibration.kept_wide == 1
    assert [name.split()[0] for name, _ in fast.calibration.scales] == ["2", "6", "8"]


def test_a_model_that_stays_wide_says_so(caplog):
    noisy = [np.random.default_rng(seed).integers(0, 256, (64, 64, 3), np.uint8) for seed in range(2)]
    for model, cause in ((network(), "none keeps min_agreement"), (tiny_fcn(), "128 input channels")):
        fast = int8(model, noisy, min_agreement=1)
        assert fast.calibration.agreement == 1 and "INT8: 0 of" in fast.explain(OTHER)
        assert cause in caplog.text


def test_scales_are_saved_and_pickled(fast, file):
    loaded, wide = fastseg.load(file, strict=True), fastseg.compile(network(), precision="fp32")
    for other in (
        loaded,
        pickle.loads(pickle.dumps(fast)),
        pickle.loads(pickle.dumps(loaded)),
        copy.deepcopy(fast),
    ):
        assert other.calibration == fast.calibration and np.array_equal(scores(other), scores(fast))
    for other in (
        fastseg.load(file, precision="fp32"),
        fastseg.load(file, backend="torch"),
        fast.in_pytorch(),
    ):
        assert other.calibration is None and np.allclose(scores(other), scores(wide), atol=1e-4)
    assert not np.allclose(scores(fast), scores(wide), atol=1e-3)
    assert fastseg.load(file, calibration=FRAMES[:2], min_agreement=0).calibration.frames == 1
    with pytest.raises(fastseg.InputError, match="below min_agreement"):
        fastseg.load(file, min_agreement=1)


@pytest.mark.parametrize(
    "change",
    [{"agreement": 1.5}, {"scales": [["a"]]}, {"scales": [[1, 1.0]]}]
    + [{"scales": [["a", scale]]} for scale in (0.0, -1.0, 1e-40, "1", {"constant": "nan"})],
)
def test_saved_scales_are_checked(change, file, tmp_path):
    with file.open("rb") as content:
        document, tensors = container.unpacked(content)
    document["saved"]["calibration"] |= change
    (path := tmp_path / "edited.fastseg").write_bytes(container.packed(document, tensors))
    with pytest.raises(fastseg.ModelError, match=r"calibration\.\w+ is not valid"):
        fastseg.load(path)


def test_the_command(fast, tmp_path, capsys):
    fastseg.compile(network()).save(wide := tmp_path / "wide.fastseg")
    for kind, images in {"images": FRAMES, "labels": map(fast.segment, FRAMES)}.items():
        (tmp_path / kind).mkdir()
        for i, image in enumerate(images):
            Image.fromarray(image).save(tmp_path / kind / f"{i}.png")
    images, labels, out = (str(tmp_path / name) for name in ("images", "labels", "int8.fastseg"))
    flags = ["--model", str(wide), "--precision", "int8"]
    assert main(["compile", *flags, "-o", out]) and "--calibration" in capsys.readouterr().err
    assert not main(["compile", *flags, "--calibration", images, "--min-agreement", "0", "-o", out])
    assert str(fast.calibration) in capsys.readouterr().err
    assert not main(["explain", "--model", out, "--size", "16x16"])
    assert str(fast.calibration) in capsys.readouterr().out
    for precision, same in (("auto", True), ("fp32", False)):
        assert not main(["eval", images, labels, "--model", out, "--precision", precision, "--json"])
        assert (json.loads(capsys.readouterr().out)["miou"] == 1) == same


def numbered(count):
    """Each frame's brightness is its number."""
    images = [np.full((16, 16, 3), i % 256, np.uint8) for i in range(count)]
    for image in images:
        image[:4, :4] = 255 - 255 * (image[0, 0, 0] > 127)
    return images


@pytest.mark.parametrize(("name", "count"), [("a.mp4", 5), ("a.mkv", 240), ("a.h264", 240), (None, 240)])
@pytest.mark.parametrize("most_decoded", [300, 20])
def test_frames_are_spread_over_the_source(name, count, most_decoded, tmp_path, monkeypatch):
    def short_groups(stream):
        stream.codec_context.gop_size = 12

    monkeypatch.setattr(frames, "MOST_DECODED", most_decoded)
    source = write_video(tmp_path / name, numbered(count), setup=short_groups) if name else numbered(count)
    found = np.array([int(frame[-1, -1, 0]) for frame in frames.frames_of(source, Intake())])
    assert len(found) == min(count, 16) and np.abs(found - np.linspace(0, count - 1, len(found))).max() < 20


def test_frames_of_any_size_and_kind(tmp_path, monkeypatch):
    monkeypatch.setattr(frames, "LONGEST_SIDE", 32)
    Image.fromarray(FRAMES[0]).save(tmp_path / "a.png")
    images = [
        tmp_path / "a.png",
        Image.fromarray(OTHER),
        torch.from_numpy(np.stack(FRAMES[:2])),
        picture(300, 20),
    ]
    found = int8(network(), [*images, np.zeros_like(OTHER)]).calibration
    assert (found.frames, found.held_out) == (4, 1)
    parts = [frames.part_of(torch.from_numpy(images[-1]), i) for i in range(2)]
    assert parts[0].shape == (32, 20, 3) and not torch.equal(*parts)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": None}, "needs calibration"),
        ({"precision": "auto"}, "only for precision 'int8'"),
        ({"backend": "torch"}, "backend 'auto'"),
        *(({"min_agreement": share}, "from 0 to 1") for share in (98.5, -1, np.nan, "1", True, None)),
        *(({"calibration": few}, "at least 2 frames") for few in ([], FRAMES[:1], OTHER, [0 * OTHER] * 4)),
        ({"calibration": 3}, "a list of images, a folder or a video"),
        ({"calibration": [normalised(OTHER)] * 2}, "uint8 or uint16"),
        ({"calibration": "absent"}, "absent is neither"),
        ({"calibration": "rtsp://name:secret@127.0.0.1/"}, "a URL is neither"),
        ({"calibration": "empty"}, "no image files"),
        ({"calibration": "."}, "broken.png"),
        ({"calibration": "broken.mp4"}, "not a video"),
    ],
)
def test_bad_arguments(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    for name in ("broken.png", "broken.mp4"):
        (tmp_path / name).write_text("nothing")
    with pytest.raises(fastseg.InputError, match=message):
        int8(tiny_fcn(), **options)


def test_a_model_that_cannot_be_traced():
    with pytest.raises(fastseg.UnsupportedError, match="needs a model that can be traced"):
        int8(Net(lambda _, x: x if x.sum() > 0 else -x), strict=False)


def test_the_benchmark_checks_the_mask_against_what_rounding_explains(fast, monkeypatch):
    work = Work(network(), fastseg.Preprocess(), torch.from_numpy(OTHER)[None].to(fast.device))
    result, _ = compare(work, lambda: fast, [], 0.01)
    own = result["contenders"][0]
    assert result["precision"].startswith("INT8 against FP") and own["agrees"] and own["agreement"] < 1
    monkeypatch.setattr(fast, "segment", lambda frames, right=fast.segment: right(frames).roll(1, 1))
    assert not compare(work, lambda: fast, [], 0.01)[0]["contenders"][0]["agrees"]


@needs_shared
def test_the_example_loses_under_half_a_point(street):
    camvid = SHARED / "camvid"
    fast = fastseg.compile(street, precision="int8", calibration=STREET / "street.mp4", strict=True)
    report = fastseg.evaluate(fast, camvid / "images", camvid / "labels", ignore=11)
    assert report["eager"]["miou"] == pytest.approx(0.730, abs=1e-3)
    assert report["miou"] >= report["eager"]["miou"] - 0.005
    assert fast.calibration.agreement >= 0.985
    assert census(fast.engine(next((camvid / "images").iterdir())).plan.graph)[2] > 0.55
