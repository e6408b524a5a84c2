"""`fastseg bench`."""

import json
import sys
from argparse import Namespace
from functools import partial

import torch

from fastseg.bench import chart, pictures, report, untrained
from fastseg.bench.comparison import Record, compare
from fastseg.bench.profile import profile
from fastseg.bench.work import Work
from fastseg.cli.model import DEFAULT_SIZE, choices, compile_as_asked
from fastseg.cli.stdout import divert_at_exit, printing_to_stderr
from fastseg.errors import FastsegError
from fastseg.ir import Shape
from fastseg.models.catalogue import is_built_in
from fastseg.models.loading import load_model


def main(args: Namespace) -> None:
    with printing_to_stderr():
        if args.plot:
            chart.check(args.plot)
        result = _measure(args)
    print(json.dumps(result, indent=2) if args.json else report.text(result))
    divert_at_exit()
    if args.plot:
        with printing_to_stderr():
            chart.draw([result], args.plot)
    if not (own := result["contenders"][0])["agrees"]:
        raise FastsegError(
            f"fastseg's mask is wrong: only {own['agreement']:.2%} is the same as eager FP32's"
        )


def _measure(args: Namespace) -> Record:
    torch.manual_seed(0)
    model, card = load_model(args.model, args.weights, need_trained=False, choices=choices(args))
    compile = partial(compile_as_asked, model, card, args)
    wide = {"precision": "auto", "calibration": None} if args.calibration else {}  # calibration takes seconds
    unbuilt = compile_as_asked(model, card, Namespace(**vars(args) | wide))
    preprocess = unbuilt.preprocess
    channels = unbuilt.intake(None).channels
    frames = pictures.frames(Shape(args.batch, channels, *(preprocess.size or DEFAULT_SIZE)), args.image)
    work = Work(model, preprocess, frames.to(unbuilt.device))
    if is_untrained := is_built_in(args.model) and args.weights is None:
        untrained.centre(untrained.enliven(model).to(work.device), work.to_input(work.frames[:1]))
        model.cpu()
    result, engine = compare(work, compile, args.peers, args.seconds, args.max_autotune, _progress)
    result = {
        "model": args.model,
        "untrained": is_untrained,
        "tuned": args.tune,
        "image": args.image and str(args.image),
        **result,
    }
    return result | {"profile": profile(engine)} if args.profile else result


def _progress(step: str) -> None:
    if sys.stderr.isatty():
        print(f"{step}...", file=sys.stderr)
