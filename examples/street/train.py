"""Trains the small street PAN on CamVid's train split plus rendered scenes."""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np
import segmentation_models_pytorch as smp
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor

# isort: split
from render import render

CLASSES = 11
UNLABELLED = 11  # CamVid's mark for a pixel that has no class
IGNORE = -1
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CROP_HEIGHT, CROP_WIDTH = 352, 480
REAL_PER_BATCH, RENDERED_PER_BATCH = 13, 3
FIRST_SCENE_SEED = 100  # keeps the example clip's street, seed 3, out of training


class Dataset(NamedTuple):
    frames: Tensor  # uint8 RGB [N, H, W, 3]
    labels: Tensor  # uint8 [N, H, W]


def read_images(folder: Path, device: torch.device) -> Tensor:
    images = [np.asarray(Image.open(path)) for path in sorted(folder.iterdir())]
    return torch.from_numpy(np.stack(images)).to(device)


def load_camvid(folder: Path, device: torch.device) -> Dataset:
    return Dataset(read_images(folder / "train", device), read_images(folder / "trainannot", device))


def render_scenes(count: int, device: torch.device) -> Dataset:
    """One frame from each of `count` streets, at times spread over the drive."""
    seeds = range(FIRST_SCENE_SEED, FIRST_SCENE_SEED + count)
    with device:
        frames, labels = zip(*(render(seed, time=seed % 10 / 2) for seed in seeds), strict=True)
    return Dataset(torch.stack(frames), torch.stack(labels))


def uniform(low: float, high: float, shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.empty(shape, device=device).uniform_(low, high)


def random_crop_grid(count: int, source_width: int, device: torch.device) -> Tensor:
    """Sampling positions for crops that are zoomed, sheared, shifted and, half the time, mirrored."""
    zoom = uniform(0.5, 1.2, (count,), device)
    warp = uniform(-0.05, 0.05, (count, 2, 3), device)
    mirror = uniform(-1, 1, (count,), device).sign()
    warp[:, 0, 0] = zoom * mirror * CROP_WIDTH / source_width  # wider sources are cropped, not squeezed
    warp[:, 1, 1] = zoom * uniform(0.9, 1.1, (count,), device)
    warp[:, :, 2] = uniform(-0.35, 0.35, (count, 2), device)
    return F.affine_grid(warp, [count, 3, CROP_HEIGHT, CROP_WIDTH], align_corners=False)


def jitter_colours(images: Tensor) -> Tensor:
    count, device = len(images), images.device
    gamma = uniform(0.6, 1.4, (count, 1, 1, 1), device)
    brightness = uniform(0.7, 1.3, (count, 1, 1, 1), device)
    tint = uniform(0.92, 1.08, (count, 3, 1, 1), device)
    return (images**gamma * brightness * tint).clamp(0, 1)


def normalise(images: Tensor) -> Tensor:
    return (images - images.new_tensor(MEAN)[:, None, None]) / images.new_tensor(STD)[:, None, None]


def augmented_batch(data: Dataset, count: int) -> tuple[Tensor, Tensor]:
    """Normalised images [count, 3, H, W] and their targets [count, H, W]."""
    device = data.frames.device
    picks = torch.randint(len(data.frames), (count,), device=device)
    grid = random_crop_grid(count, data.frames.shape[2], device)
    images = F.grid_sample(data.frames[picks].permute(0, 3, 1, 2) / 255, grid, align_corners=False)
    # Sampling pads with zeros: shifting the labels by one turns that padding into IGNORE, not sky.
    shifted = F.grid_sample(data.labels[picks, None] + 1.0, grid, "nearest", align_corners=False)
    target = shifted[:, 0].long() - 1
    return normalise(jitter_colours(images)), target.masked_fill(target == UNLABELLED, IGNORE)


def class_weights(labels: Tensor) -> Tensor:
    """Weights rare classes up, so that poles and pedestrians are not lost among road and sky."""
    share = labels.flatten().bincount(minlength=CLASSES)[:CLASSES] / labels.numel()
    return 1 / (1.1 + share).log()


def train(model: smp.PAN, real: Dataset, rendered: Dataset, steps: int) -> None:
    """Trains the model in place, on the device that holds the data."""
    device = real.frames.device
    model.to(device, memory_format=torch.channels_last).train()
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    warm_up = 0.05 if steps > 20 else 0.0  # OneCycleLR divides by zero if warm-up lasts one step
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=steps, pct_start=warm_up)
    weights = class_weights(real.labels)
    for _ in range(steps):
        batches = augmented_batch(real, REAL_PER_BATCH), augmented_batch(rendered, RENDERED_PER_BATCH)
        images, target = (torch.cat(parts) for parts in zip(*batches, strict=True))
        # Most CPUs only emulate bfloat16, far slower than float32.
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type != "cpu"):
            logits = model(images.contiguous(memory_format=torch.channels_last))
        F.cross_entropy(logits.float(), target, weights, ignore_index=IGNORE).backward()
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
    model.eval()


def street_pan(backbone: Path) -> smp.PAN:
    """A PAN on the first three stages of a pretrained ResNet-18."""
    model = smp.PAN("tu-resnet18", encoder_depth=4, encoder_weights=None, classes=CLASSES)
    # Not strict, because the file also holds the fourth stage and the classifier.
    missing = model.encoder.model.load_state_dict(load_file(backbone), strict=False).missing_keys
    if missing:
        raise ValueError(f"{backbone} does not hold timm ResNet-18 weights: {missing[0]} is missing")
    return model


def save(model: smp.PAN, folder: Path) -> None:
    # float16 halves the file, and safetensors takes only contiguous tensors.
    model.half().to("cpu", memory_format=torch.contiguous_format).save_pretrained(folder)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("camvid", type=Path, help="folder that holds train/ and trainannot/")
    parser.add_argument("backbone", type=Path, help="model.safetensors of timm/resnet18.a1_in1k")
    parser.add_argument("out", type=Path, help="folder for the trained model")
    parser.add_argument("--device", default="cuda", help="PyTorch device (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=3000, help="training steps (default: %(default)s)")
    parser.add_argument("--scenes", type=int, default=120, help="rendered scenes (default: %(default)s)")
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.scenes) < 1:
        parser.error("--steps and --scenes must be at least 1")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    device = torch.device(arguments.device)
    torch.manual_seed(0)
    model = street_pan(arguments.backbone)
    real, rendered = load_camvid(arguments.camvid, device), render_scenes(arguments.scenes, device)
    train(model, real, rendered, arguments.steps)
    save(model, arguments.out)


if __name__ == "__main__":
    main()
