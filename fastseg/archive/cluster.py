"""A connection to Ray, or an instance of our own."""

import contextlib
import importlib.util
import logging
import os
import signal
import socket
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

from fastseg.errors import InputError, one_line, plain_cause

LOCAL = "local"
# Ray reads these as it is imported, and its processes inherit them. Despite its name, the second holds on
# Linux too: Ray then binds to loopback, and does not look for this machine's public address.
PRIVATE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def check(address: str, timeout: float) -> None:
    """Ray itself would try a dead address for minutes."""
    if not importlib.util.find_spec("ray"):
        raise InputError("--ray needs Ray, which the `ray` extra installs (pip install ray)")
    if address in (LOCAL, "auto"):
        return
    try:
        parts = urlsplit(address if address.startswith("ray://") else f"//{address}")
        if not (parts.hostname and parts.port) or parts.path or parts.query or "@" in address:
            raise ValueError(address)
        socket.create_connection((parts.hostname, parts.port), timeout).close()
    except ValueError:
        raise InputError(f"--ray takes HOST:PORT, ray://HOST:PORT, auto or {LOCAL}") from None
    except OSError as error:
        raise InputError(f"no Ray cluster answers at {address}: {plain_cause(error)}") from error


@contextlib.contextmanager
def connected(address: str) -> Iterator[Any]:
    """Gives the module `ray`."""
    # Something has answered already, so one attempt tells whether it is Ray.
    with mock.patch.dict(
        os.environ, PRIVATE if address == LOCAL else {"RAY_gcs_server_port_wait_time_s": "1"}
    ):
        import ray

        options = {"logging_level": logging.ERROR, "log_to_driver": False}
        on_kill = signal.getsignal(signal.SIGTERM)
        try:
            try:
                _start(ray, options) if address == LOCAL else ray.init(address, **options)
            except Exception as error:
                what = "start Ray" if address == LOCAL else f"join the Ray cluster at {address}"
                raise InputError(f"cannot {what}: {one_line(error)}") from error
            finally:
                signal.signal(signal.SIGTERM, on_kill)  # Ray puts its own handler there
            with contextlib.redirect_stdout(sys.stderr):  # where Ray says why a worker died
                yield ray
        finally:
            ray.shutdown()


def _start(ray: Any, options: dict[str, Any]) -> None:
    """Nothing in it speaks to another machine.

    Even with the dashboard and usage reports off, the dashboard's process starts, and asks the cloud
    providers' metadata services where it is. No option stops that. Ray also asks if it finds a TPU.
    """
    with (
        mock.patch("ray._private.node.Node.start_api_server"),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),  # if Ray was imported before
    ):
        ray.init(LOCAL, include_dashboard=False, resources={"TPU": 0}, **options)
