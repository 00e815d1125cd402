"""Keeps the secret parts of URLs out of the paths that are stored, logged and compared."""

import re
from hashlib import blake2b

from shardstream.errors import UsageError

WEB = ("http", "https")

# Each store's signature: the parameters by which it is known, and all those that it is made of.
# With these stores the path names the object, so a URL that is signed again is the same file.
_SIGNATURES = [
    ({"x-amz-signature", "x-amz-credential"}, "x-amz-.*|x-id"),
    ({"x-goog-signature", "x-goog-credential"}, "x-goog-.*"),
    ({"signature", "awsaccesskeyid"}, "signature|awsaccesskeyid|expires|x-amz-.*"),
    ({"signature", "googleaccessid"}, "signature|googleaccessid|expires"),
    ({"signature", "key-pair-id"}, "signature|key-pair-id|expires|policy"),  # CloudFront
    ({"sig", "sv"}, "sig|s[eiprstv]|s[ips]|sip|spr|srt|sdd|ses|sk[a-z]+|s[acu]o?id|rsc."),  # Azure
]
_RESOLVED = re.compile("[0-9a-f]{12}")
_LOGIN = re.compile(r"(?<=://)[^/\s]*:[^/\s]*@")
_SPLIT_LOGIN = re.compile(r"[^:/?#@[]*:(?!\d*[/?#])[^:/?#@]+[/?#][^:]*@")
"""A login with a slash or the like in its password, whose start would be taken for a host."""
_QUERY = re.compile(r"\?[^\s=?]+=[^\s'\"]*")


class Credentials:
    """The logins and queries that were taken off URLs. They are kept in memory only."""

    def __init__(self) -> None:
        self._logins: dict[str, str] = {}
        """The user and password of each scheme://host."""
        self._queries: dict[str, str] = {}
        """The query of each path, and of each folder whose files share one signature."""

    def update(self, other: "Credentials") -> None:
        self._logins |= other._logins
        self._queries |= other._queries

    def take_off(self, url: str) -> str:
        """Returns a URL without its login and query, and keeps those for `put_back`.

        A query may be all that tells two files apart. So whatever is not a known signature leaves a
        hash in the path, after a "#".
        """
        scheme, _, rest = url.partition("://")
        scheme = scheme.lower()
        if _SPLIT_LOGIN.match(rest):
            raise UsageError(
                f"The password in a URL of {scheme}:// has a /, ? or #. Write those as %2F, %3F "
                "and %23, or give the credentials in storage_options=."
            )
        query = fragment = ""
        if scheme in WEB:
            rest, _, fragment = rest.partition("#")
            rest, _, query = rest.partition("?")
        host, slash, rest = rest.partition("/")
        login, _, bare = host.rpartition("@")
        if ":" in login or (login and scheme in WEB):  # Azure names a container before the @.
            host = bare
            self._logins[f"{scheme}://{host}"] = login
        path = f"{scheme}://{host}{slash}{rest}"
        if not query:
            if _RESOLVED.fullmatch(fragment):  # The path comes from a manifest.
                return f"{path}#{fragment}"
            return path if scheme in WEB else path.rstrip("/")
        if unsigned := _without_signature(query):
            path += f"#{blake2b(unsigned.encode(), digest_size=6).hexdigest()}"
        elif slash and _may_cover_folder(query):
            self._queries[path[: path.rfind("/") + 1]] = query
        self._queries[path] = query
        return path

    def put_back(self, path: str) -> str:
        """The URL to request for a path that `take_off` gave, or for one that lies beside it."""
        origin = origin_of(path)
        query, folder = self._queries.get(path), path
        while self._queries and not query and "#" not in path and len(folder) > len(origin):
            folder = folder.rpartition("/")[0]
            query = self._queries.get(f"{folder}/")
        if query:
            path = f"{path.partition('#')[0]}?{query}"
        login = self._logins.get(origin)
        return path.replace("://", f"://{login}@", 1) if login else path

    def lacks_query(self, path: str) -> bool:
        """Whether `path` had a query that is not known here, as when it is from a manifest."""
        return on_web(path) and "#" in path and path not in self._queries

    def blank_out(self, text: str) -> str:
        """`text` without these secrets, or the login and query of any URL, such as a redirect's."""
        for login in self._logins.values():
            text = text.replace(login, "...")
        return _QUERY.sub("?...", _LOGIN.sub("...@", re.sub(r"(://\S*?\?)\S+", r"\1...", text)))


def origin_of(path: str) -> str:
    """A URL's scheme and host."""
    return "/".join(path.split("/", 3)[:3])


def on_web(path: str) -> bool:
    return path.partition("://")[0] in WEB


def _without_signature(query: str) -> str:
    """The parameters of a query that may say which file is meant, such as `versionId`."""
    pairs = query.split("&")
    names = [pair.partition("=")[0].lower() for pair in pairs]
    for marks, parts in _SIGNATURES:
        if marks.issubset(names):
            ignored = re.compile(f"{parts}|response-.*").fullmatch  # These set a reply's headers.
            return "&".join(p for p, name in zip(pairs, names, strict=True) if not ignored(name))
    return query


def _may_cover_folder(signature: str) -> bool:
    """Whether a signature is Azure's for more than one blob, or CloudFront's with a policy."""
    return bool(re.search(r"(^|&)(sr=[cd](&|$)|srt=|Policy=)", signature))
