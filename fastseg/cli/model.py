"""The compiled model that a command's arguments describe."""

from argparse import Namespace
from dataclasses import fields, replace

from torch import nn

from fastseg.compiler import CompiledModel, compile
from fastseg.models.card import ModelCard
from fastseg.models.catalogue import Choices
from fastseg.models.loading import load_model

DEFAULT_SIZE = (512, 512)  # of the frame, for a command that reads no video


def compiled_model(args: Namespace, need_trained: bool = True) -> CompiledModel:
    return compile_as_asked(*load_model(args.model, args.weights, need_trained, choices(args)), args)


def choices(args: Namespace) -> Choices:
    return Choices(**{choice.name: getattr(args, choice.name) for choice in fields(Choices)})


def compile_as_asked(model: nn.Module, card: ModelCard, args: Namespace) -> CompiledModel:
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
    )
    fast.palette = card.palette
    return fast
