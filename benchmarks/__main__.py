"""Races shardstream against its peers, prints the tables as Markdown and saves the raw results."""

import argparse
import json
import os
import platform
import re
import sys
import time
from dataclasses import replace
from pathlib import Path

from benchmarks import costs, racing, report, results
from benchmarks.corpora import SPELLINGS
from benchmarks.environments import PEERS, VISION, WORK, checkout, note, pins, use_checkout
from benchmarks.processes import stop_cleanly
from benchmarks.workloads import WORKLOADS

NAMES = [*(workload.name for workload in WORKLOADS), "documents", "enter", "parquet", "costs"]
CONTESTANTS = sorted({entrant.module for workload in WORKLOADS for entrant in workload.entrants})


def listed(choices):
    def parse(text):
        if unknown := set(text.split(",")) - set(choices):
            raise argparse.ArgumentTypeError(
                f"{unknown.pop()!r} is not one of {', '.join(choices)}"
            )
        return text.split(",")

    return parse


def arguments():
    parser = argparse.ArgumentParser(prog="benchmarks/run", description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", type=listed(NAMES), help=f"{', '.join(NAMES)} (default: all)")
    add("--rounds", type=int, default=3)
    add("--seconds", type=float, default=2, help="the least time that a case is measured for")
    add("--only", type=listed(CONTESTANTS), default=CONTESTANTS, help=",".join(CONTESTANTS))
    add("--spelling", type=listed(SPELLINGS), default=["first"], help=",".join(SPELLINGS))
    add("--finalists", action="append", metavar="RESULTS", help="run only a run's finalists")
    add("--checkout", metavar="FOLDER", help="measure the shardstream of another, built checkout")
    add("--thorough", action="store_true", help="also run those who are far behind")
    add("--prepare", action="store_true", help="install, make and convert, but measure nothing")
    add("--output", type=Path, default=WORK / "results" / time.strftime("%Y%m%d-%H%M%S.json"))
    parsed = parser.parse_args()
    if parsed.rounds < 1 or parsed.seconds <= 0:
        parser.error("--rounds and --seconds must be positive")
    parsed.workloads = [name for names in parsed.workloads for name in names] or NAMES
    return parsed


def finalists_in(paths):
    return {
        (workload["name"], entrant["label"])
        for workload in results.load(paths)["workloads"]
        for entrant in workload["entrants"]
        if entrant["finalist"]
    }


def chosen(options):
    finalists = finalists_in(options.finalists) if options.finalists else None
    for workload in WORKLOADS:
        if not any(workload.name.startswith(name) for name in options.workloads):
            continue
        entrants = [
            entrant
            for entrant in workload.entrants
            if entrant.module in options.only
            and (
                (workload.name, entrant.label) in finalists
                if finalists
                else options.thorough or not entrant.spare
            )
        ]
        for spelling in options.spelling:
            if entrants and (spelling == "first" or workload.has_text):
                yield replace(workload.spelled(spelling), entrants=entrants)


def machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = len(os.sched_getaffinity(0))
    processor = model[1] if model else platform.machine()
    return f"{cores} cores of {processor}, Python {platform.python_version()}"


def main():
    options = arguments()
    stop_cleanly()
    if options.checkout:
        use_checkout(options.checkout)
    workloads = list(chosen(options))
    costed = options.spelling[:1] if "costs" in options.workloads else []
    for workload in workloads:
        racing.prepare(workload)
    for spelling in costed:
        costs.prepare(spelling)
    if options.prepare:
        return 0

    run = {
        "version": results.VERSION,
        "machine": machine(),
        "checkout": str(checkout()),
        "peers": {environment: pins(environment) for environment in (PEERS, VISION)},
        "seconds": options.seconds,
        "workloads": [],
        "costs": [],
    }
    options.output.parent.mkdir(parents=True, exist_ok=True)
    try:
        for workload in workloads:
            run["workloads"].append(racing.race(workload, options.rounds, options.seconds))
        for spelling in costed:
            run["costs"].append(costs.measure(spelling, options.rounds, options.seconds))
    finally:  # A run that is interrupted keeps the workloads that it finished.
        options.output.write_text(json.dumps(run, indent=1))
        print(report.markdown(run))
        note(f"The raw results are in {options.output}.")
    return 1 if any(results.errors(run)) else 0


if __name__ == "__main__":
    sys.exit(main())
