"""`fastseg eval`."""

import json
import sys
from argparse import Namespace

from fastseg.cli.model import compiled_model, tiling
from fastseg.cli.stdout import divert_at_exit, printing_to_stderr
from fastseg.evaluation import Dataset, Settings, score
from fastseg.evaluation.worst import check_destination


def main(args: Namespace) -> None:
    with printing_to_stderr():
        # All is checked first, because a model can take seconds to load.
        settings = Settings(args.task, args.ignore, args.threshold, tiling(args))
        dataset = Dataset(args.images, args.labels)
        picture = check_destination(args.worst, dataset) if args.worst else None
        fast = compiled_model(args)
        print(f"preprocessing: {fast.preprocess}", file=sys.stderr)
        report = score(fast, dataset, settings, args.eager, picture, progress=True)
    text = json.dumps(report, indent=2, allow_nan=False) if args.json else str(report)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    divert_at_exit()
