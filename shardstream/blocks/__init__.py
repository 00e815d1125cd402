"""Blocks, which hold many elements as columns, and specs, which describe elements in advance.

Start at `columns.py`. The other modules join, pad, pack, stack and copy blocks; they know nothing
of files, stages or workers.
"""
