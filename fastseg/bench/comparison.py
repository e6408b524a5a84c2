"""Builds fastseg and its peers, checks their masks, and times them. The result is plain data, as in JSON."""

import platform
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from fastseg import __version__, reference
from fastseg.backends import TorchBackend
from fastseg.bench import memory, peers
from fastseg.bench.timing import interleaved, measuring, waiter
from fastseg.bench.work import STRAYS, Expected, Work
from fastseg.compiled import CompiledModel
from fastseg.engine import Engine
from fastseg.errors import InputError, UnsupportedError, one_line, root_cause
from fastseg.plan import Plan
from fastseg.target import Target
from fastseg.weights import Weights

Record: TypeAlias = dict[str, Any]
INT8_SPREAD = 1.25  # between the errors of two runs whose sums round to other levels


@dataclass(frozen=True)
class Contender:
    call: Callable[[], Tensor]
    record: Record


def machine(target: Target) -> Record:
    return {
        "device": target.card.name
        if target.card
        else f"{platform.machine()} CPU, {torch.get_num_threads()} threads",
        "gpu": target.card is not None,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "fastseg": __version__,
    }


def compare(
    work: Work,
    compile: Callable[[], CompiledModel],
    names: Sequence[str],
    seconds: float,
    max_autotune: bool = False,
    progress: Callable[[str], object] = lambda _: None,
) -> tuple[Record, Engine]:
    """The figures of fastseg and of the peers in `names`, and fastseg's engine."""
    torch.compiler.reset()  # after a few models, torch.compile would give up and run them eagerly
    with measuring(work.device):
        progress("building fastseg")
        own, engine = _own(work, compile)
        dtype = engine.plan.dtype
        expected = _expected(work, dtype)
        contenders, absent = [own], {}
        for name in names:
            progress(f"building {name}")
            try:
                contenders += _peer(name, work, dtype, max_autotune)
            except UnsupportedError as error:
                absent[name] = str(error)
        for contender in contenders[1:]:
            try:
                contender.call()  # those built since may have taken the memory that it needs
            except Exception as error:
                absent[contender.record["name"]] = root_cause(error)
        contenders = [contender for contender in contenders if contender.record["name"] not in absent]
        progress("timing")
        records = _race(contenders, work, expected, dtype, seconds)
        if int8 := engine.plan.graph.has_int8:
            records[0]["agrees"] = records[0]["agreement"] >= _least_in_int8(engine.plan, work, expected)
    best = [_best(records, name) for name in ("fastseg", *names) if name not in absent]
    return {
        "machine": machine(engine.plan.target),
        "batch": len(work.frames),
        "size": list(work.frames.shape[1:3]),
        "network_size": list(work.shape.hw),
        "precision": "INT8 against " * int8 + engine.plan.precision,
        "channels_last": work.layout == torch.channels_last,
        "classes_in_mask": expected.classes,
        "activation_bytes": engine.memory_bytes,
        "contenders": [record | {"ratio": record["median_ms"] / best[0]["median_ms"]} for record in best],
        "absent": absent,
    }, engine


def _own(work: Work, compile: Callable[[], CompiledModel]) -> tuple[Contender, Engine]:
    built: list[CompiledModel] = []

    def build() -> Callable[[], Tensor]:
        built.append(compile())
        return partial(built[0].segment, work.frames)

    contender = _enter(build, work.device, name="fastseg", version=__version__, settings="")
    engine = built[0].engine(work.frames)
    assert engine
    return contender, engine


def _expected(work: Work, dtype: torch.dtype) -> Expected:
    try:
        # cuDNN keeps its first choice for a layer, and FP32 peers would inherit an untimed one.
        return work.expected(benchmark=dtype == torch.float32)
    except RuntimeError as error:
        raise InputError(f"eager FP32, which checks the masks, cannot run: {one_line(error)}") from error


def _least_in_int8(plan: Plan, work: Work, expected: Expected) -> float:
    """Rounding may change most of a mask if the weights are random, and the reference says how much."""
    graph = plan.graph.map(TorchBackend(plan.target, torch.float32, Weights()).moved)
    agreement, _ = expected.check(reference.run(graph, work.frames.permute(0, 3, 1, 2))[0], plan.dtype)
    return 1 - INT8_SPREAD * (1 - agreement) - STRAYS[torch.float16]


def _peer(name: str, work: Work, dtype: torch.dtype, max_autotune: bool) -> list[Contender]:
    """One for each of its setups that works. Raises UnsupportedError if none does."""
    found: list[Contender] = []
    failures = []
    for setup in peers.setups(name, work.device, max_autotune):
        if not (found and setup.last_resort):
            try:
                labels = {"name": name, "version": setup.load(), "settings": setup.settings}
                found.append(_enter(partial(setup.start, work, dtype), work.device, **labels))
            except Exception as error:
                failures.append((setup.settings, root_cause(error)))
    if not found:
        raise UnsupportedError(failures[-1][1])
    for contender in found:
        contender.record["failed_settings"] = dict(failures)
    return found


def _enter(build: Callable[[], Callable[[], Tensor]], device: torch.device, **labels: str) -> Contender:
    wait, before, start = waiter(device), memory.in_use(device), perf_counter()
    call = build()
    call()
    wait()
    seconds = perf_counter() - start
    call()  # ONNX Runtime sizes its arena, and captures its graph, on the second call
    after, passing = memory.in_use(device), memory.during(call, device)
    peak = None if before is None or after is None or passing is None else max(after - before, 0) + passing
    return Contender(call, {**labels, "build_s": seconds, "peak_bytes": peak, "call_bytes": passing})


def _race(
    contenders: list[Contender], work: Work, expected: Expected, dtype: torch.dtype, seconds: float
) -> list[Record]:
    records = []
    timed = interleaved([contender.call for contender in contenders], work.device, seconds)
    for contender, times in zip(contenders, timed, strict=True):
        agreement, agrees = expected.check(contender.call(), dtype)
        median, p90, p99 = (1e3 * np.percentile(times, [50, 90, 99])).tolist()
        speed = {
            "median_ms": median,
            "p90_ms": p90,
            "p99_ms": p99,
            "fps": len(work.frames) * len(times) / sum(times),
        }
        records.append(
            contender.record | speed | {"calls": len(times), "agreement": agreement, "agrees": agrees}
        )
    return records


def _best(records: list[Record], name: str) -> Record:
    setups = (record for record in records if record["name"] == name)
    return min(setups, key=lambda record: (not record["agrees"], record["median_ms"]))
