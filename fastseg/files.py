"""Files that appear whole or not at all."""

import contextlib
import logging
import os
import secrets
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from fastseg import __version__
from fastseg.errors import InputError, OutputError, plain_cause

log = logging.getLogger("fastseg")


class Draft:
    """A new hidden file at `self.path`, beside `final` or what that links to, until it is published."""

    def __init__(self, final: Path) -> None:
        self._name, self._final = final, Path(os.path.realpath(final))
        self.path = self._final.parent / f".fastseg-{secrets.token_hex(4)}.partial"
        check_replaceable(final)
        with reporting(final):
            self.path.touch(exist_ok=False)

    def publish(self) -> None:
        with reporting(self._name):
            self.path.replace(self._final)

    def close(self) -> None:
        """Removes the draft, unless it was published."""
        self.path.unlink(missing_ok=True)


def check_replaceable(path: Path) -> None:
    with reporting(path):
        if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
            raise unwritable(path, "it is read-only" if path.is_file() else "it is not a file")


def check_suffix(path: Path | str, suffixes: Collection[str], *alternatives: str) -> None:
    if Path(path).suffix.lower() not in suffixes:
        raise unwritable(path, f"its name must end in {', '.join([*suffixes, *alternatives])}")


def check_writable(path: Path) -> None:
    Draft(path).close()


def write(path: Path, content: bytes) -> None:
    with contextlib.closing(Draft(path)) as draft, reporting(path):
        draft.path.write_bytes(content)
        draft.publish()


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fastseg" / __version__


def keep(path: Path, content: bytes, what: str) -> None:
    """For a cache, where a failure costs only time."""
    try:
        make_folder_for(path)
        write(path, content)
    except OutputError as error:
        log.warning("%s cannot be kept: %s", what, error)


def identity(path: Path | str) -> tuple[int, int] | None:
    """The same for a file and every link to it."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def make_folder_for(path: Path) -> None:
    with reporting(path):
        path.parent.mkdir(parents=True, exist_ok=True)


@contextlib.contextmanager
def reporting(name: Path | str, *library_errors: type[Exception]) -> Iterator[None]:
    errors: tuple[type[Exception], ...] = (OSError, *library_errors)
    try:
        yield
    except errors as error:
        raise unwritable(name, plain_cause(error)) from error


def unwritable(name: Path | str, cause: str) -> OutputError:
    return OutputError(f"cannot write {name}: {cause}")


def as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"the path must be a string or a Path, not {type(path).__name__}")
    return Path(path)
