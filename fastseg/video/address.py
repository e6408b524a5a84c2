"""How FFmpeg opens a file or a webcam, and what its failures mean there."""

import contextlib
import errno
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av

from fastseg.errors import InputError


class Refused(InputError):
    """Asking again would get the same answer."""


class Address:
    name: str  # without a password
    live = False  # whether it may be; `is_finite` has the last word
    lossy = False  # whether packets may be lost on the way

    def open(self, **settings: Any) -> av.container.InputContainer:
        """`settings` are those of `av.open`."""
        raise NotImplementedError

    def is_finite(self, container: av.container.InputContainer) -> bool:
        return not self.live

    @contextlib.contextmanager
    def discretion(self) -> Iterator[None]:
        """Surrounds each call to FFmpeg."""
        yield

    def explain(self, error: av.FFmpegError) -> InputError:
        """For a failure to open or to read."""
        return self.unreadable(error.strerror)

    def unreadable(self, cause: str | None, kind: type[InputError] = InputError) -> InputError:
        return kind(f"cannot read the video {self.name}: {cause}")


class File(Address):
    def __init__(self, name: str) -> None:
        self.name = name

    def open(self, **settings: Any) -> av.container.InputContainer:
        # Absolute, so that FFmpeg takes no "name:" for a protocol.
        return av.open(str(Path(self.name).absolute()), "r", **settings)

    def explain(self, error: av.FFmpegError) -> InputError:
        if isinstance(error, av.InvalidDataError):
            return self.unreadable("it is not a video, or it is damaged or cut short")
        return super().explain(error)


WEBCAM_CAUSES = {
    errno.ENOENT: "there is no such camera",
    errno.ENODEV: "it is unplugged, or is not a camera",
    errno.ENOTTY: "it is not a camera",
    errno.EBUSY: "another program is using it",
    errno.EACCES: "you may not use it (on Linux, join the group 'video')",
    errno.EIO: "it is missing or in use, or this program may not use cameras",
}


class Webcam(Address):
    live = True

    def __init__(self, name: str, device: int | str) -> None:
        """`device` is a number, or the path of a Linux device."""
        self.name, self._device = name, device

    def open(self, **settings: Any) -> av.container.InputContainer:
        # Nothing can interrupt a driver that waits for a frame, so it is polled. The flag has no name here.
        options = {"fflags": str(av.container.Flags.non_block.value), "fpsprobesize": "0"}
        if sys.platform == "darwin":  # few cameras offer FFmpeg's default of 29.97
            options["framerate"] = "30"
            return av.open(f"{self._device}:none", "r", "avfoundation", options, **settings)
        if sys.platform == "win32":
            cameras = [d.name for d in av.enumerate_input_devices("dshow") if "video" in d.media_types]
            if int(self._device) >= len(cameras):
                raise self.unreadable(WEBCAM_CAUSES[errno.ENOENT])
            return av.open(f"video={cameras[int(self._device)]}", "r", "dshow", options, **settings)
        path = self._device if isinstance(self._device, str) else f"/dev/video{self._device}"
        return av.open(path, "r", "v4l2", options, **settings)

    def explain(self, error: av.FFmpegError) -> InputError:
        return self.unreadable(WEBCAM_CAUSES.get(error.errno or 0, error.strerror))

    def unreadable(self, cause: str | None, kind: type[InputError] = InputError) -> InputError:
        return kind(f"cannot read the camera {self.name}: {cause}")
