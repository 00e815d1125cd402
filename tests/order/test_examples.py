"""The worked examples in the docstrings of `shardstream.order` give what they show."""

import doctest
import pkgutil
from importlib import import_module

import numpy as np
import pytest

from shardstream import order


@pytest.mark.parametrize("name", [module.name for module in pkgutil.iter_modules(order.__path__)])
def test_a_module_has_examples_and_they_hold(name):
    module = import_module(f"shardstream.order.{name}")
    results = doctest.testmod(module, extraglobs={"np": np}, verbose=False)
    assert results.attempted
    assert not results.failed
