"""How FFmpeg opens a URL, whose passwords go to it and nowhere else."""

import contextlib
import errno
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

import av
import av.logging

from fastseg.errors import InputError
from fastseg.video.address import Address, Refused

# Unlike a bare word, this is unlikely to be a piece of a password.
PLAIN_HOST = r"(?:\[[^\]]+\]|localhost|[\w-]+(?:\.[\w-]+)+)(?::\d+)?(?:[/?#]|$)"
SECRET = re.compile(
    r"((?:pass|pwd|psw|\bpw|token|secret|key|auth|sig|credential)[\w-]*=)[^&]*", re.IGNORECASE
)
PLAYLISTS = ("hls", "dash")

OPTIONS = {"analyzeduration": "300000"}  # microseconds; the decoder finds what probing misses
DATAGRAMS = {"buffer_size": str(4 << 20)}  # a keyframe arrives faster than it is read
HTTP = {
    "live_start_index": "-1",  # HLS: the newest segment
    "reconnect": "1",  # resumes a file whose server tired of a slow reader
    "reconnect_max_retries": "1",
}
SCHEME_OPTIONS = {
    "rtsp": {"rtsp_transport": "tcp"},
    "rtsps": {"rtsp_transport": "tcp"},
    "rtsp+udp": {"rtsp_transport": "udp"} | DATAGRAMS,
    "rtp": DATAGRAMS,
    "udp": {"overrun_nonfatal": "1"} | DATAGRAMS,
    "http": HTTP,
    "https": HTTP,
}


class Url(Address):
    live = True

    def __init__(self, url: str) -> None:
        scheme, _, rest = url.strip().partition("://")
        scheme, (login, place) = scheme.lower(), _split_login(rest)
        shown = SECRET.sub(r"\1***", place)
        self.name = f"{scheme}://{shown}"
        self.lossy = scheme in ("udp", "rtp", "rtsp+udp")
        self._secret = bool(login) or shown != place
        self._options = OPTIONS | SCHEME_OPTIONS.get(scheme, {})
        escaped = quote(re.sub("%(?![0-9a-fA-F]{2})", "%25", login), safe="%:", errors="surrogateescape")
        self._location = f"{scheme.removesuffix('+udp')}://{escaped}{'@' if login else ''}{place}"

    def open(self, **settings: Any) -> av.container.InputContainer:
        return av.open(self._location, "r", container_options=self._options, **settings)

    def is_finite(self, container: av.container.InputContainer) -> bool:
        kind, sized = container.format.name, bool(container.size)
        if kind in (*PLAYLISTS, "mpjpeg"):  # their size is a playlist's, or made up
            return bool(container.duration)
        if "mp4" in kind and not any(stream.frames for stream in container.streams):
            return sized  # the duration is only that of the fragments so far
        return sized or bool(container.duration)

    @contextlib.contextmanager
    def discretion(self) -> Iterator[None]:
        """FFmpeg quotes the URL in its errors and, if they are switched on, in its logs."""
        try:
            with av.logging.Capture() if self._secret else contextlib.nullcontext():
                yield
        except av.FFmpegError as error:
            error.args = error.args[:2]
            raise

    def explain(self, error: av.FFmpegError) -> InputError:
        match error:
            case av.HTTPUnauthorizedError():
                return self.unreadable("the user name or password is wrong or missing (401)", Refused)
            case av.HTTPForbiddenError():
                return self.unreadable("the server forbids it; check the password or token (403)", Refused)
            case av.ProtocolNotFoundError():
                return self.unreadable("this build of FFmpeg has no such protocol", Refused)
            case av.InvalidDataError():
                return self.unreadable("what it sends is not a video")
            case av.EOFError():
                return self.unreadable("it closed the connection")
            case av.FFmpegError(errno=errno.EIO):
                return self.unreadable("the connection broke, or the host was not found")
        return super().explain(error)


def _split_login(rest: str) -> tuple[str, str]:
    """Splits "user:password@host/path", where both the password and the path may hold an @ or a /."""
    if "@" not in rest or re.match(rf"{PLAIN_HOST}|[\w-]+/", rest):
        return "", rest
    at = re.search(rf"@(?={PLAIN_HOST}|[\w-]+:\d+/)", rest)
    end = at.start() if at else rest.rindex("@")
    return rest[:end], rest[end + 1 :]
