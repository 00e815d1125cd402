"""`ss.Manifest`, the result of `ss.index`.

It wraps a `StoredManifest` in a few public names, so that the internal ones are free to change.
"""

from collections.abc import Iterator
from typing import Any

from shardstream.errors import BadRecordError
from shardstream.manifest.manifest import StoredManifest


class Manifest:
    """What `ss.index` gives. `len()` is its number of records, and `ss.open` takes it as a source.

    >>> _ = Path("lines.txt").write_text("one\\ntwo\\n")
    >>> manifest = ss.index("lines.txt")
    >>> len(manifest), manifest.file_count, list(ss.open(manifest))
    (2, 1, ['one', 'two'])
    """

    def __init__(self, stored: StoredManifest) -> None:
        self._stored = stored
        self._passed_over = sorted(stored.passed_over)

    def __len__(self) -> int:
        return len(self._stored)

    def __repr__(self) -> str:
        return f"<Manifest {self.path}: records={len(self)}, files={self.file_count}>"

    @property
    def path(self) -> str:
        """Where it is stored: an absolute path, or a URL.

        >>> _ = Path("a.txt").write_text("one")
        >>> Path(ss.index(".").path).name
        'shardstream.manifest'
        """
        return self._stored.path

    @property
    def file_count(self) -> int:
        """How many files the corpus has.

        >>> _ = Path("a.txt").write_text("one")
        >>> ss.index(".").file_count
        1
        """
        return self._stored.file_count

    @property
    def bad_records(self) -> int:
        """How many records `on_bad="skip"` left out.

        >>> _ = Path("a.jsonl").write_text("1\\noops\\n")
        >>> ss.index("a.jsonl", on_bad="skip").bad_records
        1
        """
        return self._stored.bad_records

    @property
    def passed_over(self) -> list[str]:
        """The paths that lay among the files when they were looked for, and are not data.

        >>> _ = Path("a.jsonl").write_text("1"), Path("README.md").write_text("Numbers.")
        >>> [Path(path).name for path in ss.index(".").passed_over]
        ['README.md']
        """
        return list(self._passed_over)

    def problems(self) -> Iterator[BadRecordError]:
        """The first few records that were left out of each file.

        >>> _ = Path("numbers.jsonl").write_text("1\\noops\\n3\\n")
        >>> manifest = ss.index("numbers.jsonl", on_bad="skip")
        >>> [(error.record, error.offset) for error in manifest.problems()]
        [(1, 2)]
        """
        return self._stored.problems()


def unwrapped(source: Any) -> Any:
    """The `StoredManifest` inside a public `Manifest`. Any other source is returned unchanged."""
    return source._stored if isinstance(source, Manifest) else source
