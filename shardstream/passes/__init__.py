"""Whole passes over a dataset: `counted`, `write`, `column`, `unique` and splits by key.

`run.py` makes a pass, and `reuse.py` decides when a stored result makes one needless.
"""
