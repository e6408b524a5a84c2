"""Preprocessing and the mask as single launches: wide rows, many tiles, slices, and each CPU's vectors."""

import math

import pytest
import torch
import torch.nn.functional as F
from one_node import given, launch, noise, poisoned
from support import CPU, GPU

from fastseg import reference
from fastseg.backends import Buffer, NativeBackend, masks
from fastseg.ir import Node, Shape, Yuv, ops
from fastseg.weights import Weights

ON_CPU = NativeBackend(CPU, torch.float32, Weights())
ON_GPU = NativeBackend(GPU, torch.float32, Weights())


def sliced(backend, shape):
    around = (8, 8, shape.c + -shape.c % 8) if backend.target.card else (3, 2)
    return poisoned(backend, shape, torch.float32, *around)


def check_preprocessing(backend, frame, op, padded):
    x = Node(ops.Input(frame.dtype), (), Shape(*frame.shape))
    node = Node(op, (x,), Shape(len(frame), len(op.gain), *padded))
    source = Buffer(frame.movedim(1, 3).contiguous().to(backend.target.device), x.shape.c)
    expected = reference.evaluate(node, {x: frame})
    for out, whole in (poisoned(backend, node.shape, torch.float32), sliced(backend, node.shape)):
        launch(backend, node, {x: source, node: out})
        # Far along a row, torch's own FP32 positions are no closer than this.
        torch.testing.assert_close(out.nchw.cpu(), expected, rtol=0, atol=3e-4 * float(expected.abs().max()))
        assert whole.isfinite().sum() == out.data.numel()


FRAMES = {
    "same": ((3, 1101), (3, 1101), False),
    "larger": ((3, 37), (7, 900), False),
    "smaller": ((9, 2300), (4, 701), False),
    "antialiased": ((23, 2300), (3, 301), True),
    "to one pixel": ((5, 1500), (1, 1), True),
}


@pytest.mark.parametrize("case", FRAMES)
@pytest.mark.parametrize(("channels", "dtype"), [(1, "uint16"), (3, "uint8"), (4, "uint16"), (6, "uint8")])
def test_preprocessing(case, channels, dtype, vectors):
    before, size, antialias = FRAMES[case]
    frame = torch.randint(256 if dtype == "uint8" else 65536, (2, channels, *before)).to(
        getattr(torch, dtype)
    )
    gain, offset = (tuple(values.tolist()) for values in torch.rand(2, channels))
    op = ops.Normalise(size, gain, offset, channels > 1, antialias)
    check_preprocessing(ON_CPU, frame, op, (size[0] + 1, size[1] + 700))


def test_preprocessing_into_a_slice_on_a_gpu():
    frame = torch.randint(256, (2, 3, 5, 7), dtype=torch.uint8)
    check_preprocessing(ON_GPU, frame, ops.Normalise((4, 9), (1.0, 2.0, 3.0), (3.0, 2.0, 1.0)), (5, 10))


@pytest.mark.parametrize("case", FRAMES)
@pytest.mark.parametrize(("bits", "interleaved", "rounded"), [(8, True, math.ceil), (10, False, math.floor)])
def test_preprocessing_from_yuv(case, bits, interleaved, rounded, vectors):
    before, size, antialias = FRAMES[case]
    chroma = tuple(rounded(side / 2) for side in before)
    yuv = Yuv(before, chroma, (1, 1), interleaved, bits, (0.2126, 0.0722), False, (False,) * 3)
    frame = torch.randint(2**bits, (2, 1, *yuv.packed)).to(torch.uint8 if bits == 8 else torch.uint16)
    op = ops.Normalise(size, (1.0, 2.0, 3.0), (3.0, 2.0, 1.0), True, antialias, yuv=yuv)
    check_preprocessing(ON_CPU, frame, op, size)


def bilinear_deconv(classes, padding=(5, 6)):
    line = 1 - (torch.arange(8) - 3.5).abs() / 4
    weight = torch.eye(classes)[:, :, None, None] * torch.outer(line, line)
    return ops.Deconv(weight, torch.zeros(classes), (4, 4), padding)


def dense_deconv(classes):
    return ops.Deconv(noise(classes, classes, 5, 4), noise(classes), (3, 2), (2, 1))


# The stored size, the model's upsampling, its size, and the mask's.
MASKS = {
    "x4": ((6, 13), lambda _: ops.Resize("bilinear", (24, 52), True), (23, 50), (23, 50)),
    "resized twice": ((6, 13), lambda _: ops.Resize("bilinear", (24, 52)), (24, 52), (37, 81)),
    "up, then down": ((9, 40), lambda _: ops.Resize("bilinear", (18, 80)), (18, 80), (11, 23)),
    "down": ((40, 90), lambda _: ops.Resize("bilinear", (8, 18)), (8, 18), (9, 19)),
    "nearest": ((6, 13), lambda _: ops.Resize("nearest", (18, 39)), (18, 39), (18, 39)),
    "full size": ((11, 35), lambda _: None, (10, 34), (10, 34)),
    "shrunk": ((50, 99), lambda _: None, (50, 99), (9, 18)),
    "bilinear deconv": ((7, 13), bilinear_deconv, (21, 45), (21, 45)),
    "bilinear deconv, edge": ((7, 13), lambda c: bilinear_deconv(c, (0, 0)), (21, 45), (21, 45)),
    "deconv": ((5, 9), dense_deconv, (14, 19), (14, 19)),
    "deconv, shrunk": ((5, 9), dense_deconv, (14, 19), (5, 7)),
}


def mask_node(case, classes, threshold=None):
    stored, upsample, size, out = MASKS[case]
    regions = F.interpolate(4 * noise(2, classes, 2, 3), stored, mode="bilinear")
    x = regions + noise(2, classes, *stored) * (torch.arange(stored[1]) > stored[1] / 2)
    shape = Shape(2, 1 if threshold is None else classes, *out)
    return Node(ops.Mask(classes, size, threshold, upsample(classes)), (given(x),), shape), x


def run_mask(backend, node, x):
    source, _ = sliced(backend, node.inputs[0].shape)
    source.nchw.copy_(x)
    memory = torch.full((math.prod(node.shape) + 64,), 77, dtype=node.op.dtype, device=backend.target.device)
    out = Buffer(memory[:-64].view(node.shape.n, *node.shape.hw, -1), node.shape.c)
    launch(backend, node, {node.inputs[0]: source, node: out})
    assert (memory[-64:] == 77).all()
    return out.nchw.cpu().long()


def check_mask(backend, case, classes, threshold):
    node, x = mask_node(case, classes, threshold)
    mask, scores = run_mask(backend, node, x), reference.mask_scores(node.op, x, node.shape)
    assert mask.unique().numel() > 1
    if threshold is None:
        against = scores.amax(1, keepdim=True) - scores.gather(1, mask)
    else:
        against = (scores - threshold).abs() * (mask != (scores > threshold))
    assert against.max() <= 1e-5 * scores.abs().max()


@pytest.mark.parametrize("case", MASKS)
def test_mask_on_each_cpu(case, vectors):
    for classes, threshold in [(2, None), (21, None), (300, None), (1, -0.5), (19, 0.5)]:
        check_mask(ON_CPU, case, classes, threshold)


@pytest.mark.parametrize("case", MASKS)
def test_mask_from_a_slice_on_a_gpu(case):
    for classes, threshold in [(11, None), (3, -0.5)]:
        check_mask(ON_GPU, case, classes, threshold)


@pytest.mark.parametrize("case", ["x4", "full size"])
def test_a_tie_goes_to_the_first_class_after_a_later_one_has_won(case):
    node, x = mask_node(case, 21)
    x = torch.zeros_like(x)
    x[:, 18, :, :2], x[:, [4, 18, 20], :, 2:] = 5, 1
    mask = run_mask(ON_CPU, node, x)
    assert (mask[..., :2] == 18).all()
    assert (mask[..., 12:] == 4).all()


@pytest.mark.parametrize("case", ["x4", "full size", "deconv"])
def test_a_pixel_of_nans_takes_the_first_class_and_not_its_neighbours(case):
    node, x = mask_node(case, 21)
    x[:, 18, :, :2], x[..., 2:] = 500, math.nan
    assert not run_mask(ON_CPU, node, x)[..., 12:].any()


def test_only_a_deconvolution_that_interpolates_is_taken_for_a_resize():
    def is_resize(change):
        node, _ = mask_node("bilinear deconv", 3)
        change(node.op.upsample)
        return masks.route(node, True, Weights()).deconv is None

    assert is_resize(lambda op: None)
    assert not is_resize(lambda op: op.weight[2, 0, 3, 3].fill_(1e-3))
    assert not is_resize(lambda op: op.weight[1].mul_(2))
    assert not is_resize(lambda op: op.weight.mul_(2))
    assert not is_resize(lambda op: op.bias[1].fill_(1))
