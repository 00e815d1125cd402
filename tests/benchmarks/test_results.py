"""Saved results, joined and reported."""

import json
from xml.etree import ElementTree

import pytest

from benchmarks import chart, report, results


def workload(name, ours, theirs, metric="rate", target=2):
    def entrant(module, value):
        case = {"rate": value, "trainer": value / 1e6, "first": 1, "memory": 1, "cores": 1}
        flags = {"ours": module == "shardstream", "finalist": True, "converted": False}
        return {"label": module, "module": module, "cases": [case], **flags}

    return {
        "name": name,
        "spelling": "first",
        "took": 1,
        "target": target,
        "metric": metric,
        "unit": "records",
        "units_per_element": 1,
        "entrants": [entrant("shardstream", ours), entrant("plain", theirs)],
    }


@pytest.fixture
def saved(tmp_path):
    def save(*workloads, **changes):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.json"
        run = {"version": results.VERSION, "machine": "m", "checkout": "c", "peers": {}}
        run |= {"seconds": 2, "workloads": workloads, "costs": []}
        path.write_text(json.dumps(run | changes))
        return path

    return save


def test_partial_runs_are_joined_and_the_later_one_counts(saved):
    first = saved(workload("a", 10, 10), workload("b", 10, 20))
    joined = results.load([first, saved(workload("a", 30, 10), workload("c", 40, 10))])
    cells = [report.headline(each) for each in joined["workloads"]]
    assert [(row["Workload"], row["Ratio (range)"], row["Target"]) for row in cells] == [
        ("a", "3.00x", "2x met"),
        ("b", "0.500x", "2x **missed**"),
        ("c", "4.00x", "2x met"),
    ]
    drawn = set(ElementTree.fromstring(chart.svg(joined)).itertext())
    assert {"3.0x", "0.50x", "4.0x"} <= drawn


@pytest.mark.parametrize("key", ["machine", "checkout", "peers", "version"])
def test_runs_that_are_not_alike_are_refused(saved, key):
    with pytest.raises(SystemExit, match=key):
        results.load([saved(), saved(**{key: "other"})])


@pytest.mark.parametrize(("ours", "verdict"), [(20, "met"), (40, "**missed**")])
def test_the_trainers_time_must_stay_under_its_target(ours, verdict):
    cells = report.headline(workload("t", ours, 10, metric="trainer", target=3))
    assert cells["Target"] == f"under 3x {verdict}"


def test_before_stands_beside_after(saved):
    before, after = (results.load([saved(workload("a", ours, 10))]) for ours in (5, 30))
    assert "| a | 0.500x | 3.00x | 5.00 µs | 30.0 µs |" in report.markdown(after, before)
