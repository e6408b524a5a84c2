"""A loaded or unpickled model is the model that was compiled."""

import copy
import multiprocessing
import os
import pickle
import subprocess
import sys
from collections import OrderedDict, namedtuple
from concurrent.futures import ProcessPoolExecutor
from itertools import product

import numpy as np
import pytest
import segmentation_models_pytorch as smp
import suite
import torch
import torch.nn.functional as F
from networks import RandomNetwork
from PIL import Image
from safetensors.torch import load_file
from support import CPU, STREET, Net, compiled, eager, error, picture, tiny_fcn
from torch import nn
from torchvision.models import segmentation

import fastseg
from fastseg import InputError, ModelError, OutputError, Preprocess, UnsupportedError, saved
from fastseg.cli import main
from fastseg.framing import FrameRequest
from fastseg.ir import Shape

pytestmark = pytest.mark.filterwarnings("ignore::fastseg.FallbackWarning")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.fastseg"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A compiled model, and its file."""
    torch.manual_seed(0)
    fast = fastseg.compile(tiny_fcn(), preprocess=Preprocess(order="bgr"), classes=list("abcde"))
    fast.palette = [[i, i, 9] for i in range(5)]
    fast.save(path := tmp_path_factory.mktemp("saved") / "tiny.fastseg")
    return fast, path


def reloaded(fast, path, **options):
    fast.save(path)
    return fastseg.load(path, **options)


def branching(net, x):
    if x.shape[2] > 40:
        if x.shape[3] % 4:
            raise ValueError("a wide picture must be a multiple of 4")
        return net.conv(F.avg_pool2d(x, 2)).sigmoid()
    return net.conv(x)


def checking(net, x):
    """As segmentation_models_pytorch does, it skips its check while it is exported."""
    if not torch.compiler.is_compiling() and (x.shape[2] % 8 != 1 or x.shape[3] % 6 or x.shape[3] > 300):
        raise ValueError("wrong size")
    return net.conv(x)


def insisting(net, x):
    assert torch.compiler.is_compiling() or x.shape[2:] == (32, 32)
    return net.conv(x)


def encoded(kind, **options):
    return lambda: suite.enliven(kind("resnet18", encoder_weights=None, classes=3, **options))


MODELS = {
    "shrinking": lambda: nn.Sequential(nn.Conv2d(3, 4, 5), nn.MaxPool2d(3), nn.Conv2d(4, 3, 3)),
    "normed": lambda: nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.InstanceNorm2d(4)),
    "checking": lambda: Net(checking, conv=nn.Conv2d(3, 4, 1)),
    "classifier": lambda: nn.Sequential(nn.Conv2d(3, 2, 4, 4), nn.Flatten(), nn.Linear(128, 6), nn.Sigmoid()),
    "branching": lambda: Net(lambda net, x: net.conv(x if x.shape[2] > 40 else -x), conv=nn.Conv2d(3, 4, 3)),
}
FIRST_SIZES = {"checking": (201, 204), "classifier": (32, 32)}
LARGE_MODELS = {
    "pan": encoded(smp.PAN),
    "unet": encoded(smp.Unet),
    "fpn": encoded(smp.FPN),
    "deeplabv3": encoded(smp.DeepLabV3),
    "deeplabv3+": encoded(smp.DeepLabV3Plus),
    "fcn8s": lambda: suite.enliven(suite.FCN8s(3, 4, 8)),
    "lraspp": lambda: suite.enliven(segmentation.lraspp_mobilenet_v3_large(weights_backbone=None)),
}


def framed(fast, size):
    """How `segment` resizes and pads a picture, and whether a tensor of that size is accepted."""
    accepted = fast._network.probe.accepts(Shape(1, 3, *size))
    try:
        return accepted, fast._builder._framing.fit(
            FrameRequest((1, *size, 3), torch.uint8, "rgb", "mask", None)
        )
    except InputError:
        return accepted, None


@pytest.mark.parametrize(
    "name", [*MODELS, *(pytest.param(name, marks=pytest.mark.exhaustive) for name in LARGE_MODELS)]
)
def test_every_size_is_treated_as_by_the_original(name, path):
    model = (MODELS | LARGE_MODELS)[name]().eval()
    fast = fastseg.compile(model)
    if name in FIRST_SIZES:
        fast(torch.zeros(1, 3, *FIRST_SIZES[name]))
    loaded = reloaded(fast, path)
    sides = [1, 2, 9, 12, 16, 33, 41, 64, 130, 177, 301, 1080]
    for size in product(sides, sides):
        assert framed(loaded, size) == framed(fast, size), size
    for size in [(9, 10), (30, 70), (130, 145)]:
        image = picture(*size)
        scores = [torch.from_numpy(each.segment(image, output="scores")) for each in (loaded, fast)]
        assert error(*scores) < 1e-4
        assert (loaded.segment(image) == fast.segment(image)).mean() > 0.999


def test_a_model_that_insists_on_one_size_unless_it_is_exported(path):
    fast = fastseg.compile(Net(insisting, conv=nn.Conv2d(3, 4, 1)))
    loaded = reloaded(fast, path)
    for size in [(20, 30), (32, 32), (32, 33), (64, 64)]:
        assert framed(loaded, size) == framed(fast, size)


def test_the_street_model_pads_and_rejects_as_before(street, path):
    loaded, image = reloaded(fast := fastseg.compile(street), path), picture(112, 130)
    np.testing.assert_array_equal(loaded.segment(image), fast.segment(image))
    np.testing.assert_array_equal(next(iter(loaded.stream([image]))).mask, fast.segment(image))
    with pytest.raises(InputError, match=r"height of 130 .* 128, 144.* accepts is 144 x 144"):
        loaded(torch.zeros(1, 3, 130, 130))
    with pytest.raises(InputError, match="channels must be 3"):
        loaded(torch.zeros(1, 4, 128, 128))


def test_each_branch_keeps_its_ending_and_shares_the_weights(path):
    model = Net(branching, conv=nn.Conv2d(3, 2, 3))
    loaded = reloaded(fastseg.compile(model), path)
    for shape in [(1, 3, 64, 48), (3, 3, 20, 48)]:
        assert error(loaded(x := torch.randn(shape)), eager(model, x)) < 1e-5
    assert (loaded.segment(picture(50, 50)).shape, loaded.segment(picture(20, 48)).shape) == (
        (2, 50, 50),
        (20, 48),
    )
    assert len(load_file(path)) == 2


def test_a_size_without_a_graph_is_refused_and_not_padded(path):
    fast = fastseg.compile(Net(lambda _, x: x * (2 if x.shape[2] == 77 else 3)))
    with pytest.raises(InputError, match=r"no graph for 1x3x77x50.*before saving"):
        reloaded(fast, path).segment(picture(77, 50))
    fast(x := torch.randn(1, 3, 77, 50))
    assert torch.equal(reloaded(fast, path)(x), 2 * x)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 2, 3)

    def forward(self, colour, *, depth, gain):
        if not torch.compiler.is_compiling() and colour.shape[2] % 2:
            raise ValueError("odd")
        return self.conv(torch.cat([colour, depth[:, None]], 1)) * gain


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_several_inputs(backend, path):
    model = TwoInputs()
    with pytest.raises(UnsupportedError, match="call it once"):
        (fast := fastseg.compile(model, backend=backend)).save(path)
    fast(torch.randn(1, 3, 8, 8), depth=torch.randn(1, 8, 8), gain=2.0)
    loaded, x, depth = reloaded(fast, path, backend=backend), torch.randn(2, 3, 12, 7), torch.randn(2, 12, 7)
    assert error(loaded(x, depth=depth, gain=2.0), model(x, depth=depth, gain=2.0).detach()) < 1e-5
    for message, call in [
        (
            r"saved with: \(<4D tensor>, depth=<3D tensor>, gain=2.0\)",
            lambda: loaded(x, depth=depth, gain=3.0),
        ),
        ("saved with", lambda: loaded.segment(picture(8, 8))),
        ("height of 11", lambda: loaded(x[:, :, 1:], depth=depth[:, 1:], gain=2.0)),
        ("no graph", lambda: loaded(x, depth=depth[:, 2:], gain=2.0)),
        ("int64", lambda: loaded(x, depth=depth.long(), gain=2.0)),
    ]:
        with pytest.raises(InputError, match=message):
            call()


def test_results_keep_their_containers(path):
    pair = namedtuple("Pair", ["aux", "logits"])
    model = Net(lambda _, x: pair([OrderedDict(a=x + 1), (None, {3: x + 2})], -x))
    loaded, x = reloaded(fastseg.compile(model), path), torch.randn(1, 3, 4, 4)
    result = pickle.loads(pickle.dumps(loaded(x=x)))
    assert repr(result) == repr(model(x)).replace("Pair", "Outputs")
    np.testing.assert_array_equal(
        loaded.segment(picture(4, 4)), fastseg.compile(model).segment(picture(4, 4))
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["Segformer", "UperNet"])
def test_transformers(name, path):
    library = pytest.importorskip("transformers")
    small = {"depths": [1] * 4, "hidden_sizes": [8, 16, 40, 32]}
    if name == "Segformer":
        config = library.SegformerConfig(**small, decoder_hidden_size=8)
    else:
        backbone = library.ConvNextConfig(**small, out_features=[f"stage{i}" for i in (1, 2, 3, 4)])
        config = library.UperNetConfig(backbone_config=backbone, hidden_size=8, use_auxiliary_head=False)
    model, x = getattr(library, f"{name}ForSemanticSegmentation")(config).eval(), torch.randn(2, 3, 64, 96)
    result = pickle.loads(pickle.dumps(reloaded(fastseg.compile(model), path)(pixel_values=x)))
    assert (
        result.logits is result["logits"] is result[0] and result.loss is None and list(result) == ["logits"]
    )
    assert error(result.logits, eager(model, x).logits) < 1e-4


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.exhaustive] * (seed > 0)) for seed in range(60)]
)
def test_random_networks(seed, path):
    net = RandomNetwork(seed, blocks=4)
    fast = compiled(net, CPU)
    expected = fast(*net.inputs)
    for a, b in zip(reloaded(fast, path, device="cpu")(*net.inputs), expected, strict=True):
        assert torch.equal(a, b)


def test_a_file_is_the_same_from_any_device_and_runs_on_any(gpu, tiny, path):
    (fast, file), image = tiny, picture(8, 10)
    torch.manual_seed(0)
    other = compiled(tiny_fcn(), gpu, "fp16", fast.preprocess)
    other.classes, other.palette = fast.classes, fast.palette
    other.save(path)
    assert path.read_bytes() == file.read_bytes()
    on_gpu = compiled(saved.read(file).model, gpu, preprocess=fast.preprocess)
    np.testing.assert_array_equal(on_gpu.segment(image), fastseg.load(path, device="cpu").segment(image))


def test_settings_come_from_the_file_unless_they_are_given(tiny):
    fast, file = tiny
    loaded, deep = fastseg.load(str(file)), picture(8, 10).astype(np.uint16) * 257
    assert (loaded.preprocess, loaded.classes, loaded.palette[1]) == (
        fast.preprocess,
        fast.classes,
        (1, 1, 9),
    )
    for each in (loaded, pickle.loads(pickle.dumps(fast))):  # the default scale follows the pixel type
        np.testing.assert_array_equal(
            each.segment(deep, output="scores"), fast.segment(deep, output="scores")
        )
    other = fastseg.load(file, preprocess=Preprocess(size=(4, 6)), classes=["x"], backend="torch")
    assert (other.classes, other.segment(picture(8, 10), output="scores").shape) == (("x",), (5, 4, 6))
    assert "whole model" in other.explain(picture(8, 10)) and "conv 3x3" in loaded.explain(picture(8, 10))


def test_a_grey_model_and_one_that_normalises(path):
    photo, grey = (
        Image.fromarray(picture(6, 8)),
        fastseg.compile(nn.Conv2d(1, 2, 1), preprocess=Preprocess(mean=0, std=1)),
    )
    np.testing.assert_array_equal(*(f.segment(photo, output="scores") for f in (grey, reloaded(grey, path))))
    fast = fastseg.compile(Net(lambda net, x: net.conv((x - 120) / 60), conv=nn.Conv2d(3, 2, 1)))
    assert reloaded(fast, path, preprocess=Preprocess()).preprocess == Preprocess(mean=0, std=1 / 255)


def test_a_loaded_model_saves_the_same_file_and_outlives_it(tiny, path):
    fast, file = tiny
    loaded = reloaded(fastseg.load(file), path)
    assert path.read_bytes() == file.read_bytes()
    with path.open("r+b") as opened:
        opened.write(bytes(path.stat().st_size))
    path.unlink()
    assert torch.equal(loaded(x := torch.randn(1, 3, 6, 6)), fast(x))


class Moody(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


def test_a_failed_save_leaves_the_older_file(tiny, path):
    path.write_text("older")
    with pytest.raises(UnsupportedError, match=r"cannot be saved: torch\.export cannot trace it"):
        fastseg.compile(Moody(), preprocess=Preprocess(size=(8, 8))).save(path)
    assert list(path.parent.iterdir()) == [path] and path.read_text() == "older"
    with pytest.raises(OutputError, match="cannot write"):
        tiny[0].save(path.parent / "missing" / "m.fastseg")


def test_a_process_pool(tiny):
    fast, file = tiny
    with_lambda = Net(lambda net, x: net.conv(x), conv=nn.Conv2d(3, 4, 1))
    whole = fastseg.compile(tiny_fcn(), backend="torch")
    models, image = [fast, fastseg.load(file), fastseg.compile(with_lambda), whole], picture(8, 10)
    expected = [model.segment(image) for model in models]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for mask, wanted in zip(
            pool.map(fastseg.CompiledModel.segment, models, [image] * 4), expected, strict=True
        ):
            np.testing.assert_array_equal(mask, wanted)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda fast: pickle.loads(pickle.dumps(fast))])
def test_copies_keep_their_settings(copied, tiny):
    fast, x = copied(tiny[0]), torch.randn(1, 3, 4, 4)
    assert (fast.classes, fast.palette, fast.preprocess) == (
        tiny[0].classes,
        tiny[0].palette,
        tiny[0].preprocess,
    )
    assert fast.engine(x) is not tiny[0].engine(x)
    assert torch.equal(copied(fastseg.compile(Moody()))(-x.abs()), x.abs())
    with pytest.raises(UnsupportedError, match="strict"):
        copied(fastseg.compile(Moody(), strict=True))(x)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_pickled():
    fast = fastseg.compile(torch.jit.trace(tiny_fcn(), x := torch.randn(1, 3, 4, 4)), backend="torch")
    assert torch.equal(pickle.loads(pickle.dumps(fast))(x), fast(x))


def test_what_can_be_neither_pickled_nor_saved():
    with pytest.raises(ModelError, match=r"cannot be pickled.*lambda.*cannot be saved"):
        pickle.dumps(fastseg.compile(Net(lambda _, x: x * x.sum().item() if x.sum() > 0 else x)))


def test_the_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    torch.save((model := tiny_fcn()).state_dict(), "w.pt")
    Image.fromarray(image := picture(8, 10)).save("in.png")
    command = "compile --model support:tiny_fcn --weights w.pt --mean 0.4 --order bgr -o m.fastseg"
    assert main(command.split()) == 0
    script = (
        "import sys; from fastseg.cli import main;"
        "assert not main('run in.png --model m.fastseg --std 0.1 --masks mask.png --device cpu'.split());"
        "print({'sympy', 'torch._dynamo', 'torchvision', 'timm', 'support'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.endswith("set()\n")
    expected = fastseg.compile(model, device="cpu", preprocess=Preprocess(mean=0.4, std=0.1, order="bgr"))
    np.testing.assert_array_equal(Image.open("mask.png"), expected.segment(image))
    assert main(["explain", "--model", "m.fastseg"]) == 0 and "conv 3x3" in capsys.readouterr().out
    for command, message in [
        ("bench --model m.fastseg", "no PyTorch model to compare with"),
        ("explain --model m.fastseg --weights w.pt", "its own weights"),
        ("explain --model m.fastseg --num-classes 3", "does not apply"),
        ("compile --model pan -o pan.fastseg", "weights"),
        ("explain --model none.fastseg", "no such file"),
        ("compile --model m.fastseg -o m.bin", "must end in .fastseg"),
        (f"compile --model {STREET / 'pan'} -o no/m.fastseg", "cannot write"),
    ]:
        assert main(command.split()) == 1 and message in capsys.readouterr().err


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


def test_weights_run_no_code(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    torch.save({"state_dict": tiny_fcn().state_dict(), "extra": MakesAFolder()}, "w.pt")
    assert main(["compile", "--model", "support:tiny_fcn", "--weights", "w.pt", "-o", "m.fastseg"]) == 1
    assert "more than tensors" in capsys.readouterr().err and os.listdir() == ["w.pt"]
