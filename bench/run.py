"""Measures every published figure, and writes results.json, results.md and suite.png."""

import contextlib
import json
import multiprocessing
import os
import sys
import time
import traceback
from argparse import Namespace
from collections import ChainMap
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatch
from pathlib import Path

import int8
import parts
import targets
import video
from parts import DEVICE, ON_GPU
from suite import Case

from fastseg import files
from fastseg.bench import chart
from fastseg.bench.comparison import Record, machine
from fastseg.cli.arguments import TUNE, Parser, add_timing
from fastseg.cli.values import count
from fastseg.errors import FastsegError, InputError, one_line
from fastseg.target import Target

PARTS = ChainMap(video.PARTS, int8.PARTS, parts.PARTS)


def parser() -> Parser:
    command = Parser(description=__doc__)
    add = command.add_argument
    add("--parts", nargs="+", choices=PARTS, default=PARTS, metavar="PART", help=f"of {', '.join(PARTS)}")
    add("--cases", nargs="+", default=["*"], metavar="PATTERN", help="such as 'pan-*-512x512'")
    add_timing(command, ["eager", "torch.compile"] + ["onnxruntime", "openvino"] * (not ON_GPU))
    add("--tune", action="store_true", help=TUNE)
    add(
        "--jobs",
        type=count,
        default=os.cpu_count() if ON_GPU else 1,
        help="processes that compile kernels before any timing (default: with a GPU, one for each core)",
    )
    add("--out", type=Path, default=Path(__file__).with_name("results"), help="the folder to write to")
    add("--redraw", nargs="+", type=Path, metavar="JSON", help="measure nothing, and join these results")
    return command


def main(argv: Sequence[str] | None = None) -> int:
    """Gives 1 if a case fails or fastseg's mask is wrong. A missed target is a result, and gives 0."""
    args = parser().parse_args(argv)
    with contextlib.suppress(OSError):  # the check names the cause
        args.out.mkdir(parents=True, exist_ok=True)
    files.check_writable(args.out / "results.json")
    results = join(args.redraw) if args.redraw else measure(args)
    save(results, args.out)
    print(targets.markdown(results), end="")
    if suite := targets.comparisons(results, "suite"):
        try:
            chart.check(args.out / "suite.png")
            chart.draw(suite, args.out / "suite.png")
        except FastsegError as error:
            print(f"{error}; --redraw draws it later", file=sys.stderr)
    records = [record for cases in results["parts"].values() for record in cases.values()]
    wrong = (not record["contenders"][0]["agrees"] for record in records if "contenders" in record)
    return int(any("failed" in record for record in records) or any(wrong))


def measure(args: Namespace) -> Record:
    chosen = [
        (name, case)
        for name in args.parts
        for case in PARTS[name].cases
        if any(fnmatch(str(case), pattern) for pattern in args.cases)
    ]
    if not chosen:
        cases = dict.fromkeys(str(case) for name in args.parts for case in PARTS[name].cases)
        raise InputError(f"--cases matches none of {', '.join(cases)}")
    results, start = {"machine": machine(Target.of(DEVICE)), "parts": {}}, time.perf_counter()
    if args.jobs > 1 and "torch.compile" in args.peers:
        rehearse([case for name, case in chosen if PARTS[name].measure is parts.frame_to_mask], args.jobs)
    for name, case in chosen:
        print(f"{time.perf_counter() - start:4.0f} s: {name}, {case}", file=sys.stderr)
        results["parts"].setdefault(name, {})[str(case)] = attempt(PARTS[name], case, args)
        save(results, args.out)  # a run that is cut short keeps what it has
    return results


def rehearse(cases: Sequence[Case], jobs: int) -> None:
    """Compiling takes most of a run, and can share the machine. Tuning and timing cannot."""
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for case, future in [(case, pool.submit(parts.rehearse, case)) for case in cases]:
            if error := future.exception():
                print(f"{case} was not compiled ahead: {one_line(error)}", file=sys.stderr)


def attempt(part: parts.Part, case: Case, args: Namespace) -> Record:
    if part.needs_gpu and not ON_GPU:
        return {"skipped": f"it needs a GPU: {part.needs_gpu}"}
    try:
        return part.measure(case, args)
    except Exception as error:
        traceback.print_exc()
        return {"failed": one_line(error)}


def join(paths: Sequence[Path]) -> Record:
    """A later file's case replaces an earlier one's."""
    joined: Record = {}
    for path in paths:
        try:
            results = json.loads(path.read_bytes())
            same_machine = joined.setdefault("machine", results["machine"]) == results["machine"]
            for name, cases in results["parts"].items():
                joined.setdefault("parts", {}).setdefault(name, {}).update(cases)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"cannot read results from {path}: {one_line(error)}") from error
        if not same_machine:
            raise InputError(f"{path} is from another device or other versions than {paths[0]}")
    return joined


def save(results: Record, folder: Path) -> None:
    content = json.dumps(results | {"figures": targets.figures(results)}, indent=1)
    files.write(folder / "results.json", content.encode())
    files.write(folder / "results.md", targets.markdown(results).encode())


if __name__ == "__main__":
    try:
        sys.exit(main())
    except FastsegError as error:
        sys.exit(f"error: {error}")
