"""The compiled model that a command's arguments describe."""

from argparse import Namespace
from dataclasses import fields, replace
from pathlib import Path

from PIL import Image
from torch import nn

from fastseg import saved
from fastseg.compiled import CompiledModel
from fastseg.compiler import MIN_AGREEMENT, compile, with_saved_scales
from fastseg.errors import InputError
from fastseg.models.card import ModelCard
from fastseg.models.catalogue import Choices
from fastseg.models.loading import is_saved, load_model
from fastseg.tiling import OVERLAP, Tiling, tiling_of

DEFAULT_SIZE = (512, 512)  # of the frame, for a command that reads no video


def tiling(args: Namespace) -> Tiling | None:
    if args.tile is None and args.overlap is not None:
        raise InputError("--overlap needs --tile")
    return tiling_of(args.tile, OVERLAP if args.overlap is None else args.overlap)


def compiled_model(args: Namespace, need_trained: bool = True) -> CompiledModel:
    if is_saved(args.model):
        found = _saved(args)
        card = ModelCard(found.preprocess, found.classes, found.palette)
        int8 = with_saved_scales(found.calibration, args.precision, args.backend, args.calibration)
        return compile_as_asked(found.model, card, Namespace(**vars(args) | int8))
    return compile_as_asked(*load_model(args.model, args.weights, need_trained, choices(args)), args)


def choices(args: Namespace) -> Choices:
    return Choices(**{choice.name: getattr(args, choice.name) for choice in fields(Choices)})


def compile_as_asked(model: nn.Module | saved.Model, card: ModelCard, args: Namespace) -> CompiledModel:
    """The flags beat the model's fastseg.json, which beats the defaults."""
    flags = {name: getattr(args, name) for name in ("size", "mean", "std", "scale", "order")}
    fast = compile(
        model,
        device=args.device,
        precision=args.precision,
        backend=args.backend,
        preprocess=replace(
            card.preprocess, **{name: value for name, value in flags.items() if value is not None}
        ),
        classes=args.classes or card.classes,
        strict=args.strict,
        tune=args.tune,
        calibration=args.calibration,
        min_agreement=MIN_AGREEMENT if args.min_agreement is None else args.min_agreement,
    )
    fast.palette = card.palette
    return fast


def default_frame(fast: CompiledModel) -> Image.Image:
    height, width = fast.preprocess.size or DEFAULT_SIZE
    return Image.new("RGB", (width, height))


def _saved(args: Namespace) -> saved.Saved:
    choices(args).allow(args.model)
    if args.weights:
        raise InputError(
            f"{args.model} holds its own weights; --weights is for the model that it was made from"
        )
    return saved.read(Path(args.model))
