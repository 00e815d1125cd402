"""Reads what went wrong with a request from its error, which each store's client words its way."""

import errno
import socket
import ssl
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

_HOPELESS = ("TooManyRedirects", "NonHttpUrlRedirectClientError", "ParamValidationError")
"""The errors of aiohttp and botocore that no retry mends, besides those that are a `ValueError`."""


def status_of(error: BaseException) -> int | None:
    """The HTTP status that an error stands for, if any."""
    if isinstance(error, FileNotFoundError):
        return 404
    if isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
        return 403
    if type(error) is OSError and str(error).startswith("Forbidden"):  # gcsfs
        return 403
    response = _response(error)
    if isinstance(response, dict):  # botocore
        if response.get("Error", {}).get("Code") == "RequestTimeout":  # S3 sends it as a 400.
            return 408
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    else:  # httpx and Azure, aiohttp, gcsfs
        status = getattr(response, "status_code", None) or getattr(error, "status", None)
        status = status or getattr(error, "code", None)
    return status if isinstance(status, int) and status >= 400 else None


def is_transient(error: BaseException) -> bool:
    """Whether the same request could succeed if it were tried again."""
    if status := status_of(error):
        return status in (408, 429) or (status >= 500 and status not in (501, 505))
    if type(error).__name__ in _HOPELESS:
        return False
    return not isinstance(error, ValueError | TypeError | NotImplementedError)


def is_stall(error: BaseException) -> bool:
    return any(isinstance(cause, TimeoutError) for cause in _causes(error))


def is_unknown_host(error: BaseException) -> bool:
    """Whether the name server said that there is no such host, as against failing to answer."""
    found = (cause for cause in _causes(error) if isinstance(cause, socket.gaierror))
    return any(cause.errno != socket.EAI_AGAIN for cause in found)


def is_unreached(error: BaseException) -> bool:
    """Whether the host could not be looked up, or nothing listens there or speaks its TLS."""
    return any(
        isinstance(cause, socket.gaierror | ssl.SSLError)
        or getattr(cause, "errno", None) == errno.ECONNREFUSED
        for cause in _causes(error)
    )


def retry_after(error: BaseException) -> float:
    """The seconds that a Retry-After header asks for, as a number or a date, and else 0."""
    response = _response(error)
    if isinstance(response, dict):
        found = response.get("ResponseMetadata", {}).get("HTTPHeaders")
    else:
        found = getattr(response, "headers", None) or getattr(error, "headers", None)
    headers = {name.lower(): str(value).strip() for name, value in dict(found or {}).items()}
    value = headers.get("retry-after", "")
    if value.replace(".", "", 1).isdecimal():
        return float(value)
    if not (then := _date(value)):
        return 0
    now = _date(headers.get("date", "")) or datetime.now(UTC)  # The clocks may differ.
    return max((then - now).total_seconds(), 0)


def _date(text: str) -> datetime | None:
    with suppress(ValueError, OverflowError):
        date = parsedate_to_datetime(text)
        return date.replace(tzinfo=date.tzinfo or UTC)
    return None


def _response(error: BaseException) -> Any:
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    return next((response for response in responses if response is not None), None)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """An error, and those that it wraps."""
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
