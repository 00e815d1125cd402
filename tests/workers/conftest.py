import pytest

from shardstream.workers.pool import Pool
from tests.support.leaks import no_leaks
from tests.support.tasks import call


@pytest.fixture
def leak_check():
    with no_leaks():
        yield


@pytest.fixture(params=[[], ["json"]], ids=["fresh", "forks"])
def both_starts(request, monkeypatch):
    """Runs a test on fresh interpreters, and on a fork server's workers."""
    monkeypatch.setattr("shardstream.workers.pool.shared_libraries", lambda _: request.param)


@pytest.fixture(scope="module")
def pool():
    """One worker, shared by a module's tests."""
    with no_leaks(), Pool(call, 1) as pool:
        yield pool
