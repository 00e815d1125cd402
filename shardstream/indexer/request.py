"""How a caller asks for files to be read, checked before any is looked for."""

import codecs
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from shardstream import formats
from shardstream.errors import UsageError
from shardstream.manifest.container import pack, unpack
from shardstream.manifest.manifest import Manifest
from shardstream.manifest.model import Settings
from shardstream.storage.compression import MAX_WINDOW_BYTES


@dataclass(frozen=True)
class Request:
    """Settings whose format may be left to be told, and whose options may be left out."""

    format: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    encoding: str = "utf-8"
    max_window_bytes: int = MAX_WINDOW_BYTES

    @classmethod
    def of(cls, format: str | None, encoding: str, options: dict[str, Any]) -> "Request":
        try:
            "".encode(encoding)
            encoding = codecs.lookup(encoding).name.removesuffix("-sig")
        except (LookupError, TypeError):
            raise UsageError(f"There is no text encoding {encoding!r}.") from None
        window = options.pop("max_window_bytes", MAX_WINDOW_BYTES)
        if not isinstance(window, int) or not 0 < window <= MAX_WINDOW_BYTES:
            raise UsageError(f"max_window_bytes must be from 1 to 2**31, not {window!r}.")
        return cls(None if format is None else str(format).lower(), options, encoding, window)

    @classmethod
    def behind(cls, manifest: Manifest) -> "Request":
        """One that would make this manifest again."""
        request = cls(*manifest.settings)
        return request if manifest.chosen else replace(request, format=None)

    def settle(self, name: str) -> Settings:
        format = formats.create(name, self.options)
        if self.encoding != "utf-8" and not format.textual:
            raise UsageError(f"encoding= is for files of text, and {name} files are not.")
        return Settings(name, unpack(pack(asdict(format))), self.encoding, self.max_window_bytes)

    def agreed(self, manifests: list[Manifest]) -> Settings:
        """The settings of manifests that were named, which must suit one another and the call."""
        first = manifests[0].settings
        encoding = first.encoding if self.encoding == "utf-8" else self.encoding
        asked = replace(self, options=first.options | self.options, encoding=encoding)
        wanted = asked.settle(first.format) if self.format in (None, first.format) else None
        for manifest in manifests:
            format, options, encoding, _ = manifest.settings
            if wanted is None or (format, options, encoding) != wanted[:3]:
                raise UsageError(
                    f"{manifest.path} was made with format={format!r}, encoding={encoding!r} and "
                    f"the options {options}. To read its files in another way, name the files; to "
                    "join unlike corpora, use ss.concat."
                )
        return first
