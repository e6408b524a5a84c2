"""Workers on a Ray cluster, each with its own copy of the model."""

import contextlib
import io
import logging
import math
import os
import pickle
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from logging.handlers import BufferingHandler
from typing import Any, NamedTuple

import torch

from fastseg.archive.listing import Item
from fastseg.archive.task import Outcome
from fastseg.errors import FastsegError, InputError, ModelError, one_line
from fastseg.target import Target

CPUS_PER_WORKER = 4  # several small teams of threads do more than a large one
log = logging.getLogger(__name__)


class Shares(NamedTuple):
    workers: int
    gpus: float  # of each worker
    cpus: float

    @staticmethod
    def of(nodes: Sequence[Mapping[str, float]], device: str | None, workers: int | None) -> "Shares":
        """By default a worker for each GPU, or else for every few CPUs."""
        on_gpu = [node for node in nodes if node.get("GPU")] if device != "cpu" else []
        if device == "cuda" and not on_gpu:
            raise InputError("the Ray cluster has no GPU")
        if on_gpu:
            gpus = int(sum(node["GPU"] for node in on_gpu))
            each = math.ceil((workers or gpus) / gpus)
            cpus = min(node.get("CPU", 0) / node["GPU"] for node in on_gpu) / each
            return Shares(workers or gpus, _rounded(1 / each), _rounded(cpus))
        counts = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
        if not counts:
            raise InputError("the Ray cluster has no CPU to spare")
        workers = workers or sum(max(1, count // CPUS_PER_WORKER) for count in counts)
        fitting = (n for n in range(max(counts), 0, -1) if sum(count // n for count in counts) >= workers)
        return Shares(workers, 0, next(fitting, _rounded(1 / math.ceil(workers / sum(counts)))))

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"


class Actors:
    """`work` is pickled once. `paths` are the folders that each worker writes to."""

    def __init__(self, ray: Any, shares: Shares, work: Callable[[Item], Outcome], paths: list[str]) -> None:
        self.size = shares.workers
        errors = ray.exceptions
        self.deaths: tuple[type[BaseException], ...] = (
            errors.RayActorError,
            errors.OutOfMemoryError,
            errors.NodeDiedError,
        )
        self._ray, self._said = ray, set[str]()
        self._class = ray.remote(num_cpus=shares.cpus, num_gpus=shares.gpus)(_Actor)
        self._setup = ray.put(_pickled(work, shares.device)), max(1, int(shares.cpus)), paths, os.getcwd()

    def hire(self) -> tuple[Any, Future[Any]]:
        actor = self._class.remote()
        return actor, self._answer(actor.start.remote(*self._setup))

    def give(self, worker: Any, item: Item) -> Future[Outcome]:
        return self._answer(worker.work.remote(replace(item, path=os.path.abspath(item.path))))

    def _answer(self, reference: Any) -> Future[Any]:
        """With the worker's warnings shown here, and its error as it was raised."""
        answer: Future[Any] = Future()

        def relay(future: Future[Any]) -> None:
            try:
                reply = future.result()
                for message in reply.warnings:
                    if message not in self._said:
                        self._said.add(message)
                        log.warning("%s", message)
                reply.check()
                answer.set_result(reply.value)
            except BaseException as error:
                if isinstance(error, self._ray.exceptions.RayError) and not isinstance(error, self.deaths):
                    error = FastsegError(f"a Ray worker failed: {one_line(getattr(error, 'cause', error))}")
                answer.set_exception(error)

        reference.future().add_done_callback(relay)
        return answer


class _Reply:
    def __init__(self) -> None:
        self.value: Any = None
        self.error: FastsegError | None = None
        self.unseen: str | None = None  # a path that does not exist on the worker
        self.warnings: list[str] = []

    def check(self) -> None:
        """On the driver."""
        if self.unseen and os.path.exists(self.unseen):
            raise InputError(
                f"a Ray worker cannot see {self.unseen}; the inputs and outputs must be on a shared file "
                "system, at the same paths on every machine"
            )
        if self.error:
            raise self.error


class _Actor:
    def start(self, work: bytes, threads: int, paths: list[str], folder: str) -> _Reply:
        with _replying() as reply:
            reply.unseen = next((path for path in paths if not os.path.exists(path)), None)
            if reply.unseen:
                return reply
            torch.set_num_threads(threads)
            sys.path.insert(0, folder)  # where `module:callable` was found
            try:
                self._work = pickle.loads(work)
            except (ImportError, AttributeError) as error:
                raise ModelError(
                    f"a Ray worker lacks the model's code ({one_line(error)}); install it there, "
                    "or give a file from `fastseg compile`"
                ) from error
        return reply

    def work(self, item: Item) -> _Reply:
        with _replying() as reply:
            reply.unseen = None if os.path.exists(item.path) else item.path
            reply.value = self._work(item)
        return reply


@contextlib.contextmanager
def _replying() -> Iterator[_Reply]:
    reply, ours, handler = _Reply(), logging.getLogger("fastseg"), BufferingHandler(sys.maxsize)
    handler.setLevel(logging.WARNING)
    ours.addHandler(handler)
    with warnings.catch_warnings(record=True) as caught:
        try:
            yield reply
        except FastsegError as error:
            reply.error = error
        finally:
            ours.removeHandler(handler)
    reply.warnings = [*(str(w.message) for w in caught), *(record.getMessage() for record in handler.buffer)]


def _pickled(work: Any, device: str) -> bytes:
    """Its model wakes on the worker's device, which this machine need not have."""

    class Retargeting(pickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            return (Target.of, (device,)) if isinstance(value, Target) else NotImplemented

    content = io.BytesIO()
    Retargeting(content).dump(work)
    return content.getvalue()


def _rounded(share: float) -> float:
    """Down, to what Ray takes: whole numbers, and fractions of one."""
    return math.floor(share) or math.floor(share * 1e4) / 1e4
