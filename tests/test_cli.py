"""The command, as users type it."""

import argparse
import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support import STREET, picture, tiny_fcn
from torchvision.models.segmentation import fcn_resnet50
from videos import noise, read_video, write_video

import fastseg
from fastseg.cli import main
from fastseg.models.loading import load_model

PAN = str(STREET / "pan")
TINY = "support:tiny_fcn"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video("in.mp4", [picture(32, 48, seed=seed) for seed in range(3)])
    return tmp_path


def test_the_example(tmp_path, street):
    command = [
        sys.executable,
        "-m",
        "fastseg",
        "run",
        STREET / "street.mp4",
        "--model",
        PAN,
        "-o",
        tmp_path / "out.mp4",
    ]
    done = subprocess.run([*command, "--strict"], capture_output=True, text=True, check=True)
    assert re.fullmatch(
        r"120 frames, [\d.]+ frames/s, median latency [\d.]+ ms, on (cpu|cuda).*\n", done.stdout
    )
    assert done.stderr.startswith("preprocessing: size of the image, RGB, scale 0.00392157, mean 0.485")
    written, source = read_video(tmp_path / "out.mp4"), read_video(STREET / "street.mp4")
    assert [time for time, _ in written] == [time for time, _ in source]
    frame = source[70][1]
    expected = fastseg.overlay(frame, fastseg.compile(street).segment(frame), load_model(PAN)[1].palette)
    assert np.abs(written[70][1].astype(int) - expected).mean() < 4


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "fastseg", "run", "--help"], capture_output=True, text=True
    )
    assert "--model" in done.stdout
    assert not re.search(r"\b(torch|numpy|av)$", done.stderr, re.MULTILINE)


def test_explain_and_the_flags_that_beat_the_file(capsys):
    assert (
        main(
            ["explain", "--model", PAN, "--size", "128x160", "--order", "bgr", "--std", "2", "--scale", "1/4"]
        )
        == 0
    )
    out = capsys.readouterr().out
    assert all(
        word in out for word in ("conv-ReLU-pool", "skip-add-upsample", "attention-multiply", "1x3x128x160")
    )
    assert "size 128x160, BGR, scale 0.25, mean 0.485 0.456 0.406, std 2\n" in out


def test_explain_downloads_nothing(capsys, monkeypatch):
    monkeypatch.setattr(torch.hub, "download_url_to_file", None)
    assert main(["explain", "--size", "64x64"]) == 0
    assert "classifier.4" in capsys.readouterr().out


def test_doctor(capsys):
    assert main(["doctor"]) == 0
    out = capsys.readouterr().out
    assert "cpu: works" in out
    assert "missing" not in out if torch.cuda.is_available() else "cuda: missing" in out


@pytest.mark.parametrize("kind", ["safetensors", "state dict", "lightning", "pt2"])
def test_ways_to_name_a_model(kind, folder):
    model, image = tiny_fcn(), picture(8, 8)
    name, weights = TINY, folder / "weights.ckpt"
    if kind == "safetensors":
        save_file(model.state_dict(), weights := folder / "weights.safetensors")
    elif kind == "state dict":
        torch.save(model.state_dict(), weights)
    elif kind == "lightning":
        torch.save(
            {
                "hyper_parameters": argparse.Namespace(rate=1),
                "state_dict": {f"module.net.{k}": v for k, v in model.state_dict().items()}
                | {"loss.weight": torch.ones(5)},
            },
            weights,
        )
    else:
        torch.export.save(torch.export.export(model, (torch.zeros(1, 3, 8, 8),)), "model.pt2")
        name, weights = "model.pt2", None
    loaded = fastseg.compile(load_model(name, weights)[0], strict=True)
    np.testing.assert_array_equal(
        loaded.segment(image, output="scores"), fastseg.compile(model).segment(image, output="scores")
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.mp4 -o old.mp4", "absent.mp4: No such file"),
        ("text.mp4 -o old.mp4", "not a video"),
        (". -o old.mp4", "need a folder"),
        (f"cut.mkv --model {TINY} -o old.mp4", "cut short"),
        ("in.mp4 --model resnet9000 -o old.mp4", "unknown model 'resnet9000'"),
        ("in.mp4 --model ./absent/pan", "unknown model"),
        ("in.mp4 --model junk.pt2", "cannot load the model junk.pt2"),
        ("in.mp4 --model .", "no config.json"),
        ("in.mp4 --model absent:net", "No module named 'absent'"),
        ("in.mp4 --model builtins:dict", "not a torch.nn.Module"),
        (f"in.mp4 --model {TINY} --weights text.mp4", "cannot read the weights"),
        (f"in.mp4 --model {TINY} --weights other.pt", "Missing key"),
        (f"in.mp4 --model {TINY} --mean 0,0,0,0 --std 1 -o old.mp4", "3 channels"),
        (f"in.mp4 --model {TINY} --device cuda:99", "not available"),
        (f"in.mp4 --model {TINY} --size 99999x99999", "too large"),
        ("in.mp4 -o in.mp4", "it is the input"),
        ("in.mp4 -o link.mp4", "it is the input"),
        ("in.mp4 -o absent/out.mp4", "cannot write absent/out.mp4: No such file"),
        ("in.mp4 -o .", "it is the input"),
        ("in.mp4 --stats .", "not a file"),
        ("in.mp4 --stats link.mp4", "it is the input"),
        ("in.mp4 -o old.mp4 --stats old.mp4", "two outputs"),
        ("in.mp4 link.mp4 -o old.mp4", "need a folder"),
        ("in.mp4 --masks junk.pt2", "Not a directory"),
        ("in.mp4 --masks mask.png", "must end in / for a folder"),
        ("in.mp4 -o rtsp://user:secret@127.0.0.1/out", "not a URL"),
        (f"cut.mkv --model {TINY} --stats old.mp4", "cut short"),
        ("in.mp4 -o out.txt", "must end in"),
    ],
)
def test_bad_input_gets_one_line_and_changes_no_file(arguments, message, folder, capfd):
    whole = write_video(folder / "cut.mkv", noise(50)).read_bytes()
    for name, content in {
        "cut.mkv": whole[: len(whole) // 2],
        "text.mp4": b"hello",
        "junk.pt2": b"hello",
        "old.mp4": b"precious",
    }.items():
        (folder / name).write_bytes(content)
    (folder / "link.mp4").symlink_to("in.mp4")
    torch.save({"weight": torch.ones(1)}, "other.pt")
    before = {path: path.read_bytes() for path in folder.iterdir()}

    assert main(["run", *arguments.split()]) == 1
    (line,) = [line for line in capfd.readouterr().err.splitlines() if not line.startswith("preprocessing:")]
    assert line.startswith("fastseg: error: ")
    assert message in line
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "line 1"),
        ("[]", "must be an object"),
        ('{"preproces": {}}', "'preproces'"),
        ('{"preprocess": {"means": 0}}', "'means'"),
        ('{"preprocess": {"std": [1, 0, 1]}}', "std must be above 0"),
        ('{"classes": "road"}', "list of names"),
        ('{"palette": [[0, 0, 256]]}', "palette"),
    ],
)
def test_a_bad_model_card_is_named(content, message, tmp_path):
    shutil.copy(STREET / "pan" / "config.json", tmp_path)
    (tmp_path / "fastseg.json").write_text(content)
    with pytest.raises(fastseg.ModelError, match=f"fastseg.json.*{message}"):
        load_model(str(tmp_path))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_model_card_as_windows_saves_it(encoding, tmp_path):
    shutil.copytree(STREET / "pan", tmp_path / "my model")
    card = {"preprocess": {"size": [128, 256]}, "classes": ["café"], "palette": [[1, 2, 3]]}
    (tmp_path / "my model" / "fastseg.json").write_text(json.dumps(card, ensure_ascii=False), encoding)
    read = load_model(str(tmp_path / "my model"))[1]
    assert (read.preprocess.size, read.classes, read.palette) == ((128, 256), ["café"], [[1, 2, 3]])


def test_a_hub_id_brings_its_model_card(monkeypatch, folder):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: {"lab/street": PAN}[name])
    assert load_model("lab/street")[1].classes[3] == "road"
    with pytest.raises(fastseg.ModelError, match="unknown model 'lab/absent'"):
        load_model("lab/absent")


def test_a_built_in_model_takes_its_classes_from_the_weights(folder):
    state = fcn_resnet50(weights_backbone=None, num_classes=4).state_dict()
    torch.save({"model": state}, "tuned.pth")
    loaded = load_model("fcn_resnet50", folder / "tuned.pth")[0]
    assert torch.equal(loaded.classifier[4].weight, state["classifier.4.weight"])
