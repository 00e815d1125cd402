"""Rounds of a workload. Everyone runs in the first, and the finalists alternate in the rest."""

import json
import os
import shutil
from functools import cache
from time import perf_counter

from benchmarks.corpora import warm
from benchmarks.environments import PEERS, checkout_version, locked, note
from benchmarks.processes import MeasurementError, call
from benchmarks.workloads import OURS

REACH = 0.85
"""A second peer stays in if its first round reached this much of the fastest one's rate."""
PREPARED_BY = {
    OURS: OURS,
    "plain": "plain",
    "grain": "plain",
    "datasets_converted": "datasets_converted",
    "litdata": "litdata",
}


@cache
def derive(module, corpus):
    """Makes a contestant's copy of a corpus. Our manifests are made again when our code changes."""
    folder = corpus.kept_by(module)
    finished = folder.with_name(f"{folder.name}.finished")
    version, environment = (checkout_version(), None) if module == OURS else ("", PEERS)
    with locked(folder):
        if finished.exists() and finished.read_text() == version:
            return
        finished.unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        call(f"benchmarks.contestants.{module}:prepare", corpus, folder, environment=environment)
        finished.write_text(version)
        os.sync()


def expected(workload, corpus):
    """The count and checksum of an epoch, by the workload's witness."""
    path = corpus.derived(f"{workload.function}.json")
    if not path.exists():
        arguments = workload.witness, workload.function, corpus
        environment = workload.witness.environment
        summary = call("benchmarks.timing:sum_up", *arguments, environment=environment)["summary"]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(summary))
    return json.loads(path.read_text())


def prepare(workload):
    """Does everything that is not timed."""
    workload.corpus.make()
    if not workload.sample:
        return
    expected(workload, workload.sample_corpus.make())
    if workload.summed_whole:
        expected(workload, workload.corpus)
    for entrant in workload.entrants:
        if module := PREPARED_BY.get(entrant.module):
            derive(module, workload.corpus)
            derive(module, workload.sample_corpus)
        if workload.stores:
            call("benchmarks.timing:begin", entrant, workload.function, workload.corpus)
            os.sync()


def measure(workload, entrant, seconds, checked=None):
    """One case. A failure or a wrong sum is recorded as its `error`."""
    corpus = workload.corpus
    warm(corpus.folder, corpus.kept_by(PREPARED_BY.get(entrant.module, entrant.module)))
    arguments = entrant, workload.function, corpus, seconds, checked
    try:
        result = call(
            "benchmarks.timing:measure",
            *arguments,
            environment=entrant.environment,
            timeout=180 + seconds,
        )
    except MeasurementError as error:
        return {"error": str(error)}
    if workload.unit == "records" and (wrong := set(result.get("counts", [])) - {corpus.records}):
        return {"error": f"A pass counted {wrong.pop()} of {corpus.records} records."}
    if checked:
        (count, checksum), wanted = result["summary"], expected(workload, checked)
        if count != wanted[0] or checksum not in (None, wanted[1]):
            return {"error": f"It summed {checked.name} up as {result['summary']}, not {wanted}."}
    return result


def contends(workload, entrant):
    """Whether it may be the one that the ratio is against."""
    if workload.rival:
        return entrant.module == workload.rival
    return not entrant.ours and not entrant.converted


def finalists(workload, rounds):
    rates = {label: cases[0].get("rate", 0) for label, cases in rounds.items()}
    ranked = [entrant for entrant in workload.entrants if rates[entrant.label]]
    ranked.sort(key=lambda entrant: -rates[entrant.label])
    ours = [entrant for entrant in ranked if entrant.ours][:1]
    peers = [entrant for entrant in ranked if contends(workload, entrant)][:2]
    return ours + [peer for peer in peers if rates[peer.label] >= REACH * rates[peers[0].label]]


def race(workload, rounds, seconds):
    """The workload's entry in the results."""
    cases, start = {entrant.label: [] for entrant in workload.entrants}, perf_counter()

    def run(entrant, checked):
        case = measure(workload, entrant, seconds, checked)
        cases[entrant.label].append(case)
        outcome = case.get("error") or f"{case['rate']:,.0f}/s on {case['cores']:.2f} cores"
        note(f"{workload.name}, {entrant.label}: {outcome}")

    for entrant in workload.entrants:
        run(entrant, workload.sample_corpus)
    order = finalists(workload, cases)
    for number in range(1, rounds):
        order.reverse()
        for entrant in order:
            slow = cases[entrant.label][0].get("cut_short") or not workload.summed_whole
            summed = number == 1 and entrant.ours and workload.sample and not slow
            run(entrant, workload.corpus if summed else None)
    return {
        "name": workload.name,
        "spelling": workload.corpus.spelling,
        "took": perf_counter() - start,
        **{
            key: getattr(workload, key) for key in ("target", "metric", "unit", "units_per_element")
        },
        "entrants": [
            {
                "label": entrant.label,
                "module": entrant.module,
                "ours": entrant.ours,
                "whole": entrant.whole,
                "converted": entrant.converted,
                "finalist": entrant in order,
                "cases": cases[entrant.label],
            }
            for entrant in workload.entrants
        ],
    }
