"""Everything that fastseg raises or warns of on purpose."""


class FastsegError(Exception):
    """The base of every error that fastseg raises on purpose."""


class InputError(FastsegError, ValueError):
    """An image, tensor, video or argument cannot be used."""


class ModelError(FastsegError):
    """A model cannot be found or loaded."""


class OutputError(FastsegError):
    """A result cannot be written."""


class UnsupportedError(FastsegError):
    """fastseg's own kernels cannot run something, and falling back is not allowed."""


class FallbackWarning(UserWarning):
    """Part or all of a model runs in PyTorch."""


def one_line(error: BaseException) -> str:
    """A library's error, short enough to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].strip()[:300] if lines else type(error).__name__
