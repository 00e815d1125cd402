"""Draws saved results' ratios: `python -m benchmarks.chart RESULTS.json > ratios.svg`."""

import json
import math
import sys
from html import escape
from pathlib import Path
from statistics import median

from benchmarks.report import ratios, sides

WIDTH, LEFT, RIGHT, TOP, ROW = 720, 250, 60, 56, 28
AHEAD, BEHIND, INK, FAINT = "#2878c8", "#9aa3ad", "#1f2328", "#656d76"
NAMES = {
    "wc": "wc -l",
    "plain": "plain Python",
    "tfdata": "tf.data",
    "grain": "Grain",
    "bare": "the function alone",
}


def bars(results):
    for workload in results["workloads"]:
        ours, rival = sides(workload)
        if ours and rival and workload["spelling"] == "first":
            yield workload["name"], NAMES.get(rival["module"], rival["module"]), ratios(ours, rival)


def text(x, y, words, anchor="start", fill=INK):
    return f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}" fill="{fill}">{escape(words)}</text>'


def line(x1, y1, x2, y2, stroke):
    return f'<line x1="{x1:.1f}" y1="{y1}" x2="{x2:.1f}" y2="{y2}" stroke="{stroke}"/>'


def svg(results):
    rows = sorted(bars(results), key=lambda row: -median(row[2]))
    largest = math.ceil(max(max(found) for _, _, found in rows))
    bottom = TOP + ROW * len(rows)

    def x(ratio):
        return LEFT + ratio / largest * (WIDTH - LEFT - RIGHT)

    shapes = [
        f'<rect width="{WIDTH}" height="{bottom + 30}" rx="6" fill="white"/>',
        text(12, 22, "shardstream's speed over its fastest rival's: median and range"),
        text(12, 40, results["machine"], fill=FAINT),
    ]
    for number, (name, rival, found) in enumerate(rows):
        y, middle = TOP + ROW * number + ROW // 2, median(found)
        shapes += [
            text(12, y + 4, name),
            text(LEFT - 8, y + 4, rival, "end", FAINT),
            f'<rect x="{LEFT}" y="{y - 9}" width="{x(middle) - LEFT:.1f}" height="18" '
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
    print(svg(json.loads(Path(sys.argv[1]).read_text())))
