"""Prints saved results as Markdown: `python -m benchmarks.report RESULTS.json`."""

import json
import sys
from pathlib import Path
from statistics import median

from benchmarks.workloads import OURS


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def figure(value):
    """Three significant digits, and no exponent."""
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def quantity(value, unit):
    for factor, prefix in (1e9, "G"), (1e6, "M"), (1e3, "k"):
        if value >= factor:
            return f"{figure(value / factor)} {prefix}{'' if unit == 'B' else ' '}{unit}"
    return f"{figure(value)} {unit}"


def spread(values, unit="x"):
    middle = f"{figure(median(values))}{unit}"
    return f"{middle} ({figure(min(values))}-{figure(max(values))})" if values[1:] else middle


def verdict(met):
    return "met" if met else "**missed**"


def values_of(entrant, key):
    return [case[key] for case in entrant["cases"] if key in case]


def ratios(ours, other):
    """Our rate over the other's, for each round in which both ran."""
    pairs = zip(ours["cases"], other["cases"], strict=False)
    return [one["rate"] / two["rate"] for one, two in pairs if "rate" in one and "rate" in two]


def sides(workload):
    """Our finalist and the peers' fastest, by median rate. Either may be None."""
    ranked = [entrant for entrant in workload["entrants"] if entrant["finalist"]]
    ranked.sort(key=lambda entrant: -median(values_of(entrant, "rate")))
    ours = next((entrant for entrant in ranked if entrant["module"] == OURS), None)
    return ours, next((entrant for entrant in ranked if entrant is not ours), None)


def title(workload):
    second = ", second spelling" if workload["spelling"] == "second" else ""
    return f"{workload['name']}{second}"


def speed(workload, entrant):
    rate = median(values_of(entrant, "rate"))
    if workload["name"].startswith("index"):
        return f"{figure(workload['records'] / rate)} s"
    return f"{quantity(rate * workload['units_per_element'], workload['unit'])}/s"


def headline(workload):
    ours, rival = sides(workload)
    cells = [title(workload), speed(workload, ours) if ours else ""]
    cells.append(f"{rival['label']}: {speed(workload, rival)}" if rival else "")
    if not (ours and rival):
        return [*cells, "", "", ""]
    found = ratios(ours, rival)
    aims = [workload["first"], workload["target"]]
    return [*cells, spread(found), *(f"{aim:.3g}x {verdict(median(found) >= aim)}" for aim in aims)]


def details(workload):
    ours, _ = sides(workload)
    for entrant in workload["entrants"]:
        label = entrant["label"] + (" (converted)" if entrant["converted"] else "")
        if not values_of(entrant, "rate"):
            yield [label, "**failed**", "", "", "", "", ""]
            continue
        yield [
            label,
            speed(workload, entrant),
            spread(ratios(ours, entrant)) if ours and entrant is not ours else "",
            len(values_of(entrant, "rate")),
            f"{median(values_of(entrant, 'first')):.2f} s",
            quantity(max(values_of(entrant, "memory")), "B"),
            f"{median(values_of(entrant, 'cores')):.1f}",
        ]


def cost_rows(costs):
    def each(key, factor=1):
        return [figures[key] * factor for figures in costs["rounds"]]

    def relative(name, key, base, base_name, limit):
        found = [one / two for one, two in zip(each(key), each(base), strict=True)]
        measured = f"{median(each(key, 1000)):.1f} ms, {spread(found)} {base_name}"
        return [name, measured, f"under {limit}x", verdict(median(found) < limit)]

    def growth(name, key, base):
        found = [one / two for one, two in zip(each(key), each(base), strict=True)]
        return [name, spread(found), "under 1.1x", verdict(median(found) < 1.1)]

    yield relative("First batch", "first_batch", "import_numpy", "`import numpy`", 2.5)
    yield relative("Gap between epochs", "gap", "first_batch", "the first batch", 0.05)
    yield relative("Resume at 90%", "resume", "first_batch", "the first batch", 1.2)
    yield relative("`import shardstream`", "import", "import_numpy", "`import numpy`", 1.5)
    loaded = relative("With every name loaded", "import_all", "import_numpy", "`import numpy`", 0)
    yield [*loaded[:2], "", ""]
    memory = each("memory", 1e-6)
    yield ["Private memory", spread(memory, " MB"), "under 200 MB", verdict(max(memory) < 200)]
    yield growth("Private memory at ten times the corpus", "larger_memory", "memory")
    yield growth("Time per element at ten times the corpus", "rate", "larger_rate")
    (few, small), (many, large) = costs["manifests"]
    per_record = (large - small) / (many - few)
    measured = f"{per_record:.2f} bytes a record, plus {small - per_record * few:,.0f}"
    yield ["Manifest", measured, "under 4.5 bytes a record", verdict(per_record < 4.5)]


def errors(results):
    for workload in results["workloads"]:
        for entrant in workload["entrants"]:
            for error in values_of(entrant, "error"):
                yield f"{title(workload)}, {entrant['label']}: {error.strip().splitlines()[-1]}"


def markdown(results):
    parts = [f"Measured on {results['machine']}; at least {results['seconds']:g} s a case."]
    if results["workloads"]:
        header = ["Workload", "shardstream", "Rival", "Ratio (range)", "First", "Target"]
        parts += ["## Ratios", table(header, map(headline, results["workloads"]))]
    for costs in results["costs"]:
        header = ["Cost", "Measured (range)", "Target", ""]
        parts += [f"## {title({'name': 'Costs', **costs})}", table(header, cost_rows(costs))]
    header = ["Contestant", "Speed", "Our ratio", "Rounds", "First batch", "Memory", "Cores busy"]
    for workload in results["workloads"]:
        parts += [f"### {title(workload)}", table(header, details(workload))]
    if failures := [f"- {error}" for error in errors(results)]:
        parts += ["## Failures", "\n".join(failures)]
    return "\n\n".join(parts)


if __name__ == "__main__":
    print(markdown(json.loads(Path(sys.argv[1]).read_text())))
