"""The compiled model that a command's arguments describe."""

from argparse import Namespace
from dataclasses import replace

from fastseg.compiler import CompiledModel, compile
from fastseg.models.loading import load_model


def compiled_model(args: Namespace, need_trained: bool = True) -> CompiledModel:
    """The flags beat the model's fastseg.json, which beats the defaults."""
    model, card = load_model(args.model, args.weights, need_trained)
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
    )
    fast.palette = card.palette
    return fast
