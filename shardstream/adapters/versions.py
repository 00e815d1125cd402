"""Telling whether an installed framework is too old for its adapter."""

import re
from importlib import import_module

from shardstream.errors import UsageError


def too_old(package: str, least: str) -> str | None:
    """A sentence that says what to install if `package` is older than `least`, or else None.

    Only the major and minor numbers are compared, so a pre-release counts as its release.
    """
    found = str(import_module(package).__version__)
    if _numbers(found) >= _numbers(least):
        return None
    return (
        f"shardstream needs {package} {least} or later, but {found} is installed. "
        f"Run: pip install '{package}>={least}'"
    )


def require(package: str, least: str) -> None:
    """Raises if `package` is older than `least`. Call it before importing names from it."""
    if message := too_old(package, least):
        raise UsageError(message)


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
