"""Calling a `RecordFormat` without the indexer, so that a test chooses where the bytes are cut."""

import numpy as np

from shardstream.formats.interface import Records


def scan_in_steps(format, data, step, name="file"):
    """The context, starts, bad records and survey of `data`, given `step` more bytes at a time."""
    at, context = format.header(data, name)
    starts, bad, surveys, stop = [], [], [], at
    resume = context
    while not surveys or stop < len(data):
        stop = min(stop + step, len(data))
        scan = format.scan(memoryview(data)[at:stop], resume, final=stop == len(data))
        resume = resume if scan.resume is None else scan.resume
        starts += (scan.starts + at).tolist()
        bad += [(at + offset, reason) for offset, reason in scan.bad]
        surveys.append(scan.survey)
        at += scan.consumed
    assert at == len(data)
    return context, starts, bad, format.merge(surveys)


def read_in_steps(format, data, step, name="file"):
    """Scans as `scan_in_steps` does, and returns the decoded elements and the bad records."""
    context, starts, bad, survey = scan_in_steps(format, data, step, name)
    bounds = np.array([*starts, len(data)], np.int64)
    which = np.zeros(len(starts), np.int64)
    records = Records([memoryview(data)], [context], which, bounds[:-1], bounds[1:])
    return format.decode(records, format.spec(survey)).elements(), bad
