"""Makes fsspec's file system for a URL, set up so that it notices stalls and leaves retries to us.

The user's `storage_options` override whatever is set here.
"""

import os
from collections.abc import Mapping
from types import MethodType
from typing import Any, Literal, TypeAlias

import fsspec
from fsspec.asyn import reset_lock

from shardstream.errors import MissingExtraError
from shardstream.storage import http

Purpose: TypeAlias = Literal["request", "download", "series"]
"""What a client is for. A "series" is one call that makes many requests, such as an upload in
parts. There the client retries each request itself, or else one failure would repeat them all.
"""

_KINDS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "http": "http", "https": "http"}

# A fork lacks the thread of fsspec's event loop. Its older versions would wait for it for ever.
os.register_at_fork(after_in_child=reset_lock)


def kind_of(url: str) -> str | None:
    """Which of the clients that notice a stall serves a URL: "s3", "gcs", "http" or None."""
    return _KINDS.get(url.partition("://")[0])


def create(origin: str, given: Mapping[str, Any], stall_timeout: float, purpose: Purpose) -> Any:
    """The client for the URLs that begin with `origin`, which is a scheme, any login and a host."""
    scheme, kind = origin.partition("://")[0], kind_of(origin)
    try:
        cls = fsspec.get_filesystem_class(scheme)
        if kind == "http":
            session = http.session_options(stall_timeout) | (given.get("client_kwargs") or {})
            return cls(**{**given, "client_kwargs": session})
        if kind:
            return (_s3 if kind == "s3" else _gcs)(cls, dict(given), stall_timeout, purpose)
        in_url = cls._get_kwargs_from_urls(origin)  # Such as Azure's account, or SFTP's host.
        if (account := in_url.get("account_name")) and given.get(
            "account_name", account
        ) != account:
            raise ValueError("the URL and storage_options name different accounts.")
        return cls(**in_url | dict(given))
    except ImportError as error:
        remedy = f"Run: pip install 'shardstream[{kind}]'" if kind else error
        raise MissingExtraError(f"Reading {scheme}:// needs a package. {remedy}") from None


def _s3(cls: Any, options: dict[str, Any], stall_timeout: float, purpose: Purpose) -> Any:
    """s3fs, with those of our defaults for botocore that the installed version knows."""
    from botocore.config import Config

    wanted = {
        "max_pool_connections": 64,
        "connect_timeout": stall_timeout,
        "read_timeout": stall_timeout,
        "retries": {"total_max_attempts": 6 if purpose == "series" else 1},
        # Some servers send a whole object's checksum with a range of it. We have our own.
        "response_checksum_validation": "when_required",
    }
    known = {name: value for name, value in wanted.items() if name in Config.OPTION_DEFAULTS}
    system = cls(**options | {"config_kwargs": known | (options.get("config_kwargs") or {})})
    system.retries = 1  # It counts the first try too.
    return system


def _gcs(cls: Any, options: dict[str, Any], stall_timeout: float, purpose: Purpose) -> Any:
    """gcsfs. For downloads it gets an object's bytes as they are stored.

    Google decodes an object that has `Content-Encoding: gzip`, and then ignores ranges, unless the
    request accepts gzip. In that case aiohttp would decode it, unless it is told not to.
    """
    session = http.session_options(stall_timeout)
    options.setdefault("requests_timeout", session["timeout"])
    session |= options.get("session_kwargs") or {}
    if purpose == "download":
        session["headers"] = {**(session.get("headers") or {}), "Accept-Encoding": "gzip"}
        session |= {"auto_decompress": False, "raise_for_status": True}
    system = cls(**options | {"session_kwargs": session})
    once = getattr(getattr(cls, "_request", None), "__wrapped__", None)
    if purpose == "download" and once:  # gcsfs has no option that turns its retries off.
        system._request = MethodType(once, system)
    return system
