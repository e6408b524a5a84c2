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
    """Part or all of a model runs in TensorRT or PyTorch."""


def root_cause(error: BaseException) -> str:
    """torch's compilers and exporters wrap the cause in pages of advice."""
    cause = getattr(error, "inner_exception", error.__cause__)
    return root_cause(cause) if cause and not isinstance(error, UnsupportedError) else one_line(error)


def one_line(error: BaseException) -> str:
    """A library's error, short enough to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].strip()[:300] if lines else type(error).__name__


def plain_cause(error: BaseException) -> str:
    """As `one_line`, but without the number and the file's name that a system's error has."""
    return getattr(error, "strerror", None) or one_line(error)


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
