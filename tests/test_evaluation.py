"""`evaluate` and `fastseg eval`, on models simple enough for results to be worked out by hand."""

import json
import math
import os
import subprocess
import sys
import threading
import weakref
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, PngImagePlugin
from support import SHARED, STREET, Net, needs_shared, picture, tiny_fcn
from torch import nn

import fastseg
from fastseg import FastsegError, InputError, Preprocess, evaluate
from fastseg.cli import main
from fastseg.evaluation import Dataset, saliency, scoring

PLAIN = Preprocess(mean=0.0, std=1.0)
NAMES = ["red", "green", "blue", "rare", "never"]
MASK = [[0, 0, 0, 1], [1, 1, 2, 2]]
TRUTH = [[0, 0, 1, 1], [1, 3, 2, 255]]


def colours(channels=5):
    """A channel's score is above 0 where that colour is over half. Any further ones never win."""
    layer = nn.Conv2d(3, channels, 1)
    layer.weight.data = torch.eye(channels, 3).view(channels, 3, 1, 1)
    layer.bias.data = torch.tensor([-0.5] * 3 + [-9.0] * channels)[:channels]
    return layer


def corner():
    return nn.Sequential(colours(3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Sigmoid())


@pytest.fixture(scope="module")
def classes():
    return fastseg.compile(colours(), preprocess=PLAIN, classes=NAMES, device="cpu")


@pytest.fixture(scope="module")
def binary():
    return fastseg.compile(colours(1), preprocess=PLAIN, classes=["red"], device="cpu")


@pytest.fixture(scope="module")
def layers():
    model = nn.Sequential(colours(3), nn.Sigmoid())
    return fastseg.compile(model, preprocess=PLAIN, classes=["red", "a/b", "Red"], device="cpu")


@pytest.fixture(scope="module")
def classifier():
    return fastseg.compile(corner(), preprocess=PLAIN, classes=["red", "grün, hell", "blue"], device="cpu")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, pixels, dtype=np.uint8, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(np.array(pixels, dtype))
    image.save(name, **options)


def shown(mask):
    return 255 * np.eye(3)[np.array(mask)]


def pair(stem="a", mask=MASK, truth=TRUTH):
    save(f"images/{stem}.png", shown(mask))
    save(f"labels/{stem}.png", truth)


def touch(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def column(report, key, kind="classes"):
    return [row[key] for row in report[kind]]


def test_segmentation_by_hand(classes):
    pair()
    report = evaluate(classes, "images", "labels", ignore=255)
    assert column(report, "iou") == [2 / 3, 2 / 4, 1, 0, None]
    assert column(report, "accuracy") == [1, 2 / 3, 1, 0, None]
    assert column(report, "pixels") == [2, 3, 1, 1, 0]
    expected = {"pixel_accuracy": 5 / 7, "mean_accuracy": 2 / 3, "miou": 13 / 24, "fwiou": 23 / 42}
    for side in (report, report["eager"]):
        assert {key: side[key] for key in expected} == pytest.approx(expected)
    assert (report["task"], report["images"], report["agreement"]) == ("segmentation", 1, 1)
    lines = [line.split() for line in str(report).splitlines()]
    assert ["mIoU", "54.17%", "54.17%"] in lines
    assert ["4", "never", "0", "-", "-", "-", "-"] in lines
    assert "left out of the mean" in str(report)


def test_frames_pool_their_pixels_and_a_class_that_is_only_predicted_counts(classes):
    pair("a", [[0] * 4] * 2, [[0] * 4] * 2)
    pair("b", [[0, 1]], [[0, 0]])
    report = evaluate(classes, "images", "labels", eager=False)
    assert (report["miou"], report["mean_accuracy"]) == (0.45, 0.9)
    assert report["eager"] is report["agreement"] is None
    assert column(report, "pixel_accuracy", "worst") == [0.5, 1]


def test_ignoring_one_of_the_classes(classes):
    pair(truth=[[0, 0, 1, 1], [1, 0, 2, 2]])
    assert column(evaluate(classes, "images", "labels", ignore=0), "iou") == [None, 2 / 3, 1, None, None]
    pair(truth=[[0] * 4] * 2)
    with pytest.raises(InputError, match="nothing to score"):
        evaluate(classes, "images", "labels", ignore=0)


def test_eager_is_the_source_model_in_fp32():
    model = colours(2)
    model.weight.data[:, :, 0, 0] = torch.tensor([[1, 0, 0], [1.0001, 0, 0]])  # a tie in FP16
    pair(mask=[[0, 0, 0, 2]], truth=[[1, 1, 1, 0]])
    report = evaluate(fastseg.compile(model, preprocess=PLAIN, precision="fp16"), "images", "labels")
    assert (report["pixel_accuracy"], report["eager"]["pixel_accuracy"], report["agreement"]) == (
        0.25,
        1,
        0.25,
    )


def test_tiles_are_the_same_on_both_sides():
    def forward(self, x):  # its mask depends on where the tiles lie
        y = self.body(x)
        return y - y.mean((2, 3), keepdim=True)

    fast, image = fastseg.compile(Net(forward, body=tiny_fcn()), precision="fp32"), picture(70, 110)
    save("a.png", image)
    save("b.png", fast.segment(image, tile=48, overlap=8))
    report = evaluate(fast, "a.png", "b.png", tile=48, overlap=8)
    assert report["miou"] == 1
    assert report["agreement"] > 0.999
    assert evaluate(fast, "a.png", "b.png", eager=False)["miou"] < 0.9


@pytest.mark.parametrize("kind", ["palette", "2-bit palette", "2-bit grey", "16-bit", "tagged"])
def test_labels_are_their_stored_numbers(kind, classes):
    pair()
    label, options = Image.fromarray(np.array(MASK, np.uint16 if kind == "16-bit" else np.uint8)), {}
    if "palette" in kind:
        label.putpalette([9, 9, 9, 200, 0, 0, 1, 1, 1])
        options = {"transparency": 1, "bits": 2 if "2" in kind else 8}
    if kind == "tagged":
        options = {"pnginfo": PngImagePlugin.PngInfo(), "exif": Image.Exif()}
        options["pnginfo"].add(b"gAMA", (100000).to_bytes(4))
        options["exif"][274] = 3
    save("labels/a.png", label, **options)
    if kind == "2-bit grey":  # which Pillow cannot write
        with open("labels/a.png", "wb") as file:
            file.write(b"\x89PNG\r\n\x1a\n")
            PngImagePlugin.putchunk(file, b"IHDR", bytes([0, 0, 0, 4, 0, 0, 0, 2, 2, 0, 0, 0, 0]))
            PngImagePlugin.putchunk(file, b"IDAT", zlib.compress(bytes([0, 0b00000001, 0, 0b01011010])))
            PngImagePlugin.putchunk(file, b"IEND")
    assert evaluate(classes, "images", "labels", eager=False)["miou"] == 1


def test_over_256_classes():
    model = colours(300)
    model.weight.data, model.bias.data = model.weight.data.flip(0), model.bias.data.flip(0)
    pair()
    save("labels/a.png", [[299, 299, 299, 298], [298, 298, 297, 65535]], np.uint16)
    report = evaluate(
        fastseg.compile(model, preprocess=PLAIN), "images", "labels", ignore=65535, worst="w.png"
    )
    assert column(report, "iou")[296:] == [None, 1, 1, 1]


def test_a_label_fits_the_upright_photo(classes):
    exif = Image.Exif()
    exif[274] = 6
    save("a.png", np.rot90(shown(MASK)), exif=exif)
    save("b.png", MASK)
    assert evaluate(classes, "a.png", "b.png")["miou"] == 1
    save("b.png", np.rot90(MASK))
    with pytest.raises(InputError, match=r"b.png is 4 x 2, but its image a.png is 2 x 4 once its EXIF"):
        evaluate(classes, "a.png", "b.png")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: save("labels/b.png", shown(MASK)), "label labels/b.png holds colours"),
        (lambda: save("labels/b.png", [[0]]), "labels/b.png is 1 x 1, but its image images/b.png is 2 x 4$"),
        (lambda: save("labels/b.png", TRUTH), "b.png holds the id 255, .* 0 to 4; .* give --ignore 255"),
        (lambda: save("labels/b.png", [[5, 6, 0, 0]] * 2), "b.png holds the ids 5, 6, .* 0 to 4$"),
        (lambda: save("labels/b.png", MASK, format="JPEG"), "cannot read the label labels/b.png: .* no PNG"),
        (lambda: os.truncate("labels/b.png", 45), "cannot read the label labels/b.png: .* cut short"),
        (lambda: os.truncate("images/b.png", 0), "cannot read the image images/b.png"),
    ],
)
def test_a_bad_file_is_named(spoil, message, classes):
    for stem in "abc":
        pair(stem, truth=MASK)
    spoil()
    with pytest.raises(InputError, match=message):
        evaluate(classes, "images", "labels", worst="w.png")
    assert sorted(os.listdir()) == ["images", "labels"]
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("fastseg-eval")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "depth"}, "task must be one of"),
        ({"ignore": "255"}, "ignore must be a whole number"),
        ({"task": "saliency"}, "one channel or two"),
        ({"task": "multi-label"}, "needs a folder for each"),
        ({"task": "segmentation", "threshold": 0.5}, "no use for a threshold"),
        ({"threshold": 0}, "threshold must be a probability"),
        ({"worst": "labels/a.png"}, "one of the images or labels"),
        ({"worst": "w.txt"}, "must end in .png"),
    ],
)
def test_bad_arguments(options, message, classes):
    pair()
    with pytest.raises(FastsegError, match=message):
        evaluate(classes, "images", "labels", **options)


def test_a_url_is_refused_without_its_password():
    with pytest.raises(InputError, match=r"^images must be a folder or a file, not a URL$"):
        Dataset("https://user:secret@127.0.0.1/images", ".")


def test_pairing():
    expected = {
        "i/My photo.v2.JPG": "l/My photo.v2.PNG",
        "i/café.jpg": "l/cafe\u0301.png",
        "i/deep/er/lone.tif": "l/lone.png",
        "i/x/1.jpg": "l/x/1.png",
        "i/y/1.jpg": "l/y/1.png",
    }
    touch(*expected, *expected.values(), "i/._a.jpg", "i/.cache/b.jpg", "i/Thumbs.db", "l/notes.txt")
    os.symlink("..", "i/x/up")
    assert Dataset("i", "l").pairs == [(image, (label,)) for image, label in expected.items()]
    assert Dataset("i/café.jpg", "l").pairs == [("i/café.jpg", ("l/cafe\u0301.png",))]
    touch("both/a.jpg", "both/a.png", "outer/a.png", "outer/labels/a.png")
    assert Dataset("both", "both").pairs == [("both/a.jpg", ("both/a.png",))]
    assert Dataset("outer", "outer/labels").pairs == [("outer/a.png", ("outer/labels/a.png",))]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("i/a.jpg i/b.jpg i/c.jpg l/a.png", "the image i/b.jpg has no label: l has no b.png (and 1 more"),
        ("i/a.jpg l/a.png l/b.png", "the label l/b.png has no image in i"),
        ("i/a.jpg i/a.png l/a.png", "i/a.jpg and i/a.png have the same stem"),
        ("i/x/a.jpg i/y/a.jpg l/a.png", "the image i/x/a.jpg has no label"),
        ("i/a.jpg i/b.jpg l/x/a.png l/y/a.png l/x/b.png", "i/b.jpg has no label: l has no y/b.png"),
        ("i/a.jpg l/a.jpg", "the folder l has no labels"),
        ("i/a.mp4 l/a.png", "the folder i has no image files"),
        ("i/a.jpg", "cannot read l: No such file"),
    ],
)
def test_pairs_are_checked_before_the_model_loads(names, message, capsys):
    touch(*names.split())
    assert main(["eval", "i", "l", "--model", "absent:model"]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("white", "dtype"), [(1, bool), (1, np.uint8), (255, np.uint8), (65535, np.uint16)])
def test_one_channel(white, dtype, binary):
    pair()
    save("labels/a.png", white * np.array([[1, 1, 0, 0], [0, 0, 0, 1]]), dtype)
    report = evaluate(binary, "images", "labels")
    assert (column(report, "name"), column(report, "iou")) == (["background", "red"], [4 / 6, 2 / 4])
    assert column(evaluate(binary, "images", "labels", threshold=0.9), "iou") == [5 / 8, 0]


@pytest.mark.parametrize("task", ["segmentation", "saliency"])
@pytest.mark.parametrize("truths", [[[1, 0, 255, 0]], [[1, 0, 0, 0], [255, 0, 0, 0]]])
def test_255_beside_1_is_not_the_object(truths, task, binary):
    for stem, truth in enumerate(truths):
        pair(stem, [[0, 1, 1, 1]], [truth])
    with pytest.raises(InputError, match="give --ignore 255"):
        evaluate(binary, "images", "labels", task=task)
    assert evaluate(binary, "images", "labels", task=task, ignore=255)["miou"] == 1


def test_palette_indices_are_not_greys(binary):
    pair(mask=[[0, 1, 1, 1]])
    label = Image.fromarray(np.array([[200, 0, 30, 0]], np.uint8))
    label.putpalette(np.arange(256, dtype=np.uint8).repeat(3).tobytes())
    save("labels/a.png", label)
    assert evaluate(binary, "images", "labels", task="saliency")["miou"] == 1
    label.putpalette(label.getpalette()[::-1])
    save("labels/a.png", label)
    with pytest.raises(InputError, match="holds the ids 30, 200"):
        evaluate(binary, "images", "labels", task="saliency")


def test_saliency_by_hand():
    """The object has 0.9 and 0.3, and the rest 0.5 and 0.1."""
    probabilities = np.array([[0.9, 0.3], [0.5, 0.1]])
    model = colours(1)
    model.weight.data *= 255 * math.log(3) / 32
    model.bias.data[:] = -128 * math.log(3) / 32
    reds = 128 + 32 * np.log(probabilities / (1 - probabilities)) / math.log(3)
    save("a.png", np.repeat(reds.round()[..., None], 3, 2))
    save("b.png", np.repeat(np.array([[255, 200], [90, 0]])[..., None], 3, 2))  # soft, and grey in RGB
    report = evaluate(fastseg.compile(nn.Sequential(model, nn.Sigmoid()), preprocess=PLAIN), "a.png", "b.png")
    curve = [0.1 * 2.6 / 4.6, 0.2 * 2.6 / 3.6, 0.2 * 1.3 / 2.6, 0.4 * 1.3 / 1.6]
    objects = (1.2 / (1.36 + 0.18**0.5) + 1.4 / (1.49 + 0.08**0.5)) / 2
    regions = (1 + 1 + 1 + 1) / 4  # the object's centre leaves single pixels, which cannot vary
    expected = {"mae": 0.35, "max_f": 1.3 / 1.6, "mean_f": sum(curve), "auc": 0.75, "miou": 1 / 3}
    expected["s_measure"] = (objects + regions) / 2
    assert report["task"] == "saliency"
    assert {key: report[key] for key in expected} == pytest.approx(expected, abs=0.004)


def saliency_cases():
    maps = picture(30, 41, 4, seed=3).transpose(2, 0, 1) / np.float32(255)
    truths = [maps[0] + maps[1] > 1, maps[1] + maps[2] > 1.2, maps[2] < 0, maps[3] >= 0]
    return list(zip(np.array(truths, np.uint8), maps, strict=True))


def test_saliency_as_pysodmetrics_and_scikit_learn_measure_it():
    """The figures are from pysodmetrics 1.6.2 with normalize=False, and from roc_auc_score."""
    counts = [saliency.measure(*case) for case in saliency_cases()]
    totals = {key: sum(frame.get(key, 0) for frame in counts) for key in counts[0]}
    expected = {"mae": 0.4555237, "max_f": 0.4738203, "mean_f": 0.3199343, "s_measure": 0.5186607}
    assert saliency.metrics(totals) == pytest.approx(expected | {"auc": 0.8716472}, abs=1e-6)


def test_saliency_leaves_ignored_pixels_out():
    truth, probabilities = saliency_cases()[0]
    wider = saliency.measure(*(np.pad(x, 3, constant_values=v) for x, v in [(truth, 2), (probabilities, 1)]))
    assert saliency.metrics(wider) == pytest.approx(saliency.metrics(saliency.measure(truth, probabilities)))


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Softmax(1), nn.LogSoftmax(1)])
def test_saliency_resizes_the_second_class(ending):
    model = nn.Sequential(colours(2), ending)
    fast = fastseg.compile(model, preprocess=Preprocess((2, 2), 0.0, 1.0), precision="fp32")
    pair(mask=[[1] * 6] * 5, truth=[[255] * 6] * 5)
    report = evaluate(fast, "images", "labels", task="saliency", eager=False)
    assert (report["mae"], report["auc"]) == (pytest.approx(1 / (1 + math.e)), None)


def test_a_mask_for_each_label(layers):
    save("images/a.png", shown(MASK))
    for name, truth in [
        ("red", [1, 1, 0, 0, 0, 0, 0, 1]),
        ("a-b", [0] * 7 + [9]),
        ("Red-2", [0] * 6 + [1, 1]),
    ]:
        save(f"labels/{name}/a.png", np.reshape(truth, (2, 4)))
    report = evaluate(layers, "images", "labels", ignore=9)
    assert column(report, "accuracy", "labels") == [6 / 8, 4 / 7, 1]
    assert column(report, "precision", "labels") == [2 / 3, 0, 1]
    assert column(report, "recall", "labels") == [2 / 3, None, 1]
    assert [report[key] for key in ("accuracy", "precision", "recall")] == [18 / 23, 4 / 8, 4 / 5]
    os.rename("labels/red", "labels/pink")
    with pytest.raises(InputError, match="labels has no folder 'red'"):
        evaluate(layers, "images", "labels")


def test_the_best_of_several_sigmoids(layers):
    pair(truth=MASK)
    with pytest.raises(InputError, match="give --task segmentation"):
        evaluate(layers, "images", "labels")
    assert evaluate(layers, "images", "labels", task="segmentation")["miou"] == 1


@pytest.mark.parametrize("options", [[], ["--threshold", "0.4"]])
def test_what_run_writes_is_read_back(options, capfd):
    save("images/a.png", picture(8, 8))
    model = ["--model", "test_evaluation:colours", "--classes", "a b,C?,a B", *options]
    assert main(["run", "images", "--masks", "labels", *model]) == 0
    capfd.readouterr()
    assert main(["eval", "images", "labels", "--json", "--no-eager", *model]) == 0
    report = json.loads(capfd.readouterr().out)
    assert report["accuracy" if options else "miou"] == 1


def flagged_images():
    for name, colour in [("a", (255, 255, 0)), ("b", (255, 0, 0)), ("c", (0, 0, 0))]:
        save(f"images/{name}.png", [[colour] * 2] * 2)


@pytest.mark.parametrize(
    "files",
    [
        {"flags.csv": 'image,red,"grün, hell",blue\na,1,0,0\nb,1,1,0\nc,1,0,0\n'},
        {"flags.csv": "\ufeff;Blue;RED;grün, hell;\r\nc;0;1;0;\r\n;;\r\nx/a.JPG;no;TRUE;0.0\rb;0; 1;1"},
        {"flags.tsv": "A title\nid\t1\t0\t2\na\t0\t1\t0\nb\t1\t1\t0\nc\t0\t1\t0\nspare\t1\t1\t1\n"},
        {"flags/a.txt": "red", "flags/b.txt": "\ufeffGrün, hell \r\n\r\n0\r\n", "flags/c.txt": "0\nred\n"},
    ],
)
def test_flags(files, classifier):
    flagged_images()
    touch(*files)
    for name, text in files.items():
        Path(name).write_bytes(text.encode())
    report = evaluate(classifier, "images", name.partition("/")[0])
    assert column(report, "accuracy", "labels") == [2 / 3, 1 / 3, 1]
    assert column(report, "precision", "labels") == [1, 0, None]
    assert [report[key] for key in ("accuracy", "precision", "recall")] == [6 / 9, 2 / 3, 2 / 4]
    assert "grün, hell" in str(report)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,0,1,2\na,1,0,0\nb,1,0,0", "images/c.png has no label: f.csv has no row for c"),
        ("image,0,1,2\na,1,0,0\nb,1,,0\nc,0,0,0", "line 3 of f.csv has '' for '1', not 0 or 1"),
        ("image,0,1,2\na,1,0,0\nb,1,0", "line 3 of f.csv has 2 flags"),
        ("image,0,1,2\na,1,0,0\na,1,0,0", "line 3 of f.csv repeats the image 'a' of line 2"),
        ("image,red,green,blue\na,1,0,0\nb,1,0,0\nc,0,0,0", "no column for the model's label 'grün, hell'"),
        ("image,red\na,1\nb,1\nc,0", "1 columns of flags, but the model has 3"),
        ("image,grün", "not UTF-8"),
        ("", "must start with a header"),
    ],
)
def test_a_bad_table(text, message, classifier):
    flagged_images()
    Path("f.csv").write_text(text, "latin-1")
    with pytest.raises(InputError, match=message):
        evaluate(classifier, "images", "f.csv")


def test_a_table_names_the_labels_of_a_model_without_names():
    flagged_images()
    Path("f.csv").write_text("image,x,y,z\na,1,1,0\nb,1,0,-1\nc,0,0,0")
    report = evaluate(fastseg.compile(corner(), preprocess=PLAIN), "images", "f.csv", ignore=-1)
    assert (column(report, "name", "labels"), report["accuracy"]) == (["x", "y", "z"], 1)


def test_labels_must_suit_the_model(classes, classifier):
    pair()
    touch("flags/a.txt")
    assert evaluate(classifier, "images", "flags")["recall"] is None
    Path("flags/a.txt").write_text("red\n3")
    for model, labels, message in [
        (classifier, "flags", "line 2 of flags/a.txt has '3'"),
        (classifier, "labels", "must be a CSV table"),
        (classes, "flags", "must hold PNG files"),
    ]:
        with pytest.raises(InputError, match=message):
            evaluate(model, "images", labels)


def test_the_worst_frames(classes):
    for wrong in (3, 0, 7, 1, 8, 2, 5):
        pair(f"{wrong}\n\x1b[2J$x$ 猫", [[0] * 8] * 4, [[1] * wrong + [0] * (8 - wrong)] * 4)
    report = evaluate(classes, "images", "labels", worst="w.png", eager=False)
    assert column(report, "pixel_accuracy", "worst") == [0, 1 / 8, 3 / 8, 5 / 8, 6 / 8]
    assert r"images/8\n\x1b[2J$x$ 猫.png" in str(report)
    errors = np.array(Image.open("w.png"))[:, -408:]
    widths = (errors == (255, 0, 0)).all(2).sum(1)
    assert list(dict.fromkeys(widths[widths > 0])) == [400, 350, 250, 150, 100]


def test_many_bands_in_tiles():
    tifffile = pytest.importorskip("tifffile")
    fast = fastseg.compile(nn.Conv2d(5, 3, 3, padding=1), preprocess=Preprocess(mean=0.5, std=0.2))
    tifffile.imwrite(
        "a.tif", picture(20, 30, 5).astype(np.uint16) * 257, photometric="minisblack", planarconfig="contig"
    )
    save("a.png", fast.segment("a.tif", tile=16, overlap=4))
    assert evaluate(fast, "a.tif", "a.png", tile=16, overlap=4, eager=False, worst="w.png")["miou"] == 1
    assert Path("w.png").exists()


def test_a_saved_model_has_no_eager_side(layers, capfd):
    pair(truth=MASK)
    layers.save("m.fastseg")
    options = "--model m.fastseg --task segmentation --tile 2 --overlap 0"
    assert main(["eval", "images", "labels", *options.split()]) == 0
    text = capfd.readouterr().out
    assert ["1", "a/b", "3", "100.00%", "100.00%"] in [line.split() for line in text.splitlines()]
    assert "eager" not in text
    with pytest.raises(InputError, match="a mask for each label"):  # so the file keeps the sigmoid
        evaluate(fastseg.load("m.fastseg"), "images", "labels")


def test_few_images_are_held_at_once(classes, monkeypatch):
    held, most, read = weakref.WeakValueDictionary(), [], scoring._read

    def watched(*arguments):
        sample = read(*arguments)
        held[sample.path] = sample.pixels
        most.append(len(held))
        return sample

    monkeypatch.setattr(scoring, "_read", watched)
    monkeypatch.setattr(scoring, "PICTURE_THREADS", 2)
    for stem in range(60):
        pair(stem)
    assert evaluate(classes, "images", "labels", ignore=255, worst="w.png")["images"] == len(most) == 60
    assert max(most) < 12


def test_the_command_prints_json_alone():
    pair()
    Path("noisy.py").write_text(
        "import atexit, os, torch\n"
        "def model():\n    os.write(1, b'C'); print('Python'); atexit.register(print, 'end')\n"
        "    return torch.nn.Conv2d(3, 5, 1)\n"
    )
    command = "eval images labels --model noisy:model --backend torch --ignore 255 --json --worst w.jpg"
    done = subprocess.run(
        [sys.executable, "-m", "fastseg", *command.split()], capture_output=True, check=True
    )
    report = json.loads(done.stdout, parse_constant=pytest.fail)
    assert report["miou"] == report["eager"]["miou"]
    assert Path("w.jpg").exists()


@needs_shared
def test_camvid(capfd):
    folders = [str(SHARED / "camvid" / kind) for kind in ("images", "labels")]
    options = [
        "--model",
        str(STREET / "pan"),
        "--precision",
        "fp32",
        "--ignore",
        "11",
        "--no-eager",
        "--json",
    ]
    assert main(["eval", *folders, *options]) == 0
    report = json.loads(capfd.readouterr().out)
    assert report["miou"] == pytest.approx(0.730, abs=0.003)
    assert report["pixel_accuracy"] == pytest.approx(0.940, abs=0.003)
    assert (report["images"], report["classes"][3]["name"]) == (26, "road")
