"""Saved results: joining those of partial runs, and finding a workload's two sides and ratios."""

import json
from pathlib import Path
from statistics import median

VERSION = 2


def load(paths):
    """The files as one run. A workload that is in several is taken whole from the last of them."""
    runs = [json.loads(Path(path).read_text()) for path in paths]
    for path, run in zip(paths, runs, strict=True):
        if run.get("version") != VERSION:
            raise SystemExit(f"{path} is from another version of the benchmarks. Run them again.")
        for key in "machine", "checkout", "peers":
            if run[key] != runs[0][key]:
                raise SystemExit(f"{paths[0]} and {path} cannot be joined: they differ in {key}.")

    def joined(part):
        return list({title(entry): entry for run in runs for entry in run[part]}.values())

    return runs[0] | {
        "seconds": min(run["seconds"] for run in runs),
        "workloads": joined("workloads"),
        "costs": joined("costs"),
    }


def title(entry):
    second = ", second spelling" if entry["spelling"] == "second" else ""
    return f"{entry['name']}{second}"


def values_of(entrant, key):
    return [case[key] for case in entrant["cases"] if key in case]


def sides(workload):
    """Our finalist and the fastest rival, by median rate. Either may be None."""
    ranked = [entrant for entrant in workload["entrants"] if entrant["finalist"]]
    ranked.sort(key=lambda entrant: -median(values_of(entrant, "rate")))
    return [next((each for each in ranked if each["ours"] is ours), None) for ours in (True, False)]


def ratios(workload, ours, other):
    """Our figure over the other's, for each round in which both ran."""
    key = "trainer" if workload["metric"] == "trainer" else "rate"
    pairs = zip(ours["cases"], other["cases"], strict=False)
    return [one[key] / two[key] for one, two in pairs if key in one and key in two]


def errors(results):
    for workload in results["workloads"]:
        for entrant in workload["entrants"]:
            for error in values_of(entrant, "error"):
                yield f"{title(workload)}, {entrant['label']}: {error.strip().splitlines()[-1]}"
