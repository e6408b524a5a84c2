"""Comparisons as bars of latency, drawn from the data that `--json` prints."""

import importlib
import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastseg import files
from fastseg.bench.comparison import Record
from fastseg.bench.report import number, subject
from fastseg.errors import OutputError, one_line

FORMATS = (".png", ".svg", ".pdf")
OWN, PEER, WRONG, INK = "#1f6feb", "#aeb6bf", "#e5827a", "#24292f"
# Names stay text, whatever signs they hold and whatever the user's matplotlibrc says.
STYLE = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none", "font.size": 9}


def check(path: Path) -> None:
    """Raises now what `draw` would raise after the measurements."""
    files.check_suffix(path, FORMATS)
    files.check_writable(path)
    try:
        importlib.import_module("matplotlib.figure")
    except (ImportError, ValueError) as error:
        raise OutputError(f"a chart needs matplotlib, of the `bench` extra: {one_line(error)}") from error


def draw(results: Sequence[Record], path: Path) -> None:
    """One panel for each result, each with a scale of its own."""
    from matplotlib import style
    from matplotlib.figure import Figure

    columns = min(len(results), 2)
    rows, bars = math.ceil(len(results) / columns), max(len(result["contenders"]) for result in results)
    with style.context(["default", STYLE]):
        figure = Figure((3.5 + 3.5 * columns, 0.6 + rows * (0.6 + 0.28 * bars)), layout="constrained")
        precisions = " and ".join(sorted({result["precision"] for result in results}))
        figure.suptitle(f"Frame to mask in {precisions} on {results[0]['machine']['device']}", weight="bold")
        figure.supxlabel(
            "Median milliseconds. Ticks mark p90 and p99, and an arrow one off the scale.", size=9
        )
        for place, result in enumerate(results, 1):
            _panel(figure.add_subplot(rows, columns, place), result)
        picture = io.BytesIO()
        figure.savefig(picture, format=path.suffix[1:].lower(), dpi=150, bbox_inches="tight")
    files.write(path, picture.getvalue())


def _panel(axes: Any, result: Record) -> None:
    contenders = result["contenders"]
    limit = 1.2 * max(row["median_ms"] for row in contenders)  # one stall must not flatten the bars
    for place, row in enumerate(contenders):
        own = row["name"] == "fastseg"
        axes.barh(place, row["median_ms"], 0.7, color=WRONG if not row["agrees"] else OWN if own else PEER)
        tail = [row["median_ms"], row["p90_ms"], row["p99_ms"]]
        axes.hlines(place, tail[0], end := min(tail[2], limit), INK, linewidth=0.8)
        for time in tail[1:]:
            axes.plot(min(time, limit), place, "|" if time <= limit else ">", color=INK, markersize=4)
        label = f"{number(row['median_ms'])} ms" + ("" if own else f", {row['ratio']:.2f}x")
        label += "" if row["agrees"] else ", wrong mask"
        axes.annotate(label, (end, place), (6, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(len(contenders)), [row["name"] for row in contenders])
    axes.set(xlim=(0, 1.4 * limit), ylim=(len(contenders) - 0.5, -0.5))
    axes.set_title(subject(result), loc="left", size=10)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
