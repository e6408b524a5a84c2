"""A mask from a classifier that was trained on image-level labels alone.

    python examples/class_maps.py photo.jpg overlay.png

It downloads an ImageNet ResNet-18 from Hugging Face, once.
"""

import argparse

import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from timm.data import ImageNetInfo

import fastseg
from fastseg.models import convolutionalize

CLASSES = 3  # the likeliest ones get a region each
BACKGROUND = 0.4  # a pixel belongs to no class if none has this share of its own peak there


def mask_from(maps: torch.Tensor, size: tuple[int, int]) -> tuple[np.ndarray, list[int]]:
    """The mask, in which 0 is the background, and the class of each further id."""
    present = maps.mean((1, 2)).topk(CLASSES).indices  # the mean of a map is the classifier's own score
    evidence = F.interpolate(maps[present][None], size, mode="bilinear")[0].relu()
    evidence /= evidence.amax((1, 2), keepdim=True).clamp(min=1e-6)
    mask = torch.cat([torch.full((1, *size), BACKGROUND), evidence]).argmax(0)
    return mask.byte().numpy(), present.tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description="A mask from an ImageNet classifier.")
    parser.add_argument("image")
    parser.add_argument("overlay")
    args = parser.parse_args()
    image = np.array(ImageOps.exif_transpose(Image.open(args.image)).convert("RGB"))

    classifier = timm.create_model("resnet18.a1_in1k", pretrained=True)
    fast = fastseg.compile(convolutionalize(classifier, pool=False))
    maps = torch.from_numpy(fast.segment(image, output="scores"))  # 1000 x H/32 x W/32
    mask, present = mask_from(maps, image.shape[:2])

    painted = np.where(mask[..., None] > 0, fastseg.overlay(image, mask), image)
    Image.fromarray(painted).save(args.overlay)
    for number, index in enumerate(present, 1):
        print(f"{number}: {ImageNetInfo().index_to_description(index)}, {(mask == number).mean():.0%}")


if __name__ == "__main__":
    main()
