"""`fastseg compile`."""

import sys
from argparse import Namespace
from pathlib import Path

from fastseg import files
from fastseg.cli.model import compiled_model, default_frame
from fastseg.errors import InputError
from fastseg.saved import SUFFIX


def main(args: Namespace) -> None:
    path = Path(args.output)
    if path.suffix.lower() != SUFFIX:
        raise InputError(f"the output's name must end in {SUFFIX}, by which --model knows a saved model")
    files.check_writable(path)
    fast = compiled_model(args)
    if args.strict:
        fast.prepare(default_frame(fast))
    fast.save(path)
    print(f"preprocessing: {fast.preprocess}", file=sys.stderr)
    if fast.calibration:
        print(fast.calibration, file=sys.stderr)
    print(f"wrote {path} ({path.stat().st_size / 1e6:.1f} MB)", file=sys.stderr)
