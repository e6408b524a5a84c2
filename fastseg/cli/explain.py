"""`fastseg explain`."""

from argparse import Namespace

from PIL import Image

from fastseg.cli.model import DEFAULT_SIZE, compiled_model


def main(args: Namespace) -> None:
    fast = compiled_model(args, need_trained=False)
    height, width = fast.preprocess.size or DEFAULT_SIZE
    print(fast.explain(Image.new("RGB", (width, height))))
    print(f"preprocessing: {fast.preprocess}")
