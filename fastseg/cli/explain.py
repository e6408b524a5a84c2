"""`fastseg explain`."""

from argparse import Namespace

from fastseg.cli.model import compiled_model, default_frame


def main(args: Namespace) -> None:
    fast = compiled_model(args, need_trained=False)
    print(fast.explain(default_frame(fast)))
    print(f"preprocessing: {fast.preprocess}")
