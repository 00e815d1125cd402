"""Prints saved results as Markdown. Several files, from partial runs, are joined."""

import argparse
from statistics import median

from benchmarks.results import errors, load, ratios, sides, title, values_of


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


def trainer_time(entrant):
    """Blank for a contestant that hands nothing over."""
    times = values_of(entrant, "trainer") if entrant else []
    return f"{figure(median(times) * 1e6)} µs" if times else ""


def speed(workload, entrant):
    if workload["metric"] == "trainer":
        return f"{trainer_time(entrant)} a batch"
    if workload["metric"] == "seconds":
        return f"{figure(median(values_of(entrant, 'seconds')))} s"
    rate = median(values_of(entrant, "rate")) * workload["units_per_element"]
    cut = " (cut short)" if any(values_of(entrant, "cut_short")) else ""
    return f"{quantity(rate, workload['unit'])}/s{cut}"


def headline(workload):
    """A workload's cells in the table of ratios, by column."""
    ours, rival = sides(workload)
    cells = {
        "Workload": title(workload),
        "shardstream": speed(workload, ours) if ours else "",
        "Rival": f"{rival['label']}: {speed(workload, rival)}" if rival else "",
        "Ratio (range)": "",
        "Target": "",
        "Trainer's time a batch": trainer_time(ours) if workload["metric"] != "seconds" else "",
    }
    if ours and rival:
        found, target = ratios(workload, ours, rival), workload["target"]
        cells["Ratio (range)"] = spread(found)
        if workload["metric"] == "trainer":
            cells["Target"] = f"under {target:.3g}x {verdict(median(found) < target)}"
        else:
            cells["Target"] = f"{target:.3g}x {verdict(median(found) >= target)}"
    return cells


def changes(before, after):
    """For the workloads that both runs have: the ratio and the trainer's time, in each."""
    earlier = {title(workload): headline(workload) for workload in before["workloads"]}
    for new in map(headline, after["workloads"]):
        if old := earlier.get(new["Workload"]):
            columns = "Ratio (range)", "Trainer's time a batch"
            yield [new["Workload"], *(run[column] for column in columns for run in (old, new))]


def details(workload):
    ours, _ = sides(workload)
    for entrant in workload["entrants"]:
        label = entrant["label"] + (" (converted)" if entrant["converted"] else "")
        if not values_of(entrant, "rate"):
            yield [label, "**failed**", *[""] * 6]
            continue
        yield [
            label,
            speed(workload, entrant),
            spread(ratios(workload, ours, entrant)) if ours and entrant is not ours else "",
            len(values_of(entrant, "rate")),
            f"{median(values_of(entrant, 'first')):.2f} s",
            quantity(max(values_of(entrant, "memory")), "B"),
            f"{median(values_of(entrant, 'cores')):.1f}",
            trainer_time(entrant),
        ]


def cost_rows(costs):
    """Each cost's name, measurement, target and verdict."""

    def each(key, factor=1):
        return [figures[key] * factor for figures in costs["rounds"]]

    def over(key, base):
        return [one / two for one, two in zip(each(key), each(base), strict=True)]

    def row(name, measured, found, limit):
        aim = [f"under {limit}x", verdict(median(found) < limit)] if limit else ["", ""]
        return [name, measured, *aim]

    def relative(name, key, base, base_name, limit=None, unit=("ms", 1000)):
        found = over(key, base)
        measured = f"{median(each(key, unit[1])):.1f} {unit[0]}, {spread(found)} {base_name}"
        return row(name, measured, found, limit)

    def growth(name, key, base, limit=1.1):
        return row(name, spread(over(key, base)), over(key, base), limit)

    yield relative("First batch", "first_batch", "import_numpy", "`import numpy`", 2.5)
    yield relative("Gap between epochs", "gap", "first_batch", "the first batch", 0.05)
    yield relative("Resume at 90%", "resume", "first_batch", "the first batch", 1.2)
    yield relative("`import shardstream`", "import", "import_numpy", "`import numpy`", 1.5)
    yield relative("With every name loaded", "import_all", "import_numpy", "`import numpy`")
    memory = each("memory", 1e-6)
    yield ["Private memory", spread(memory, " MB"), "under 200 MB", verdict(max(memory) < 200)]
    yield growth("Private memory at ten times the corpus", "larger_memory", "memory")
    yield growth("Time per element at ten times the corpus", "rate", "larger_rate")
    (few, small), (many, large) = costs["manifests"]
    per_record = (large - small) / (many - few)
    measured = f"{per_record:.2f} bytes a record, plus {small - per_record * few:,.0f}"
    yield ["Manifest", measured, "under 4.5 bytes a record", verdict(per_record < 4.5)]
    for suffix in "gz", "zst":
        name = f"Entering a `.{suffix}` file three times as long"
        yield growth(name, f"enter_{suffix}", f"enter_shorter_{suffix}", 1.5)
    for key, name, unit in [
        ("seconds", "first batch", ("ms", 1000)),
        ("cpu", "processor time until then", ("ms", 1000)),
        ("memory", "private memory", ("MB", 1e-6)),
    ]:
        name, keys = f"A function that uses torch: {name}", (f"shardstream_{key}", f"torch_{key}")
        yield relative(name, *keys, "the DataLoader's", unit=unit)


def markdown(results, before=None):
    """The whole report. `before` is the results of another checkout, to compare with."""
    parts = [f"Measured on {results['machine']}; at least {results['seconds']:g} s a case."]
    if rows := list(map(headline, results["workloads"])):
        parts += ["## Ratios", table(list(rows[0]), (row.values() for row in rows))]
    if before:
        header = ["Workload", "Ratio before", "After", "Trainer's time a batch before", "After"]
        parts += ["## Before and after", table(header, changes(before, results))]
    for costs in results["costs"]:
        header = ["Cost", "Measured (range)", "Target", ""]
        parts += [f"## {title(costs).capitalize()}", table(header, cost_rows(costs))]
    header = ["Contestant", "Speed", "Our ratio", "Rounds", "First batch", "Memory", "Cores busy"]
    header.append("Trainer's time a batch")
    for workload in results["workloads"]:
        parts += [f"### {title(workload)}", table(header, details(workload))]
    entries = results["workloads"] + results["costs"]
    took = "; ".join(f"{title(entry)} {entry['took']:.0f} s" for entry in entries)
    parts.append(f"It took {sum(entry['took'] for entry in entries) / 60:.1f} minutes: {took}.")
    if failures := [f"- {error}" for error in errors(results)]:
        parts += ["## Failures", "\n".join(failures)]
    return "\n\n".join(parts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+")
    parser.add_argument("--before", nargs="+", metavar="RESULTS", help="of another checkout")
    options = parser.parse_args()
    print(markdown(load(options.results), options.before and load(options.before)))
