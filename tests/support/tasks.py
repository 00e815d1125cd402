"""A job whose tasks are functions, so that one pool serves many tests.

A test module cannot be imported by a worker without pytest, so tasks are local functions.
"""

import numpy as np


def call(task, allocate):
    """The job: runs a task that is a function of `allocate`."""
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
    """The value that `counting` wrote in each array, or None for an array whose values differ."""
    return [int(array[0]) if array.min() == array.max() else None for array in arrays]
