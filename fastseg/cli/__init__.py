"""The `fastseg` command. A subcommand's module is imported once it is chosen, so that help is instant."""

import importlib
import logging
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from fastseg.cli.arguments import parser
from fastseg.cli.signals import unwinding_on_kills
from fastseg.errors import FastsegError


def main(argv: Sequence[str] | None = None) -> int:
    args = parser().parse_args(argv)
    log, handler = logging.getLogger("fastseg"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("fastseg: warning: %(message)s"))
    handler.setLevel(logging.WARNING)
    log.addHandler(handler)
    try:
        with unwinding_on_kills(), warnings.catch_warnings():
            warnings.showwarning = _show_warning
            importlib.import_module(f"fastseg.cli.{args.command}").main(args)
    except (FastsegError, MemoryError) as error:
        print(f"fastseg: error: {str(error) or 'out of memory'}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("fastseg: interrupted", file=sys.stderr)
        return 130
    finally:
        log.removeHandler(handler)
    return 0


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"fastseg: warning: {message}", file=sys.stderr)
