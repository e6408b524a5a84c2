"""The example model through each interface, at sizes outside the suite."""

import av
import pytest
import torch
from peers import DEVICE, FrameToMask
from timing import CLIP, measure

import fastseg
from fastseg.models.loading import load_model

SIZES = [(1, 128, 176), (1, 720, 400), (8, 240, 320), (1, 1088, 1920)]


@pytest.fixture(scope="module")
def model():
    return load_model(str(CLIP.parent / "pan"))[0].eval()


@pytest.mark.parametrize("contender", ["fastseg", "eager"])
@pytest.mark.parametrize("size", SIZES, ids=str)
@torch.no_grad()
def test_logits(size, contender, model, benchmark):
    peer = FrameToMask(model)
    x = torch.randn(size[0], 3, *size[1:], device=DEVICE).to(peer.dtype, memory_format=torch.channels_last)
    run = fastseg.compile(model, x) if contender == "fastseg" else peer.network
    assert measure(benchmark, lambda: run(x), f"fast(x) {size}", contender).shape[2:] == size[1:]


@pytest.mark.parametrize("contender", ["fastseg", "eager"])
@pytest.mark.parametrize("size", SIZES, ids=str)
@torch.no_grad()
def test_numpy_to_numpy(size, contender, model, benchmark):
    frames = torch.randint(256, (*size, 3), dtype=torch.uint8).numpy()
    run = fastseg.compile(model).segment if contender == "fastseg" else on_host(model)
    assert measure(benchmark, lambda: run(frames), f"segment {size}", contender).shape == size


@pytest.mark.parametrize("contender", ["fastseg", "eager"])
@torch.no_grad()
def test_file_to_masks(contender, model, benchmark):
    fast, peer = fastseg.compile(model), on_host(model)

    def usual_loop():
        with av.open(CLIP) as video:
            return [peer(frame.to_ndarray(format="rgb24")[None]) for frame in video.decode(video=0)]

    run = (lambda: [result.mask for result in fast.stream(CLIP)]) if contender == "fastseg" else usual_loop
    assert len(measure(benchmark, run, "stream, 120 frames", contender)) == 120


def on_host(model):
    peer = FrameToMask(model)
    return lambda frames: peer(torch.from_numpy(frames).to(DEVICE)).cpu().numpy()
