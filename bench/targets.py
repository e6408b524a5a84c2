"""The benchmark's figures beside their targets, which are for an H100 unless they say otherwise."""

import operator
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import suite

from fastseg.bench import report
from fastseg.bench.report import Record, number

BASELINE = "torch.compile"
BOUNDS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}
# Times as fast as the baseline.
MEAN, EACH_PAN, EACH_CASE = ("at least", 2.0), ("at least", 2.0), ("at least", 1.3)
LARGE = ("at least", 1.0)  # at 4K, at batch 8, for `fast(x)` and for each family
OTHER_SIZES = 0.9  # of the suite's targets
FLAT_MIB = 4  # a leak of 50 bytes a frame, or of 50 KB a stream, is more
INT8_MEAN, INT8_OVER_FP16, SLOWEST = ("at least", 2.7), ("at least", 1.3), 3
FAMILIES_MEAN = ("at least", 1.8)
GROUPS = {"suite": suite.SUITE, "sizes": suite.OTHER_SIZES, "families": suite.FAMILIES}
# On a CPU, times as fast as ONNX Runtime.
ON_A_CPU = {
    **dict.fromkeys(["pan-resnet18", "pan-resnet34", "fcn8s-vgg16", "example"], 2.0),
    "fcn-resnet50": 1.5,
    "pan-resnet50": 1.2,
    **dict.fromkeys(["street-labels", "deeplabv3plus-mobilenet_v2", "lraspp-mobilenet_v3"], 1.0),
}


class Figure(NamedTuple):
    name: str
    value: float
    unit: str
    target: tuple[str, float] | None = None
    on_any_machine: bool = False  # whether the target holds without a GPU


def figures(results: Record) -> list[Record]:
    """`met` is None where there is no target, and for an H100's target on a CPU."""
    found, gpu = [], results["machine"]["gpu"]
    for part, cases in results["parts"].items():
        measured = _measured(cases)
        each = [
            (case, figure)
            for case, record in measured.items()
            for figure in _of_case(part, case, record, gpu)
        ]
        each += _across_precisions(measured) if part == "int8" else []
        for case, figure in [*((None, mean) for mean in _means(part, measured)), *each]:
            judged = figure.target and (gpu or figure.on_any_machine)
            met = BOUNDS[figure.target[0]](figure.value, figure.target[1]) if judged else None
            found.append({"part": part, "case": case, **figure._asdict(), "met": met})
    return found


def comparisons(results: Record, part: str) -> list[Record]:
    return [record for record in _measured(results["parts"].get(part, {})).values() if "contenders" in record]


def problems(results: Record) -> list[str]:
    """Why a figure is missing."""
    return [
        f"{part}, {case}: {line}"
        for part, cases in results["parts"].items()
        for case, record in cases.items()
        for line in (
            report.notes(record)
            if "contenders" in record
            else [f"{outcome}: {record[outcome]}" for outcome in ("skipped", "failed") if outcome in record]
        )
    ]


def markdown(results: Record) -> str:
    machine = results["machine"]
    rows = [
        [
            figure["part"],
            figure["case"] or "all",
            figure["name"],
            (str if isinstance(figure["value"], int) else number)(figure["value"]) + figure["unit"],
            "{} {:g}".format(*figure["target"]) + figure["unit"] if figure["target"] else "",
            {True: "yes", False: "**no**", None: ""}[figure["met"]],
        ]
        for figure in figures(results)
    ]
    blocks = [
        "{device}, Python {python}, torch {torch}, fastseg {fastseg}.".format(**machine)
        + ("" if machine["gpu"] else " The targets for an H100 are not judged here."),
        _table(["Part", "Case", "Figure", "Measured", "Target", "Met"], rows),
        *_latencies([result for part in results["parts"] for result in comparisons(results, part)]),
        "\n".join(f"- {line}" for line in problems(results)),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _measured(cases: Mapping[str, Record]) -> dict[str, Record]:
    return {case: record for case, record in cases.items() if not record.keys() & {"skipped", "failed"}}


def _peers(result: Record) -> dict[str, Record]:
    """A time counts only beside a right mask, on both sides."""
    own, *peers = result["contenders"]
    return {peer["name"]: peer for peer in peers if own["agrees"] and peer["agrees"]}


def _target(part: str, in_suite: tuple[str, float]) -> tuple[str, float]:
    return {"suite": in_suite, "sizes": (in_suite[0], OTHER_SIZES * in_suite[1])}.get(part, LARGE)


def _means(part: str, measured: Mapping[str, Record]) -> Iterator[Figure]:
    peers = [_peers(result) for result in measured.values()] if part in GROUPS else []
    target = FAMILIES_MEAN if part == "families" else _target(part, MEAN)
    for name in dict.fromkeys(name for found in peers for name in found):
        ratios, wanted = [found[name]["ratio"] for found in peers if name in found], len(GROUPS[part])
        yield Figure(
            f"Speed over {name}, geometric mean of {len(ratios)} of {wanted} cases",
            statistics.geometric_mean(ratios),
            "x",
            target if name == BASELINE and len(ratios) == wanted else None,
        )


def _across_precisions(measured: Mapping[str, Record]) -> Iterator[tuple[str | None, Figure]]:
    """Which cases are the slowest is known only once all have been timed."""
    ratios = [record["over"][BASELINE] for record in measured.values() if BASELINE in record["over"]]
    name, wanted = f"Across precisions: INT8's speed over {BASELINE} in FP16", len(suite.SUITE)
    if ratios:
        mean, target = statistics.geometric_mean(ratios), INT8_MEAN if len(ratios) == wanted else None
        yield None, Figure(f"{name}, geometric mean of {len(ratios)} of {wanted} cases", mean, "x", target)
    slowest = sorted(measured, key=lambda case: measured[case]["ms"]["auto"])[-SLOWEST:]
    for case, record in measured.items():
        ms, target = record["ms"], INT8_OVER_FP16 if case in slowest and len(measured) == wanted else None
        yield (
            case,
            Figure("Across precisions: INT8's speed over our FP16", ms["auto"] / ms["int8"], "x", target),
        )
        if BASELINE in record["over"]:
            yield case, Figure(name, record["over"][BASELINE], "x")


def _on_a_cpu(part: str, record: Record, peers: Mapping[str, Record]) -> Iterator[Figure]:
    if "onnxruntime" in peers and (wanted := ON_A_CPU.get(record["model"])):
        target = "at least", wanted * (1 if part == "suite" or record["size"] == [512, 512] else OTHER_SIZES)
        yield Figure("Speed over onnxruntime", peers["onnxruntime"]["ratio"], "x", target, True)
    if part == "families" and "eager" in peers:
        yield Figure("Speed over eager", peers["eager"]["ratio"], "x", ("at least", 1), True)


def _of_case(part: str, case: str, record: Record, gpu: bool) -> Iterator[Figure]:
    match part:
        case "suite" | "sizes" | "large" | "families" | "cpu" | "classes":
            peers = _peers(record)
            if not gpu:
                yield from _on_a_cpu(part, record, peers)
            if BASELINE in peers:
                target = _target(part, EACH_PAN if case.startswith("pan") else EACH_CASE)
                yield Figure(f"Speed over {BASELINE}", peers[BASELINE]["ratio"], "x", target)
            if part == "suite" and (peak := peers.get("eager", {}).get("call_bytes")):
                share = record["activation_bytes"] / peak
                yield Figure("Activation memory over eager's peak", share, "x", ("at most", 0.5))
        case "saliency":
            ms, taken = record["ms"], record["bytes"]
            yield Figure("Speed over eager", ms["eager"] / ms["fastseg"], "x", ("at least", 3), True)
            yield Figure(
                "Memory over eager's", taken["fastseg"] / taken["eager"], "x", ("at most", 0.2), True
            )
        case "logits":
            yield Figure(
                f"`fast(x)`: speed over {BASELINE}", record[BASELINE] / record["fastseg"], "x", LARGE
            )
        case "overheads":
            call, check = record["auto"] - record["replay"], record["auto"] / record["fp16"] - 1
            yield Figure("`segment` minus a bare replay", 1e3 * call, " us", ("at most", 15))
            yield Figure("The overflow check: `auto` over `fp16`", 100 * check, "%", ("under", 2))
        case "host":
            copies = record["numpy"] - record["device"]
            yield Figure("NumPy to NumPy minus the same on the GPU", copies, " ms", ("at most", 0.6))
        case "repeats":
            yield Figure(
                f"Masks that differ in {record['replays']:,} replays", record["different"], "", ("at most", 0)
            )
        case "interfaces" | "stream":
            for interface, times in record.items():
                yield from (Figure(f"{interface}: {name}", time, " ms") for name, time in times.items())
        case "file":
            usual = f"OpenCV and {record['peer']}"
            yield Figure("File to mask: fastseg", record["fastseg"], " frames/s")
            yield Figure(f"File to mask: {usual}", record["usual"], " frames/s")
            yield Figure(f"Speed over {usual}", record["fastseg"] / record["usual"], "x", ("at least", 3))
            yield Figure("Pixels on which their first masks agree", 100 * record["agreement"], "%")
        case "camera" | "cameras":
            alone, of = part == "camera", f"of {record['results']:,} results"
            latency_target = ("under", 1) if alone else None
            yield Figure(f"Decoded frame to mask, median {of}", record["median_ms"], " ms")
            yield Figure(f"Decoded frame to mask, p99 {of}", record["p99_ms"], " ms", latency_target)
            cameras = "one camera" if alone else f"{record['cameras']} cameras"
            yield Figure(f"Frames dropped from {cameras}", record["dropped"], "", ("at most", 0))
            yield Figure("The slowest camera's masks", record["slowest_fps"], " frames/s", ("at least", 29.9))
        case "around":
            yield Figure("On the CPU, the network alone", record["network"], " ms")
            yield Figure("What the rest of a stream adds", 100 * record["added"], "%", ("at most", 10), True)
        case "soak":
            for span, grown in record.items():
                memory, threads = grown["resident_mib"], grown["threads"]
                yield Figure(
                    f"Resident memory gained over {span}", memory, " MiB", ("at most", FLAT_MIB), True
                )
                yield Figure(f"Threads gained over {span}", threads, "", ("at most", 0), True)
        case "startup":
            for cache, sizes in record["sizes"].items():
                first, *further = sizes.values()
                yield Figure(f"`compile` to the first mask, {cache} caches", first["first_mask"], " s")
                slowest = max(size["build"] for size in further)
                yield Figure(f"The slowest build for a further size, {cache} caches", slowest, " s")
            yield Figure("`fastseg --help`", record["help"], " s")


def _latencies(results: Sequence[Record]) -> list[str]:
    rows = [{row["name"]: row for row in result["contenders"]} for result in results]
    names = list(dict.fromkeys(name for row in rows for name in row))

    def cell(row: Record | None) -> str:
        return "" if row is None else number(row["median_ms"]) + " (wrong mask)" * (not row["agrees"])

    cells = [
        [report.subject(result), str(result["classes_in_mask"]), *(cell(row.get(name)) for name in names)]
        for result, row in zip(results, rows, strict=True)
    ]
    table = _table(["Case", "Classes in the mask", *names], cells)
    return ["Frame to mask, median milliseconds:", table] if results else []


def _table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])
