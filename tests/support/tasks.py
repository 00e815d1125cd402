"""A job whose tasks are functions, so that one pool serves many tests.

A test module cannot be imported by a worker without pytest, so tasks are local functions.
"""

import numpy as np


def call(task, allocate):
    return task(allocate)


def counting(count, size=0):
    """A task whose result i is `size` int32 values equal to i."""

    def task(allocate):
        for index in range(count):
            array = allocate(max(size, 1), np.int32)
            array[:] = index
            yield array

    return task


def counts(arrays):
    """What `counting` wrote, provided that each array is all of one value."""
    return [int(array[0]) if array.min() == array.max() else None for array in arrays]
