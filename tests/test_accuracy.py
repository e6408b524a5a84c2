"""The trained example model against eager FP32.

Without a GPU, FP16 runs on the CPU, which rounds weights and stored values where the GPU kernels do.
"""

import itertools

import av
import numpy as np
import pytest
import torch
from PIL import Image
from support import SHARED, STREET, eager, error, needs_shared, normalised

import fastseg


def clip():
    with av.open(STREET / "street.mp4") as video:
        frames = [
            frame.to_ndarray(format="rgb24") for frame in itertools.islice(video.decode(video=0), 0, None, 10)
        ]
    return frames, np.load(STREET / "street-labels.npz")["labels"]


def camvid():
    return [
        [np.array(Image.open(path)) for path in sorted((SHARED / "camvid" / kind).iterdir())]
        for kind in ("images", "labels")
    ]


def mean_iou(masks, labels):
    masks, labels = np.stack(masks), np.stack(labels)
    known = labels != 11
    classes = np.unique(labels[known])
    return 100 * np.mean(
        [
            ((masks == c) & (labels == c)).sum() / (((masks == c) | (labels == c)) & known).sum()
            for c in classes
        ]
    )


@pytest.mark.parametrize(
    ("data", "published_iou"), [(clip, 87.4), pytest.param(camvid, 73.0, marks=needs_shared)]
)
def test_against_eager(data, published_iou, street):
    frames, labels = data()
    height, width = frames[0].shape[:2]
    full = fastseg.compile(street, precision="fp32", strict=True)
    half = fastseg.compile(street, precision="auto" if torch.cuda.is_available() else "fp16", strict=True)
    errors, agreement, masks = [], [], []
    for frame in frames:
        x = normalised(frame, padded=(height + -height % 16, width + -width % 16))
        logits = eager(street, x)
        expected = logits[0, :, :height, :width].argmax(0).numpy()
        errors.append(error(full(x), logits))
        masks.append(full.segment(frame))
        agreement.append([(masks[-1] == expected).mean(), (half.segment(frame) == expected).mean()])
    fp32, fp16 = 100 * np.array(agreement).T
    print(
        f"logits {max(errors):.1e}; FP32 {fp32.mean():.4f}%, FP16 {fp16.mean():.3f}%, worst {fp16.min():.3f}%"
    )
    assert max(errors) < 1e-4
    assert fp32.min() >= 99.99
    assert fp16.mean() >= 99.9
    assert fp16.min() >= 99.85
    assert mean_iou(masks, labels) == pytest.approx(published_iou, abs=0.1)
