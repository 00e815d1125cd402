"""For tests that need more of a library than the oldest version that the package allows."""

from importlib.metadata import PackageNotFoundError, version

import pytest
from packaging.version import Version


def needs(package, least, because):
    """A mark that skips a test unless `package` is installed, in version `least` or later."""
    try:
        too_old = Version(version(package)) < Version(least)
    except PackageNotFoundError:
        too_old = True
    return pytest.mark.skipif(too_old, reason=f"needs {package} {least}: before it, {because}")
