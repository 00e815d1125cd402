"""Draws saved results' ratios: `python -m benchmarks.chart RESULTS.json ... > ratios.svg`."""

import math
import sys
from html import escape
from statistics import median

from benchmarks.results import load, ratios, sides
from benchmarks.workloads import OURS

WIDTH, LEFT, RIGHT, TOP, ROW = 720, 300, 60, 56, 28
AHEAD, BEHIND, INK, FAINT = "#2878c8", "#9aa3ad", "#1f2328", "#656d76"
NAMES = {
    "wc": "wc -l",
    "plain": "plain Python",
    "tfdata": "tf.data",
    "webdataset": "WebDataset",
    "grain": "Grain",
    "bare": "the function alone",
}
# Workloads whose names do not say what they measure.
LABELS = {"transport": "transport (ready arrays)"}


def bars(results):
    """Workloads that compare shardstream with itself have none."""
    for workload in results["workloads"]:
        ours, rival = sides(workload)
        if ours and rival and rival["module"] != OURS and workload["spelling"] == "first":
            name = NAMES.get(rival["module"], rival["module"])
            yield workload["name"], name, ratios(workload, ours, rival)


def text(x, y, words, anchor="start", fill=INK):
    return f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}" fill="{fill}">{escape(words)}</text>'


def line(x1, y1, x2, y2, stroke):
    return f'<line x1="{x1:.1f}" y1="{y1}" x2="{x2:.1f}" y2="{y2}" stroke="{stroke}"/>'


def svg(results):
    """Bars from 1x, on a logarithmic scale: the ratios span several powers of ten."""
    rows = sorted(bars(results), key=lambda row: -median(row[2]))
    every = [1, *(ratio for _, _, found in rows for ratio in found)]
    least, most = math.log(min(every) / 2), math.log(max(every))
    bottom = TOP + ROW * len(rows)

    def x(ratio):
        return LEFT + (math.log(ratio) - least) / (most - least) * (WIDTH - LEFT - RIGHT)

    shapes = [
        f'<rect width="{WIDTH}" height="{bottom + 30}" rx="6" fill="white"/>',
        text(12, 22, "shardstream's speed over its fastest rival's: median and range, log scale"),
        text(12, 40, results["machine"], fill=FAINT),
    ]
    for number, (name, rival, found) in enumerate(rows):
        y, middle = TOP + ROW * number + ROW // 2, median(found)
        shapes += [
            text(12, y + 4, LABELS.get(name, name)),
            text(LEFT - 8, y + 4, rival, "end", FAINT),
            f'<rect x="{x(min(middle, 1)):.1f}" y="{y - 9}" '
            f'width="{abs(x(middle) - x(1)):.1f}" height="18" '
            f'fill="{AHEAD if middle >= 1 else BEHIND}"/>',
            line(x(min(found)), y, x(max(found)), y, INK),
            text(x(max(*found, 1)) + 6, y + 4, f"{middle:.{1 if middle >= 2 else 2}f}x"),
        ]
    shapes += [line(x(1), TOP, x(1), bottom, INK), text(x(1), bottom + 16, "1x", "middle", FAINT)]
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 30}" '
        'font-family="sans-serif" font-size="13">'
    )
    return "\n".join([opening, *shapes, "</svg>"])


if __name__ == "__main__":
    print(svg(load(sys.argv[1:])))
