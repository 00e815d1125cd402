import pytest

from shardstream import _core


@pytest.fixture(params=[True, False], ids=["vector", "portable"])
def each_kernel(request):
    _core.use_vectors(request.param)
    yield
    _core.use_vectors(True)
