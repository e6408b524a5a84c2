"""The command's arguments."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from fastseg import __version__
from fastseg.bench import PEERS
from fastseg.cli.values import (
    count,
    counts,
    names,
    number,
    numbers,
    path,
    peers,
    probability,
    rate,
    seconds,
    size,
    tile,
)

TUNE = "time the likeliest tiles on this GPU, and keep the fastest"


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        message = re.sub(r"://.*", "://...", message, flags=re.DOTALL)  # a URL may hold a password
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def add_timing(command: argparse.ArgumentParser, default_peers: Sequence[str]) -> None:
    add = command.add_argument
    add(
        "--peers",
        type=peers,
        default=default_peers,
        metavar="NAME,NAME",
        help=f"some of {', '.join(PEERS)}; or none (default: {','.join(default_peers)})",
    )
    add("--seconds", type=seconds, default=2.0, help="how long to time each contender (default: 2)")
    add(
        "--max-autotune",
        action="store_true",
        help="also try torch.compile's slowest build, and keep the faster",
    )


def add_tiles(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("large images").add_argument
    add("--tile", type=tile, metavar="N|HxW", help="run each frame as tiles of this size, and blend them")
    add("--overlap", type=int, metavar="N", help="pixels that neighbouring tiles share (default: 64)")


def add_eval(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("images", type=path, metavar="IMAGES", help="a folder of images, or one image")
    add("labels", type=path, metavar="LABELS", help="a folder of PNGs with the same stems, or a CSV of flags")
    add("--ignore", type=int, metavar="N", help="the label value that counts for nothing, such as 255")
    add("--task", choices=["segmentation", "saliency", "multi-label"], help="default: by the model's output")
    add("--threshold", type=probability, help="the probability above which a label is set (default: 0.5)")
    add("--no-eager", dest="eager", action="store_false", help="do not run eager PyTorch beside the model")
    add("--worst", type=path, metavar="FILE", help="draw the frames with the most errors, as a picture")
    add("--json", action="store_true", help="print JSON instead of tables")
    add_tiles(command)


def add_run(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="an image, a video, a folder of them, a camera's number or a URL",
    )
    add = command.add_argument_group("outputs, in any combination (default: none)").add_argument
    add(
        "-o",
        "--output",
        type=path,
        metavar="OUT",
        help="the overlay: a video (.mp4, .m4v, .mov, .mkv), an image, or a folder with one for each input",
    )
    add("--masks", type=path, metavar="FOLDER", help="each frame's mask, as an indexed PNG")
    add(
        "--stats",
        type=path,
        metavar="FILE",
        help="each frame's class areas, as JSON lines; - is standard output",
    )
    add("--show", action="store_true", help="a live window, which q closes (needs the `show` extra)")
    add(
        "--threshold", type=probability, help="a mask for each class, set where its probability is above this"
    )
    add_tiles(command)
    add = command.add_argument_group("a cluster, for files and folders (needs the `ray` extra)").add_argument
    add("--ray", type=path, metavar="ADDRESS", help="HOST:PORT of a Ray cluster, auto, or local to start one")
    add("--workers", type=count, metavar="N", help="default: one for each GPU, or else for every four CPUs")
    add = command.add_argument_group("reading, for each input").add_argument
    add("--frames", type=count, metavar="N", help="stop after this many results")
    add("--duration", type=seconds, metavar="SECONDS", help="stop after this much of the input")
    add("--max-fps", type=rate, metavar="N", help="drop frames that come faster than this")
    add(
        "--drop",
        action=argparse.BooleanOptionalAction,
        help="whether the newest frame wins (default: for cameras, not for files)",
    )
    add(
        "--timeout",
        type=seconds,
        default=10.0,
        metavar="SECONDS",
        help="how long a camera may take to open, or stay silent (default: 10)",
    )
    add("--no-reconnect", dest="reconnect", action="store_false", help="end with a camera that is lost")


def parser() -> Parser:
    model = Parser(add_help=False)
    add = model.add_argument_group("model").add_argument
    add(
        "--model",
        default="fcn_resnet50",
        help="a built-in name, such as fcn_resnet50 (the default, trained on COCO), fcn8s_vgg16 or pan; a "
        "segmentation_models_pytorch folder or hub id; a .fastseg or .pt2 file; or module:callable",
    )
    add(
        "--weights",
        type=Path,
        help="safetensors, a state dict or a Lightning checkpoint to load into the model",
    )
    add("--device", help="cpu, cuda or cuda:N (default: the GPU, if there is one)")
    add(
        "--precision",
        choices=["auto", "fp32", "fp16", "int8"],
        default="auto",
        help="auto: checked FP16 on a GPU, else FP32; INT8 for a model that was saved so",
    )
    add("--calibration", type=path, metavar="PATH", help="for int8: a folder of typical images, or a video")
    add(
        "--min-agreement",
        type=float,
        metavar="SHARE",
        help="for int8: keep layers wide until this much of the mask is as in FP32 (default: 0.985)",
    )
    add(
        "--backend",
        choices=["auto", "tensorrt", "torch"],
        default="auto",
        help="tensorrt or torch runs the whole model there",
    )
    add("--strict", action="store_true", help="fail instead of falling back to a slower backend")
    add("--tune", action="store_true", help=TUNE)
    add = model.add_argument_group("the shape of a built-in model").add_argument
    add("--num-classes", type=count, metavar="N", help="default: as in --weights, else the model's own")
    add("--encoder", metavar="NAME", help="for pan, unet and the like (default: resnet34)")
    add(
        "--encoder-weights",
        metavar="NAME",
        help="the encoder's pretraining, such as imagenet (default: none)",
    )
    add(
        "--decoder-channels",
        type=counts,
        metavar="N",
        help="the decoder's width; for a unet, five: N,N,N,N,N",
    )
    add = model.add_argument_group("preprocessing, over the model's fastseg.json").add_argument
    add("--size", type=size, metavar="HxW", help="the network's size (default: each frame's, or 512x512)")
    add("--mean", type=numbers, metavar="R,G,B", help="default: ImageNet's")
    add("--std", type=numbers, metavar="R,G,B", help="default: ImageNet's")
    add("--scale", type=number, help="what pixels are multiplied by first (default: 1/255)")
    add("--order", choices=["rgb", "bgr"], help="the model's channel order (default: rgb)")
    add("--classes", type=names, metavar="NAME,NAME", help="the class names")

    top = Parser(prog="fastseg", description="Semantic segmentation on fused kernels.")
    top.add_argument("--version", action="version", version=f"fastseg {__version__}")
    commands = top.add_subparsers(dest="command", required=True)
    add_run(commands.add_parser("run", parents=[model], help="segment images, videos and cameras"))
    add_eval(commands.add_parser("eval", parents=[model], help="score the model against labels"))
    commands.add_parser(
        "explain", parents=[model], help="list the launches from frame to mask, at --size or 512x512"
    )
    bench = commands.add_parser("bench", parents=[model], help="time frame to mask, beside other engines")
    add_timing(bench, PEERS)
    add = bench.add_argument
    add("--batch", type=count, default=1, help="frames in a call (default: 1)")
    add("--image", type=Path, help="the picture to segment, resized to --size (default: a synthetic one)")
    add("--profile", action="store_true", help="add each launch's time, share and distance from its floor")
    add("--json", action="store_true", help="print JSON instead of tables")
    add("--plot", type=Path, metavar="FILE", help="draw the latencies: .png, .svg or .pdf")
    commands.add_parser("compile", parents=[model], help="save the model as one portable file").add_argument(
        "-o", "--output", type=path, required=True, metavar="FILE", help="a name that ends in .fastseg"
    )
    commands.add_parser("doctor", help="say which devices and backends work, and how to get the others")
    return top
