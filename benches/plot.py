#!/usr/bin/env python3
"""Draws delay against CPU, from the JSON lines of the speed benchmark. Needs matplotlib.

cargo bench -p benches --bench speed -- --json > results.jsonl
python3 benches/plot.py results.jsonl chart.svg
"""

import argparse
import json
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter, ScalarFormatter

TITLES = {
    "100us": "100 µs kernels",
    "2ms": "2 ms kernels",
    "20ms": "20 ms kernels",
    "random": "Random kernels, 0 to 4 ms",
}


class Look(NamedTuple):
    colour: str
    marker: str


# Shapes differ as well as colours, for print and for readers who are colour-blind.
LOOKS = {
    "ours": Look("#0072b2", "o"),
    "ours-spin": Look("#0072b2", "^"),
    "ours-sleep": Look("#0072b2", "v"),
    "cuda-async": Look("#009e73", "D"),
    "host-func": Look("#d55e00", "s"),
    "spawn-blocking": Look("#cc79a7", "P"),
    "blocking": Look("#555555", "X"),
}
# The chart brings its own background: no one colour of text is readable on both white and black.
PAPER = "#f6f8fa"
INK = "#1f2328"
RULE = "#d0d7de"


class Point(NamedTuple):
    cpu_pct: float
    delay_us: float


Points = dict[str, dict[str, Point]]


def read(lines: Iterable[str]) -> Points:
    """Gives the median of the repeats, by workload and way. Skips lines that are not objects."""
    repeats: defaultdict[tuple[str, str], list[Point]] = defaultdict(list)
    for row in (json.loads(line) for line in lines if line.startswith("{")):
        if row.get("workload") in TITLES and row.get("way") in LOOKS:
            repeats[row["workload"], row["way"]].append(Point(row["cpu_pct"], row["p50_us"]))
    points: Points = defaultdict(dict)
    for (workload, way), found in repeats.items():
        points[workload][way] = Point(
            statistics.median(point.cpu_pct for point in found),
            statistics.median(point.delay_us for point in found),
        )
    return dict(points)


def draw_panel(axes: Axes, title: str, points: dict[str, Point]) -> None:
    for way, look in LOOKS.items():
        if way in points:
            axes.scatter(
                points[way].cpu_pct,
                points[way].delay_us,
                s=70,
                # Rivals are hollow, so that points which coincide can both be seen.
                facecolors=look.colour if way.startswith("ours") else "none",
                marker=look.marker,
                edgecolors=look.colour,
                linewidths=1.4,
                label=way,
                zorder=3,
                clip_on=False,
            )
    if "ours" in points:
        axes.annotate("ours", points["ours"], (8, 0), textcoords="offset points", va="center")
    axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
    axes.set_yscale("log")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter(ScalarFormatter())
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.xaxis.set_major_formatter(PercentFormatter(decimals=0))
    axes.margins(0.08)
    axes.grid(color=RULE, linewidth=0.6)
    axes.tick_params(which="both", length=0)
    axes.spines[:].set_visible(False)


def draw(points: Points) -> Figure:
    figure = Figure(figsize=(8.5, 6.4), layout="constrained")
    panels = figure.subplots(2, 2, sharex=True, sharey=True, squeeze=False).flatten()
    for axes, (workload, title) in zip(panels, TITLES.items(), strict=True):
        draw_panel(axes, title, points.get(workload, {}))
    panels[0].set_xlim(left=0)
    figure.supxlabel("CPU, as a share of one core (less is better)", fontsize=11)
    figure.supylabel("Median delay beyond the kernel, µs (less is better)", fontsize=11)
    markers = {drawn.get_label(): drawn for axes in panels for drawn in axes.collections}
    figure.legend(
        handles=[markers[way] for way in LOOKS if way in markers],
        loc="outside upper center",
        ncols=len(LOOKS),
        frameon=False,
        handletextpad=0.1,
        columnspacing=1.0,
    )
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", type=Path, help="JSON lines of one run")
    parser.add_argument("chart", type=Path, help="the SVG file to write")
    arguments = parser.parse_args()

    try:
        points = read(arguments.results.read_text(encoding="utf-8-sig").splitlines())
    except (OSError, ValueError) as error:
        sys.exit(f"cannot read {arguments.results}: {error}")
    except KeyError as metric:
        sys.exit(f"a line of {arguments.results} lacks {metric}")
    if not points:
        sys.exit(f"{arguments.results} has none of the workloads {', '.join(TITLES)}")

    with rc_context(
        {
            "figure.facecolor": PAPER,
            "axes.facecolor": PAPER,
            "text.color": INK,
            "xtick.color": INK,
            "ytick.color": INK,
            # With this, and no date, the same results give the same file.
            "svg.hashsalt": "cuda-await",
        }
    ):
        try:
            draw(points).savefig(arguments.chart, metadata={"Date": None})
        except OSError as error:
            sys.exit(f"cannot write {arguments.chart}: {error}")


if __name__ == "__main__":
    main()
