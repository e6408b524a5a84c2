"""A comparison and a profile as text."""

from fastseg.bench.comparison import Record
from fastseg.outputs.text import table


def number(value: float) -> str:
    """Three significant digits or more, without an exponent."""
    return f"{value:.{sum(abs(value) < limit for limit in (1, 10, 100))}f}"


def subject(result: Record) -> str:
    batch = f"{result['batch']} x " if result["batch"] > 1 else ""
    return "{}, {}{}x{}".format(result["model"], batch, *result["size"])


def text(result: Record) -> str:
    size = "{}x{}".format(*result["network_size"])
    classes = result["classes_in_mask"]
    rows = [
        [
            "",
            "median ms",
            "p90 ms",
            "p99 ms",
            "frames/s",
            "ratio",
            "peak MiB",
            "build s",
            "calls",
            "same mask",
            "",
        ],
        *map(_contender, result["contenders"]),
    ]
    lines = [
        f"{subject(result)}, {result['precision']}, on {result['machine']['device']}",
        f"picture: {result['image'] or 'synthetic'}; its mask has {classes} class{'es' * (classes != 1)}"
        + (f"; the network runs at {size}" if result["network_size"] != result["size"] else "")
        + ("; the weights are random" if result["untrained"] else ""),
        "",
        *table(rows, left=(0, 10)),
        "",
        *notes(result),
        "ratio: median over fastseg's. peak: weights, activations and workspace. same mask: as eager FP32.",
    ]
    return "\n".join(lines + (["", *_profile(result["profile"])] if "profile" in result else []))


def notes(result: Record) -> list[str]:
    """What went wrong, a line each."""
    lines = [f"{name}: not run: {reason}" for name, reason in result["absent"].items()]
    for row in result["contenders"]:
        failed = row.get("failed_settings", {})
        lines += [f"{row['name']} ({settings}): not run: {reason}" for settings, reason in failed.items()]
        if not row["agrees"]:
            lines.append(
                f"{row['name']}: WRONG MASK: only {row['agreement']:.2%} is the same as eager FP32's"
            )
    return lines


def _contender(row: Record) -> list[str]:
    return [
        row["name"],
        *(number(row[key]) for key in ("median_ms", "p90_ms", "p99_ms", "fps")),
        f"{row['ratio']:.2f}x",
        "unknown" if row["peak_bytes"] is None else f"{row['peak_bytes'] / 2**20:.0f}",
        f"{row['build_s']:.1f}",
        str(row["calls"]),
        f"{'' if row['agrees'] else 'WRONG '}{row['agreement']:.2%}",
        ", ".join(filter(None, [row["version"], row["settings"]])),
    ]


def _profile(profile: Record) -> list[str]:
    launches = profile["launches"]
    rows = [["#", "layer", "output", "backend", "us", "share", "floor us", "over floor", "bound", "work"]]
    rows += [
        [
            str(i),
            *(row[key] for key in ("layer", "output", "backend")),
            number(row["us"]),
            f"{row['share']:.1%}",
            number(row["floor_us"]),
            f"{row['over_floor']:.1f}x",
            row["bound"],
            row["work"],
        ]
        for i, row in enumerate(launches, 1)
    ]
    total, floor = (sum(row[key] for row in launches) for key in ("us", "floor_us"))
    return [
        *table(rows, left=(1, 2, 3, 8, 9)),
        "",
        f"{len(launches)} launches, each timed alone: {number(total)} us, {total / floor:.1f}x their floors",
        f"ceilings measured here: {number(profile['operations_per_s'] / 1e12)} TFLOP/s, "
        f"{number(profile['bytes_per_s'] / 1e9)} GB/s",
    ]
