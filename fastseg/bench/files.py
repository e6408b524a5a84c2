"""Results appear whole or not at all."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from fastseg.errors import OutputError


def check_writable(path: Path) -> None:
    with _partial(path):
        pass


def write(path: Path, content: bytes) -> None:
    with _partial(path) as partial:
        partial.write_bytes(content)
        partial.replace(os.path.realpath(path))


@contextlib.contextmanager
def _partial(path: Path) -> Iterator[Path]:
    """A new hidden file beside `path`, or beside what that links to."""
    partial = Path(os.path.realpath(path)).parent / f".fastseg-{secrets.token_hex(4)}.partial"
    try:
        if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
            raise OutputError(f"cannot write {path}: it is {'read-only' if path.is_file() else 'not a file'}")
        partial.touch(exist_ok=False)
        try:
            yield partial
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror}") from error
