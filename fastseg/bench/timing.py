"""One way to time every contender."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter

import torch

from fastseg.building import without_collections

TURN_SECONDS = 0.05
LEAST_ROUNDS = 5


@contextlib.contextmanager
def measuring(device: torch.device) -> Iterator[None]:
    """The device is the current one, cuDNN times its algorithms, and FP32 is FP32, as it is in fastseg."""
    with (
        torch.cuda.device(device if device.type == "cuda" else -1),
        torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False),
        torch.no_grad(),
    ):
        yield


def waiter(device: torch.device) -> Callable[[], None]:
    return torch.cuda.current_stream(device).synchronize if device.type == "cuda" else lambda: None


def interleaved(
    calls: Sequence[Callable[[], object]], device: torch.device, seconds: float
) -> list[list[float]]:
    """The wall times of each call with a synchronise, over about `seconds` for each.

    The calls take short turns, so that a change of clock speed or of load reaches them all.
    """
    wait, turn = waiter(device), min(TURN_SECONDS, seconds / LEAST_ROUNDS)
    times: list[list[float]] = [[] for _ in calls]
    wait()
    rounds, end = 0, perf_counter() + seconds * len(calls)
    while rounds < LEAST_ROUNDS or perf_counter() < end:
        for place in range(len(calls)):
            index = (rounds + place) % len(calls)
            times[index] += _turn(calls[index], wait, turn)
        rounds += 1
    return times


@without_collections()  # one can stall a call for longer than a whole turn
def _turn(call: Callable[[], object], wait: Callable[[], None], seconds: float) -> list[float]:
    times: list[float] = []
    end = perf_counter() + seconds
    while not times or perf_counter() < end:
        start = perf_counter()
        call()
        wait()
        times.append(perf_counter() - start)
    return times[1:] or times  # the first call finds another's data in the caches
