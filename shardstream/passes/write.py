"""`Dataset.write`: storing a dataset's elements as a new corpus, or reusing an earlier one.

The result is made in parts (`part_plans`), which wait in a staging folder until all are there and
can be published together. A part that is good already, there or in the earlier result, is kept.
"""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial, reduce
from itertools import count
from typing import Any

from shardstream.errors import ElementError, UsageError
from shardstream.export.output_folder import Folder, check_apart, warn_if_among
from shardstream.export.part_files import FileKind, MegatronFiles, RecordFiles
from shardstream.export.publish import LocalFolder, Target
from shardstream.export.receipt import Receipt
from shardstream.export.remote_folder import RemoteFolder
from shardstream.export.shard_files import SUFFIXES, check_count
from shardstream.export.staging import Part, new_id
from shardstream.formats import encoders
from shardstream.indexer.build import index
from shardstream.indexer.progress import notebook_progress
from shardstream.manifest.manifest import StoredManifest
from shardstream.passes import written_version_1
from shardstream.passes.digests import Digester
from shardstream.passes.part_plans import plan_for
from shardstream.passes.part_tasks import SampleDigest, WriteParts
from shardstream.passes.rank_list import RemoteRankList
from shardstream.passes.reuse import SETTINGS_CHANGED, Recipe, Reuse
from shardstream.passes.run import Pass
from shardstream.stages.base import Stage, walk
from shardstream.stages.corpus import Indexed
from shardstream.stages.lengths import require_finite
from shardstream.storage.address_space import explaining_limit
from shardstream.storage.filesystem import is_url
from shardstream.storage.local import Storage

log = logging.getLogger("shardstream")

_FORMATS = (*encoders.FORMATS, "parquet", "megatron")


def write(
    root: Stage,
    folder: Folder,
    format: str,
    compression: str | None,
    key: Any,
    data_pass: Pass,
    storage_options: Mapping[str, Any] | None = None,
) -> StoredManifest:
    """Stores epoch 0 of `root` in the folder, unless the result that is there can be reused."""
    kind, storage = file_kind(format, compression), Storage(storage_options)
    require_finite(root, "write")
    remote = is_url(path := os.fspath(folder))
    target = RemoteFolder(path, storage) if remote else LocalFolder(path)
    sources = [stage.manifest for stage in walk(root) if isinstance(stage, Indexed)]
    for source in sources:
        check_apart(target.path, [f"part-000000{suffix}" for suffix in kind.suffixes], source)
    reuse = Reuse(root, key, target.path, RemoteRankList(target) if remote else None)
    job = _Write(root, kind, target, reuse, data_pass, storage_options)
    with explaining_limit(), target.locked():
        receipt = target.receipt()
        manifest = target.open_if_intact(receipt) if receipt else None
        if not (receipt and manifest is not None and job.accepts(receipt, manifest)):
            for source in sources:
                warn_if_among(target.path, source)
            job.run(receipt)
            manifest = target.open(kind.manifest_name)
        target.tidy()
        reuse.mark_taken()
    return manifest


def file_kind(format: str, compression: str | None) -> FileKind:
    """The kind of file for `write`'s arguments. An unknown format or compression is refused."""
    if format not in _FORMATS:
        raise UsageError(f"Elements can be written as {', '.join(_FORMATS)}, not as {format!r}.")
    if compression == "auto":
        compression = None if format == "megatron" else "zstd"
    if compression not in tuple(SUFFIXES):
        raise UsageError(f'compression must be "zstd", "gzip" or None, not {compression!r}.')
    if format == "parquet":
        from shardstream.export.parquet_files import ParquetFiles

        return ParquetFiles(format, compression)
    if format == "megatron" and compression:
        raise UsageError("Megatron cannot read compressed files. Leave compression= out.")
    return (MegatronFiles if format == "megatron" else RecordFiles)(format, compression)


class _Write:
    """One call of `write`. Its methods need the target's lock.

    A receipt's stamp is the result's recipe. To that it adds the "parts", and the "stages": the
    digest that takes the place of the recipe's settings when parts are compared.
    """

    def __init__(
        self,
        root: Stage,
        kind: FileKind,
        target: Target,
        reuse: Reuse,
        data_pass: Pass,
        storage_options: Mapping[str, Any] | None,
    ) -> None:
        """Hashes the stages, which must happen before any of them has run."""
        self._root, self._kind, self._target, self._reuse = root, kind, target, reuse
        self._pass, self._storage_options = data_pass, storage_options
        self._plan, self._staging = plan_for(root), target.staging
        self._stages = Digester(settings_only=True).digest((self._plan.stages, kind.label)).hex()
        self._token = new_id()
        self._schema: str | None = None
        self._refused = False
        """Whether the earlier result is out of date for a reason that rules out its parts too."""

    def accepts(self, receipt: Receipt, manifest: StoredManifest) -> bool:
        """Whether the earlier result is up to date."""
        root, label = self._root, self._kind.label
        if isinstance(receipt.stamp, str):
            return written_version_1.accepts(receipt.stamp, manifest, root, self._reuse, label)
        now, stored = self._reuse.recipe(root, label), Recipe.parse(receipt.stamp)
        stages, parts = _parts_in(receipt)
        if now.settings != stored.settings and stages == self._stages:
            return False  # Only the corpus's files differ, so some parts may be good.
        agrees = partial(self._plan.agrees, parts) if parts else lambda copy: False
        self._refused = not self._reuse.allows(root, now, stored, agrees)
        return not self._refused

    def run(self, receipt: Receipt | None) -> None:
        """Makes the parts that are lacking, and publishes the result."""
        kept = self._plan.keepable([*self._published_parts(receipt), *self._staged_parts()])
        if kept:
            records = sum(part.records for part in kept)
            log.info("%s keeps %d parts, of %d records.", self._target.path, len(kept), records)
        try:
            parts = sorted([*kept, *self._make(kept)], key=lambda part: part.start)
            self._publish(self._with_one_schema(parts))
        except BaseException as error:
            # Mending a bad element changes a function or the corpus, so without a key the staged
            # parts could not be reused anyway.
            futile = isinstance(error, ElementError) and self._reuse.key is None
            with suppress(OSError):
                if futile or not self._staging.has_parts(self._token):
                    self._target.tidy()
            raise

    def _recipe(self, ran: bool = False) -> Recipe:
        """The recipe by which parts are compared."""
        return self._reuse.recipe(self._root, ran=ran)._replace(settings=self._stages)

    def _published_parts(self, receipt: Receipt | None) -> list[Part]:
        if receipt is None or isinstance(receipt.stamp, str) or self._refused:
            return []
        stages, parts = _parts_in(receipt)
        stored = Recipe.parse(receipt.stamp)._replace(settings=stages)
        sizes = self._target.sizes()
        return self._up_to_date([part for part in parts if part.is_among(sizes)], stored)

    def _staged_parts(self) -> list[Part]:
        """The good parts that an unfinished write has left. If there are none, it is cleared."""
        token, stored = self._staging.read_plan() or (None, {})
        parts = self._staging.parts(token) if token else []
        if token and parts and (good := self._up_to_date(parts, Recipe.parse(stored))):
            self._token = token
            return good
        self._staging.clear()
        return []

    def _up_to_date(self, parts: Sequence[Part], stored: Recipe) -> list[Part]:
        """Those of the parts, made by the `stored` recipe, that can be kept beside new ones."""
        now, plan = self._recipe(), self._plan
        keepable = plan.keepable(parts) if stored.settings == now.settings else []

        def agrees(copy: Stage) -> bool:
            # The last part may show that a function remembers what came before.
            return plan.agrees(keepable, copy) and plan.agrees(keepable[1:][-1:], copy)

        if not keepable:
            self._reuse.refuse(SETTINGS_CHANGED)
        elif reason := self._reuse.why_not_keep_parts(self._root, now, stored, agrees):
            self._reuse.refuse(reason)
            return []
        return keepable

    def _make(self, kept: Sequence[Part]) -> list[Part]:
        """Writes the parts that are not `kept`.

        Functions that run in this process may change what they hold. So the stored plan gets its
        `after` digests only once the first part is made, and matches no pipeline until then.
        """
        recipe, made = self._recipe(), list[Part]()
        if self._pass == Pass() and not kept:
            recipe = recipe._replace(after=[])
        self._staging.write_plan(self._token, recipe._asdict())
        writer = WriteParts(self._plan.root, self._kind, self._staging, self._token, [])
        with notebook_progress("Writing", self._plan.positions) as advance:
            advance(sum(part.stop - part.start for part in kept))
            for part in self._plan.make(kept, writer, self._pass):
                if not made:
                    self._staging.write_plan(self._token, self._recipe(ran=True)._asdict())
                made.append(part)
                self._add_schema(part)
                advance(part.stop - part.start)
        return made

    def _add_schema(self, part: Part) -> None:
        """Widens the result's schema to hold the part. A clash is raised as soon as it is seen."""
        if part.schema and part.schema != self._schema:
            try:
                self._schema = self._kind.wider(self._schema or part.schema, part.schema)
            except ElementError as error:
                error.add_note(f"In the part that begins with {self._plan.locate(part)}.")
                raise

    def _with_one_schema(self, parts: list[Part]) -> list[Part]:
        """Writes again the parts whose types are narrower than the others'.

        A result with no elements gets one part with empty files, by which it can be opened.
        """
        parts = [part if part.records else part._replace(sizes={}) for part in parts]
        if not any(part.records for part in parts):
            empty = Part(0, 0, 0, "", "", {}, None, 0, SampleDigest().digest, None)
            return [self._rewritten(parts[0] if parts else empty, None), *parts[1:]]
        schemas = dict.fromkeys(part.schema for part in parts if part.schema)
        schema = reduce(self._kind.wider, schemas) if schemas else None
        return [
            self._rewritten(part, schema) if part.records and part.schema != schema else part
            for part in parts
        ]

    def _rewritten(self, part: Part, schema: str | None) -> Part:
        """Stages the part anew: with this schema or, if there is none, with empty files."""
        with self._staging.workspace() as folder:
            stem = f"{folder}/part"
            if schema is None:
                with self._kind.create(stem):
                    pass
            else:
                self._staging.fetch(part, stem)
                self._kind.widen(stem, schema)
            sizes = dict.fromkeys(self._kind.suffixes, 0)
            part = part._replace(id=new_id(), sizes=sizes, schema=schema)
            return self._staging.add(self._token, part, stem)

    def _publish(self, parts: Sequence[Part]) -> None:
        """Names the parts that have files, in their order, and makes them the folder's result."""
        files, named, numbers = dict[str, str](), [], count()
        for part in parts:
            name = self._target.name_for(next(numbers), part) if part.sizes else "part-none"
            files |= {name + end: self._staging.path_of(part) + end for end in part.sizes}
            named.append(part._replace(name=name)._asdict())

        def indexed(source: Any, output: str) -> StoredManifest:
            manifest = index(
                source,
                output,
                executor=self._pass.executor,
                format=self._kind.format,
                partitions=False,
                storage_options=self._storage_options,
            )
            check_count(manifest, sum(part.records for part in parts))
            return manifest

        recipe = self._reuse.recipe(self._root, self._kind.label, ran=True)
        stamp = recipe._asdict() | {"stages": self._stages, "parts": named}
        self._target.publish(files, indexed, stamp, self._kind.manifest_name)


def _parts_in(receipt: Receipt) -> tuple[str, list[Part]]:
    """The digest of a result's stages, and its parts. A malformed stamp has none."""
    try:
        return receipt.stamp["stages"], [Part(**part) for part in receipt.stamp["parts"]]
    except (KeyError, TypeError):
        return "", []
