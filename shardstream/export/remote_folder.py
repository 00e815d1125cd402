"""Publishing a result in an object store, where nothing can be renamed.

The parts are staged under a hidden prefix of the folder. Once all are there:

1. A marker that is named like a part, and is no valid file, stops readers that only list files.
2. The store copies the new parts into the folder, under names that the earlier result lacks.
3. The receipt is replaced, and then the manifest. shardstream reads only the parts on the receipt,
   so for it the result changes in that one step.
4. The earlier result's other parts are deleted, and then the marker and the staged files.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from typing import Any

from shardstream.errors import BadFileError, MissingFileError, UsageError
from shardstream.export.lease import Lease
from shardstream.export.publish import Indexer, Target
from shardstream.export.receipt import MANIFEST_NAMES, Receipt
from shardstream.export.staging import REQUESTS_AT_ONCE, Files, Part, Staging
from shardstream.indexer.written_folders import MARKER, PART_NAME
from shardstream.manifest.paths import RECEIPT_NAME
from shardstream.storage.local import Storage
from shardstream.storage.waiting import RequestThreads

_OWN = ".shardstream-"
_MARKER_TEXT = b"shardstream has not finished writing this folder. Run the same write again.\n"


class RemoteFolder(Target):
    """A folder that has a URL."""

    def __init__(self, url: str, storage: Storage) -> None:
        if url.lower().startswith(("http://", "https://")):
            raise UsageError("A web server cannot be written to. Name a folder or an object store.")
        super().__init__(storage[url].resolve(url), storage)
        self.staging = Staging(f"{self.path}/{_OWN}partial", storage, self.path)
        self._lease = Lease(Files(f"{self.path}/{_OWN}lock", storage))

    def locked(self) -> AbstractContextManager[None]:
        return self._lease.held()

    def name_for(self, number: int, part: Part) -> str:
        return f"part-{number:06}-{part.id}"

    def result_sizes(self, receipt: Receipt | None) -> dict[str, int]:
        sizes = self.sizes()
        left = set(_leftovers(sizes, receipt))
        return {
            name: size
            for name, size in sizes.items()
            if name == RECEIPT_NAME or not (name in left or name.startswith(_OWN))
        }

    def publish(self, files: Mapping[str, str], index: Indexer, stamp: Any, manifest: str) -> None:
        """Takes the first three of the steps above. `tidy` takes the last."""
        self._lease.confirm()
        self.receipt()  # Checked again, since writing may take hours.
        for suffix in {name[name.index(".") :] for name in files}:
            self.write(MARKER + suffix, _MARKER_TEXT)
        there, store = self.sizes(), self.storage[self.path]
        new = {f"{self.path}/{name}": path for name, path in files.items() if name not in there}
        with RequestThreads(REQUESTS_AT_ONCE) as threads:
            list(threads.map(store.copy, new.values(), new))
        draft = f"{self.staging.path}/{manifest}"
        with suppress(MissingFileError, BadFileError):  # The files that it has need no second scan.
            self.open(manifest).with_selection(draft, [])
        paths = [f"{self.path}/{name}" for name in files]
        indexed = index(paths, draft)
        there = self.sizes()
        receipt = Receipt(stamp, {name: there[name] for name in files}, manifest, indexed.digest)
        self._lease.confirm()
        self.write(RECEIPT_NAME, receipt.encoded())
        indexed.with_selection(f"{self.path}/{manifest}", [])

    def tidy(self) -> None:
        self._lease.confirm()
        left = _leftovers(self.sizes(), Receipt.parse(self.read(RECEIPT_NAME), self.path))
        self.delete([name for name in left if not name.startswith(MARKER)])
        self.delete([name for name in left if name.startswith(MARKER)])
        super().tidy()


def _leftovers(sizes: Mapping[str, int], receipt: Receipt | None) -> list[str]:
    """The marker, and with it the parts and any manifest that are not on the receipt."""
    if not any(name.startswith(f"{MARKER}.") for name in sizes):
        return []
    listed = {*receipt.files, receipt.manifest} if receipt else set()
    ours = (name for name in sizes if PART_NAME.fullmatch(name) or name in MANIFEST_NAMES)
    return [name for name in ours if name not in listed]
