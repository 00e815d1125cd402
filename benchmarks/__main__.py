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

from benchmarks import costs, racing, report
from benchmarks.corpora import SPELLINGS
from benchmarks.environments import WORK, note, pins
from benchmarks.processes import stop_cleanly
from benchmarks.workloads import WORKLOADS

NAMES = [*(workload.name for workload in WORKLOADS), "documents", "costs"]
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
    add("--rounds", type=int, default=5)
    add("--seconds", type=float, default=3, help="the least time that a case is measured for")
    add("--only", type=listed(CONTESTANTS), default=CONTESTANTS, help=",".join(CONTESTANTS))
    add("--spelling", type=listed(SPELLINGS), default=["first"], help=",".join(SPELLINGS))
    add("--finalists", type=Path, metavar="RESULTS", help="run only an earlier run's finalists")
    add("--thorough", action="store_true", help="also run the peers' slower configurations")
    add("--prepare", action="store_true", help="install, make and convert, but measure nothing")
    add("--output", type=Path, default=WORK / "results" / time.strftime("%Y%m%d-%H%M%S.json"))
    parsed = parser.parse_args()
    if parsed.rounds < 1 or parsed.seconds <= 0:
        parser.error("--rounds and --seconds must be positive")
    parsed.workloads = [name for names in parsed.workloads for name in names] or NAMES
    return parsed


def finalists_in(path):
    return {
        (workload["name"], entrant["label"])
        for workload in json.loads(path.read_text())["workloads"]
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
    workloads = list(chosen(options))
    costed = options.spelling[:1] if "costs" in options.workloads else []
    for workload in workloads:
        racing.prepare(workload)
    for spelling in costed:
        costs.prepare(spelling)
    if options.prepare:
        return 0

    results = {"machine": machine(), "peers": pins(), "seconds": options.seconds}
    results |= {"workloads": [], "costs": []}
    options.output.parent.mkdir(parents=True, exist_ok=True)
    try:
        for workload in workloads:
            results["workloads"].append(racing.race(workload, options.rounds, options.seconds))
        for spelling in costed:
            results["costs"].append(costs.measure(spelling, options.rounds, options.seconds))
    finally:  # A run that is interrupted keeps the workloads that it finished.
        options.output.write_text(json.dumps(results, indent=1))
        print(report.markdown(results))
        note(f"The raw results are in {options.output}.")
    return 1 if any(report.errors(results)) else 0


if __name__ == "__main__":
    sys.exit(main())
