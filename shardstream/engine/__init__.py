"""Runs one epoch of a pipeline for one rank.

Read these in order. `schedule.py` says which steps the rank takes. `runner.py` cuts them into the
tasks of `tasks.py`, and has one of the `backends.py` run them, while `prefetch.py` gets their
shards and chunks ready: the first by `fetch_workers.py`, the second in an `arena.py`. A pipeline of
unknown length is read through `streams/`. `state.py` saves where a rank is.
"""
