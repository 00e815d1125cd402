"""`call_and_own` copies a result exactly when something else can still reach it."""

import copy

import numpy as np
import pytest

from shardstream import _core


def is_copied(fn, argument=None, inputs=()):
    copies = []

    def copying(value):
        copies.append(True)
        return copy.deepcopy(value)

    _core.call_and_own(np.ndarray, copying, set(map(id, inputs)), fn, argument)
    return bool(copies)


def test_a_value_that_only_one_local_variable_holds_is_copied():
    """From Python 3.14 on, passing such a variable leaves its reference count at 1."""
    buffer = np.zeros(3)
    assert is_copied(lambda same: same, buffer)
    assert is_copied(lambda same: {"a": [same]}, buffer)
    assert is_copied(lambda same: same[1:], buffer)


def test_a_buffer_that_a_generator_holds_is_copied():
    def refill():
        buffer = np.zeros(3)
        yield buffer
        yield np.zeros(3)

    values = refill()
    assert is_copied(next, values)
    assert not is_copied(next, values)


def test_new_values_and_views_of_inputs_are_not_copied():
    given = np.zeros(4)
    assert not is_copied(lambda _: {"a": [np.zeros(4).reshape(2, 2)], "b": "text"})
    assert not is_copied(lambda array: array.reshape(2, 2), given, inputs=[given])


def test_the_functions_exception_passes_through():
    with pytest.raises(KeyError):
        is_copied({}.__getitem__, "absent")
