"""The suite: fastseg beside its peers, from a frame to a mask, in one run. Run with `pytest bench`."""

import functools

import av
import pytest
import suite
import torch
from peers import CONTENDERS, DEVICE, FrameToMask, normalise, to_mask
from timing import CLIP, measure


@functools.lru_cache(1)
@torch.no_grad()
def prepared(case):
    """The model, a real picture, and the mask that eager FP32 gives for it."""
    with av.open(CLIP) as video:
        picture = next(video.decode(video=0)).to_ndarray(format="rgb24", height=case.height, width=case.width)
    frames, model = (
        torch.from_numpy(picture)[None].contiguous().to(DEVICE),
        suite.build(case.model).to(DEVICE),
    )
    constants = FrameToMask(torch.nn.Identity())
    x = normalise(frames, constants.gain, constants.offset)
    suite.centre(model, x)
    y = model(x)
    return model, frames, to_mask(y["out"] if isinstance(y, dict) else y)


@pytest.mark.parametrize("contender", CONTENDERS)
@pytest.mark.parametrize("case", suite.SUITE, ids=str)
@torch.no_grad()
def test_frame_to_mask(case, contender, benchmark):
    model, frames, expected = prepared(case)
    mask = measure(benchmark, CONTENDERS[contender](model, frames), str(case), contender)
    # Random weights leave many near ties, which FP16 breaks differently.
    assert (mask == expected).float().mean() > (0.95 if DEVICE.type == "cuda" else 0.999)
