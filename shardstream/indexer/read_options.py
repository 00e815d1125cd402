"""The arguments that say how files are read, which are checked before any file is looked for."""

import codecs
from dataclasses import dataclass, field, replace
from typing import Any

from shardstream import formats
from shardstream.errors import UsageError
from shardstream.manifest.container import pack, unpack
from shardstream.manifest.entries import Settings
from shardstream.manifest.manifest import StoredManifest
from shardstream.plugins import Format
from shardstream.storage.compression import MAX_WINDOW_BYTES


@dataclass(frozen=True)
class ReadOptions:
    """The `Settings` as a caller gave them: the format may be unknown, and options left out."""

    format: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    encoding: str = "utf-8"
    max_window_bytes: int = MAX_WINDOW_BYTES
    plugin: type[Format] | None = None
    """The class of a custom format that was given as an instance."""

    @classmethod
    def parse(
        cls, format: str | Format | None, encoding: str, options: dict[str, Any]
    ) -> "ReadOptions":
        """Checks and normalises the arguments. `max_window_bytes` is taken out of `options`."""
        try:
            "".encode(encoding)
            encoding = codecs.lookup(encoding).name.removesuffix("-sig")
        except (LookupError, TypeError):
            raise UsageError(f"There is no text encoding {encoding!r}.") from None
        window = options.pop("max_window_bytes", MAX_WINDOW_BYTES)
        if not isinstance(window, int) or not 0 < window <= MAX_WINDOW_BYTES:
            raise UsageError(f"max_window_bytes must be from 1 to 2**31, not {window!r}.")
        if format is None:
            return cls(None, options, encoding, window)
        name, options, plugin = formats.parse(format, options)
        return cls(name, options, encoding, window, plugin)

    @classmethod
    def from_manifest(cls, manifest: StoredManifest) -> "ReadOptions":
        """The options that would make this manifest again."""
        options = cls(*manifest.settings[:4])
        return options if manifest.chosen else replace(options, format=None)

    def to_settings(self, name: str) -> Settings:
        """The complete settings for the format `name`, with its defaults filled in."""
        format = formats.create(name, self.options, self.plugin)
        if self.encoding != "utf-8" and not format.textual:
            raise UsageError(f"encoding= is for files of text, and {name} files are not.")
        options = unpack(pack(format.stored_options))
        return Settings(name, options, self.encoding, self.max_window_bytes, format.version)

    def check_against(self, manifests: list[StoredManifest]) -> Settings:
        """The settings of `manifests`, which must agree with each other and these options."""
        first = manifests[0].settings
        encoding = first.encoding if self.encoding == "utf-8" else self.encoding
        asked = replace(self, options=first.options | self.options, encoding=encoding)
        wanted = asked.to_settings(first.format) if self.format in (None, first.format) else None
        for manifest in manifests:
            format, options, encoding = manifest.settings[:3]
            if wanted is None or (format, options, encoding) != wanted[:3]:
                raise UsageError(
                    f"{manifest.path} was made with format={format!r}, encoding={encoding!r} and "
                    f"the options {options}. To read its files in another way, name the files; to "
                    "join unlike corpora, use ss.concat."
                )
            if first.format not in formats.NAMES and manifest.settings.version != wanted.version:
                raise UsageError(
                    f"{manifest.path} was made by version {manifest.settings.version} of the "
                    f"{format} format, and this is version {wanted.version}. Name the files or "
                    "their folder to index them again, and make any split again."
                )
        return first
