"""Exceptions, warnings and log records from a worker."""

import logging
import os
import threading
import traceback
import warnings

import pytest

from shardstream.errors import BadRecordError
from shardstream.workers.pool import Pool
from tests.support.tasks import call


def awkward_errors():
    class TwoArguments(Exception):
        def __init__(self, left, right):
            super().__init__(f"{left} and {right}")

    class Formats(Exception):
        def __init__(self, name):
            super().__init__(f"no {name} here")

    class HoldsLock(ValueError):
        def __init__(self):
            super().__init__("locked")
            self.lock = threading.Lock()

    class Missing(OSError):
        def __init__(self, *, path):
            super().__init__(2, f"{path} is missing")

    return [
        (KeyError, lambda: KeyError("name")),
        (FileNotFoundError, lambda: FileNotFoundError(2, "gone", "a.txt")),
        (UnicodeDecodeError, lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad")),
        (BadRecordError, lambda: BadRecordError("a.txt", 3, 40, "bad")),
        (SystemExit, lambda: SystemExit(3)),
        (ExceptionGroup, lambda: ExceptionGroup("both", [ValueError(1), TwoArguments(1, 2)])),
        (TwoArguments, lambda: TwoArguments(1, 2)),
        (Formats, lambda: Formats("key")),
        (HoldsLock, HoldsLock),
        (Missing, lambda: Missing(path="a.txt")),
    ]


@pytest.mark.parametrize(("kind", "make"), awkward_errors())
def test_an_exception_arrives_in_order_as_itself(pool, kind, make):
    def task(_):
        yield 1
        error = make()
        error.add_note("in record 7")
        error.detail = [1, 2]
        raise error from ZeroDivisionError("the first cause")

    handle = pool.submit(task)
    assert next(handle) == 1
    with pytest.raises(kind) as caught:
        next(handle)
    error = caught.value
    assert (type(error).__name__, str(error)) == (kind.__name__, str(make()))
    assert type(error) is kind
    assert (error.__notes__, error.detail) == (["in record 7"], [1, 2])
    shown = "".join(traceback.format_exception(error.__cause__))
    assert f'File "{__file__}"' in shown
    assert "raise error from ZeroDivisionError" in shown
    assert "ZeroDivisionError: the first cause" in shown
    assert list(handle) == []


def test_an_exception_whose_text_needs_what_cannot_travel(pool):
    class Stubborn(Exception):
        def __str__(self):
            return f"locked: {self.args[0].locked()}"

    def task(_):
        raise Stubborn(threading.Lock())

    with pytest.raises(Stubborn, match="locked: False"):
        list(pool.submit(task))


def test_an_exception_whose_class_cannot_travel_keeps_its_name_and_base(pool):
    def task(_):
        raise type("Homeless", (LookupError,), {"lock": threading.Lock()})("nowhere")

    with pytest.raises(LookupError, match="nowhere") as caught:
        list(pool.submit(task))
    assert type(caught.value).__name__ == "Homeless"


def test_each_warning_is_issued_once_per_pool(leak_check):
    def task(_):
        for text in ("first", "second", "first"):
            warnings.warn(text, DeprecationWarning, stacklevel=1)
        yield os.getpid()

    with Pool(call, 2) as pool, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pids = set()
        while len(pids) < 2:
            pids.update(next(handle) for handle in [pool.submit(task) for _ in range(8)])
    found = [(str(warning.message), warning.category, warning.filename) for warning in caught]
    assert found == [(text, DeprecationWarning, __file__) for text in ("first", "second")]


def test_the_trainer_s_filters_decide_and_lose_no_result(pool):
    def task(_):
        warnings.warn("careful", stacklevel=1)
        yield 1

    with warnings.catch_warnings():
        warnings.filterwarnings("error", module=__name__)
        handle = pool.submit(task)
        with pytest.raises(UserWarning, match="careful"):
            next(handle)
        assert list(handle) == [1]


def test_log_records_are_forwarded_from_any_thread(caplog, leak_check):
    def task(_):
        log = logging.getLogger("shardstream.storage")
        log.debug("hidden")
        log.info("%d%% of %s", 50, "a.txt", extra={"lock": threading.Lock()})
        thread = threading.Thread(target=log.warning, args=["100% " + "long" * 100_000])
        thread.start()
        thread.join()
        return []

    caplog.set_level(logging.INFO, "shardstream")
    with Pool(call, 1) as pool:
        list(pool.submit(task))
    assert caplog.record_tuples == [
        ("shardstream.storage", logging.INFO, "50% of a.txt"),
        ("shardstream.storage", logging.WARNING, "100% " + "long" * 100_000),
    ]
