"""Ray-casts a street seen from a moving car, with exact labels in CamVid's eleven classes.

Lengths are in metres: x points right, y up and z along the street.
"""

import argparse
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import torch
import torch.nn.functional as F
from av.video.reformatter import ColorRange, Colorspace
from torch import Tensor

SKY, BUILDING, POLE, ROAD, PAVEMENT, TREE, SIGN, FENCE, CAR, PEDESTRIAN, BICYCLIST = range(11)
LEFT, RIGHT = -1, 1
HEIGHT, WIDTH = 352, 640
FRAME_RATE = 30
LABEL_EVERY = 10
SUPERSAMPLING = 2
SKY_DISTANCE = 1e4
BT709 = 1  # H.264's code for this matrix, these primaries and this transfer curve

Vector = tuple[float, float, float]
Uniform = Callable[[float, float], float]


class Solid(NamedTuple):
    """An axis-aligned box, or a sphere whose half sizes are all its radius."""

    label: int
    colour: Vector
    centre: Vector
    half_size: Vector
    is_sphere: bool = False


class Surface(NamedTuple):
    """What each ray meets first."""

    distance: Tensor
    point: Tensor
    normal: Tensor
    label: Tensor
    colour: Tensor


def sphere(label: int, colour: Vector, centre: Vector, radius: float) -> Solid:
    return Solid(label, colour, centre, (radius, radius, radius), is_sphere=True)


def buildings(uniform: Uniform, side: int) -> Iterator[Solid]:
    z = -5.0
    while z < 150:
        half_length, half_height, tone = uniform(5, 9), uniform(4, 9), uniform(0.45, 0.85)
        colour = (tone, tone * uniform(0.7, 0.95), tone * uniform(0.55, 0.8))
        centre = (side * uniform(12, 13), half_height, z + half_length)
        yield Solid(BUILDING, colour, centre, (4, half_height, half_length))
        z += 2 * half_length + uniform(0, 2)


def signpost(uniform: Uniform, x: float, z: float) -> Iterator[Solid]:
    yield Solid(POLE, (0.3, 0.3, 0.32), (x, 2.2, z), (0.07, 2.2, 0.07))
    yield Solid(SIGN, (uniform(0.1, 0.9), 0.25, uniform(0.1, 0.9)), (x, 3, z - 0.1), (0.35, 0.35, 0.02))


def tree(uniform: Uniform, x: float, z: float) -> Iterator[Solid]:
    yield Solid(TREE, (0.25, 0.18, 0.1), (x, 1.6, z), (0.14, 1.6, 0.14))
    for _ in range(7):
        green = (0.2, uniform(0.35, 0.5), 0.13)
        centre = (x + uniform(-0.9, 0.9), uniform(3.4, 5), z + uniform(-0.9, 0.9))
        yield sphere(TREE, green, centre, uniform(0.7, 1.1))


def pedestrian(uniform: Uniform, x: float, z: float) -> Iterator[Solid]:
    trousers, skin = (0.12, 0.13, 0.2), (0.75, 0.55, 0.42)
    shirt = (uniform(0, 1), uniform(0, 0.6), uniform(0, 0.8))
    for leg in (-0.11, 0.11):
        yield Solid(PEDESTRIAN, trousers, (x + leg, 0.42, z), (0.08, 0.42, 0.1))
    yield Solid(PEDESTRIAN, shirt, (x, 1.15, z), (0.25, 0.33, 0.13))
    yield sphere(PEDESTRIAN, skin, (x, 1.63, z), 0.13)


def car(uniform: Uniform, side: int, z: float) -> Iterator[Solid]:
    x = side * 2.2
    paint = (uniform(0.1, 0.9), uniform(0.1, 0.6), uniform(0.1, 0.9))
    glass, tyre = (0.08, 0.1, 0.13), (0.04, 0.04, 0.04)
    lamp = (1, 0.1, 0.1) if side == LEFT else (1, 1, 0.9)  # traffic keeps left, so we see its tail lamps
    yield Solid(CAR, paint, (x, 0.6, z), (0.88, 0.32, 2.1))
    yield Solid(CAR, glass, (x, 1.14, z), (0.74, 0.23, 1.1))
    yield Solid(CAR, paint, (x, 1.39, z), (0.75, 0.03, 1.1))
    for across in (-0.62, 0.62):
        for along in (-1.35, 1.35):
            yield sphere(CAR, tyre, (x + across, 0.33, z + along), 0.33)
    for across in (-0.62, 0.62):
        yield Solid(CAR, lamp, (x + across, 0.72, z - 2.1), (0.17, 0.07, 0.02))


def roadside(uniform: Uniform, side: int, time: float) -> Iterator[Solid]:
    post_x = side * 5
    for z in range(4, 110, 18):
        tree_z = z + uniform(6, 12)
        walker_z = z + uniform(0, 18) + side * 1.3 * time
        walker_x = uniform(6, 7.4) * side
        yield from signpost(uniform, post_x, z)
        yield from tree(uniform, post_x * 1.15, tree_z)
        yield from pedestrian(uniform, walker_x, walker_z)


def traffic(uniform: Uniform, side: int, time: float) -> Iterator[Solid]:
    velocity = 7 if side == LEFT else -9
    for z in range(14, 170, 24):
        yield from car(uniform, side, z + uniform(0, 8) + velocity * time)


def scene(seed: int, time: float) -> list[Solid]:
    """The street that `seed` picks, `time` seconds into the drive."""
    # Everything shares one random stream: reordering any draw changes the street that a seed gives.
    uniform = random.Random(seed).uniform
    solids: list[Solid] = []
    for side in (LEFT, RIGHT):
        solids += buildings(uniform, side)
        solids += roadside(uniform, side, time)
        solids += traffic(uniform, side, time)
    return solids


def distance_to(solid: Solid, origin: Tensor, rays: Tensor) -> Tensor:
    """Signed distance at which each ray enters the solid; NaN where it misses."""
    offset = torch.tensor(solid.centre) - origin
    if solid.is_sphere:
        along = (offset * rays).sum(-1)
        return along - (solid.half_size[0] ** 2 - (offset * offset).sum(-1) + along**2).sqrt()
    half_size = torch.tensor(solid.half_size)
    to_low_faces, to_high_faces = (offset - half_size) / rays, (offset + half_size) / rays
    enters = torch.minimum(to_low_faces, to_high_faces).amax(-1)
    leaves = torch.maximum(to_low_faces, to_high_faces).amin(-1)
    return enters.where(enters < leaves, torch.nan)


def cast(solids: list[Solid], origin: Tensor, rays: Tensor) -> tuple[Tensor, Tensor]:
    """Distance to, and index of, the nearest solid along each ray; the index is -1 for a miss."""
    nearest = torch.full_like(rays[..., 0], SKY_DISTANCE)
    index = torch.full_like(nearest, -1, dtype=torch.long)
    for i, solid in enumerate(solids):
        distance = distance_to(solid, origin, rays)
        closer = (distance > 0) & (distance < nearest)
        nearest, index = distance.where(closer, nearest), index.masked_fill(closer, i)
    return nearest, index


def camera_rays(height: int, width: int) -> Tensor:
    """Unit directions, [height, width, 3], with the horizon a little below the middle."""
    up = torch.linspace(0.62, -0.38, height) * height / width
    y, x = torch.meshgrid(up, torch.linspace(-0.5, 0.5, width), indexing="ij")
    return F.normalize(torch.stack([x, y, torch.full_like(y, 0.8)], -1), dim=-1)


def solid_normals(solids: list[Solid], index: Tensor, point: Tensor) -> Tensor:
    centre = torch.tensor([solid.centre for solid in solids])[index]
    half_size = torch.tensor([solid.half_size for solid in solids])[index]
    is_sphere = torch.tensor([solid.is_sphere for solid in solids])[index]
    local = (point - centre) / half_size
    box_normal = F.one_hot(local.abs().argmax(-1), 3) * local.sign()
    return local.where(is_sphere[..., None], box_normal)


def visible_surface(solids: list[Solid], eye: Tensor, rays: Tensor) -> Surface:
    to_solid, index = cast(solids, eye, rays)
    to_ground = (-eye[1] / rays[..., 1]).where(rays[..., 1] < 0, torch.inf)
    is_ground = to_ground < to_solid
    distance = torch.minimum(to_solid, to_ground)
    point = eye + rays * distance[..., None]
    normal = solid_normals(solids, index, point).where(~is_ground[..., None], torch.tensor([0.0, 1, 0]))
    label = torch.tensor([solid.label for solid in solids])[index].masked_fill(index < 0, SKY)
    label = label.where(~is_ground, torch.where(point[..., 0].abs() < 4.4, ROAD, PAVEMENT))
    colour = torch.tensor([solid.colour for solid in solids])[index]
    return Surface(distance, point, normal, label, colour)


def painted(surface: Surface) -> Tensor:
    """The surface's colour, with the ground and the windows drawn on."""
    x, y, z = surface.point.unbind(-1)
    road, pavement = surface.label == ROAD, surface.label == PAVEMENT
    slab_joints = pavement & ((x % 0.9 < 0.04) | (z % 0.9 < 0.05))
    centre_line = road & (x.abs() < 0.07) & (z % 6 < 3)
    windows = (surface.label == BUILDING) & (y % 3 > 1.2) & (y % 3 < 2.6) & ((z + x) % 2.4 < 1.1)
    colour = surface.colour.clone()
    colour[road] = torch.tensor([0.3, 0.3, 0.32])
    colour[pavement] = torch.tensor([0.58, 0.55, 0.52])
    colour[slab_joints] = torch.tensor([0.42, 0.4, 0.38])
    colour[centre_line] = torch.tensor([0.9, 0.9, 0.85])
    colour[windows] = torch.tensor([0.15, 0.2, 0.27])
    return colour


def grain(surface: Surface) -> Tensor:
    """A brightness factor hashed from position, so that texture stays put as the camera moves."""
    cell = (surface.point * 9 + 0.37).floor()
    noise = (cell @ torch.tensor([12.99, 78.23, 37.72])).sin().mul(437.6).frac()
    return 1 + noise * torch.where(surface.label == TREE, 0.35, 0.05)


def daylight(solids: list[Solid], surface: Surface) -> Tensor:
    sun = F.normalize(torch.tensor([0.3, 0.85, -0.45]), dim=0)
    lifted = surface.point + 0.02 * surface.normal  # or the surface would shadow itself
    _, blocker = cast(solids, lifted, sun.expand_as(lifted))
    return 0.6 + 0.5 * (surface.normal @ sun).clamp(min=0) * (blocker < 0)


def with_haze(colour: Tensor, distance: Tensor, rays: Tensor) -> Tensor:
    """Fades colour into the air's with distance, which also paints the sky."""
    air = torch.tensor([0.82, 0.88, 0.95]) - rays[..., 1:2].clamp(min=0) * torch.tensor([1.1, 0.7, 0.1])
    return colour.lerp(air, 1 - (-distance[..., None] / 350).exp())


def render(seed: int, time: float, height: int = HEIGHT, width: int = WIDTH) -> tuple[Tensor, Tensor]:
    """One frame: uint8 RGB [H, W, 3] and uint8 labels [H, W]."""
    solids = scene(seed, time)
    rays = camera_rays(SUPERSAMPLING * height, SUPERSAMPLING * width)
    surface = visible_surface(solids, torch.tensor([-1.9, 1.5, 6.5 * time]), rays)
    colour = painted(surface) * (daylight(solids, surface) * grain(surface))[..., None]
    colour = with_haze(colour, surface.distance, rays)
    # Colours are averaged to smooth the edges; classes cannot be, so a pixel takes its first sample's.
    image = F.avg_pool2d(colour.permute(2, 0, 1), SUPERSAMPLING).permute(1, 2, 0)
    return (image.clamp(0, 1) * 255).byte(), surface.label[::SUPERSAMPLING, ::SUPERSAMPLING].byte()


def write_clip(path: Path, images: Tensor) -> None:
    """Encodes uint8 RGB [N, H, W, 3] as H.264."""
    with av.open(str(path), "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("libx264", FRAME_RATE, options={"crf": "24", "preset": "slow"})
        stream.height, stream.width = images.shape[1:3]
        stream.pix_fmt = "yuv420p"
        # Without these tags a player guesses the matrix from the frame size.
        codec = stream.codec_context
        codec.colorspace = codec.color_primaries = codec.color_trc = BT709
        codec.color_range = ColorRange.MPEG
        for image in images:
            rgb = av.VideoFrame.from_ndarray(image.contiguous().numpy(), format="rgb24")
            yuv = rgb.reformat(
                format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
            )
            container.mux(stream.encode(yuv))
        container.mux(stream.encode())


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Render the street clip and its labels.")
    parser.add_argument("out", type=Path, help="folder for street.mp4 and street-labels.npz")
    parser.add_argument("--seed", type=int, default=3, help="picks the street (default: %(default)s)")
    parser.add_argument("--frames", type=int, default=120, help="clip length (default: %(default)s)")
    parser.add_argument("--device", default="cpu", help="PyTorch device (default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.frames < 1:
        parser.error("--frames must be at least 1")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    arguments.out.mkdir(parents=True, exist_ok=True)
    with torch.device(arguments.device):
        frames = [render(arguments.seed, number / FRAME_RATE) for number in range(arguments.frames)]
    images, labels = (torch.stack(part).cpu() for part in zip(*frames, strict=True))
    write_clip(arguments.out / "street.mp4", images)
    np.savez_compressed(arguments.out / "street-labels.npz", labels=labels[::LABEL_EVERY].numpy())


if __name__ == "__main__":
    main()
