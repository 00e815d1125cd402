"""Telling the user what a search for a corpus has passed over, doubted or skipped."""

import logging
import warnings
from itertools import islice

from shardstream.errors import ShardstreamWarning
from shardstream.indexer.doubts import of_paths, warn_of
from shardstream.indexer.find import Listing
from shardstream.indexer.labelling import Labelled
from shardstream.indexer.search import name_some
from shardstream.manifest.labels import UNLIKE_FIELDS
from shardstream.manifest.manifest import StoredManifest
from shardstream.manifest.paths import FOLDER_MANIFEST, name_of

log = logging.getLogger("shardstream")

_OWN_FILE_PREFIX = ".shardstream-"
"""How the names of shardstream's own hidden files begin, such as a written folder's receipt."""
_CALLER = 6
"""The `stacklevel` from `report` to the user's call of `ss.open` or `ss.index`."""


def report(
    manifest: StoredManifest,
    found: Listing,
    corpus: Labelled | None,
    left_out: list[str],
    chosen: bool,
    allowed: set[str],
) -> None:
    """Tells the user what was left out or is in doubt, and records the search on `manifest`.

    `left_out` has the paths that are of another format, which is no surprise if the user has
    `chosen` one. The kinds of doubt in `allowed` give no warning.
    """
    reasons = {
        path: reason
        for search in found.searches
        for path, reason in search.passed_over.items()
        if not (FOLDER_MANIFEST.match(name := name_of(path)) or name.startswith(_OWN_FILE_PREFIX))
    }
    if reasons:
        log.info("Passed over, as hidden or not data: %s.", name_some(sorted(reasons)))
    if left_out:
        level = logging.INFO if chosen else logging.WARNING
        log.log(level, "Passed over, as not %s: %s.", manifest.format.name, name_some(left_out))
    reasons |= dict.fromkeys(left_out, f"not {manifest.format.name}")
    doubts = manifest.doubts
    if corpus:
        reasons |= dict.fromkeys(corpus.in_no_split, "in no split")
        of_fields = [doubt for doubt in doubts if doubt.kind == UNLIKE_FIELDS]
        doubts = of_paths(corpus.labels.doubts) + of_fields
        manifest.split_sizes = corpus.split_sizes
    manifest.passed_over, manifest.searched = reasons, found.searched
    manifest.doubts = [doubt for doubt in doubts if doubt.kind not in allowed]
    warn_of(manifest.doubts, stacklevel=_CALLER)
    if manifest.bad_records:
        examples = "".join(f"\n  {problem}" for problem in islice(manifest.problems(), 5))
        count = f"{manifest.bad_records:,} bad record{'s' * (manifest.bad_records > 1)}"
        warnings.warn(f"Left out {count}:{examples}", ShardstreamWarning, stacklevel=_CALLER)
